"""One kind of call of a module, as a function of arrays that gives its outputs and their gradients."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from spmd.errors import Error
from spmd.frontend.numpy.function import ArraySpec, pure
from spmd.frontend.numpy.layers import Random
from spmd.frontend.numpy.transforms import grad
from spmd.frontend.torch.exporting import Imported
from spmd.frontend.torch.gradients import MarkedGradients, refuse_own_gradients
from spmd.frontend.torch.guards import PLAIN, SideEffectError, kind_of_call, refusing_effects
from spmd.frontend.torch.tensors import numpy_dtype
from spmd.graph.tree import leaves, map_leaves
from spmd.rules.op import Function
from spmd.rules.recorder import Tensor

# The name under which the exported module holds the user's.
INNER = "inner"


def spec_of(x: Any) -> ArraySpec:
    return ArraySpec(tuple(x.shape), numpy_dtype(x.dtype))


def as_tree(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, by position and by name."""
    tree = {str(number): x for number, x in enumerate(args)} | dict(kwargs)
    for path, x in leaves(tree).items():
        if not isinstance(x, (torch.Tensor, *PLAIN)):
            raise Error(
                f"The argument {path} is a {type(x).__name__}. Pass tensors and plain values, in lists or dicts."
            )
    return tree


def example_tree(inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping | tuple | list):
        raise Error("A module's example inputs must be a tuple of arguments, as in (x,), or a dict of keywords.")
    return as_tree((), inputs) if isinstance(inputs, Mapping) else as_tree(inputs, {})


def tensors_in(tree: Any) -> dict[str, Any]:
    return {path: x for path, x in leaves(tree).items() if isinstance(x, torch.Tensor)}


@dataclasses.dataclass
class _Output:
    """Stands for a tensor in what the module returned."""

    __array_ufunc__ = None
    name: str


class ModuleCall:
    """`forward` is the module's own. A tied parameter goes by the first of its names."""

    def __init__(self, model: Any, forward: Function, tree: Mapping[str, Any]) -> None:
        self.parameters, self.buffers = dict(model.named_parameters()), dict(model.named_buffers())
        first = {id(x): name for name, x in (self.parameters | self.buffers).items()}
        everything = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        self._first_names = {f"{INNER}.{name}": first[id(x)] for name, x in everything}
        inputs, found = tensors_in(tree), list[Any]()

        class Flat(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *flat: Any) -> list[Any]:
                by_path = dict(zip(inputs, flat))
                given = map_leaves(lambda path, x: by_path.get(path, x), dict(tree))
                positional = [given.pop(key) for key in tree if key.isdigit()]
                with refusing_effects(model), MarkedGradients() if torch.is_grad_enabled() else nullcontext():
                    returned = forward(*positional, **given)
                outputs = tensors_in({"out": returned})
                refuse_own_gradients(outputs.values())
                found[:] = map_leaves(_stand_in, returned, "out"), {n: x.requires_grad for n, x in outputs.items()}
                return [*outputs.values()]

        device = next((x.device for x in self.parameters.values()), "cpu")
        (flat := Flat()).add_module(INNER, model)

        def imported() -> Imported:
            kind = kind_of_call(model, forward, tree)
            with _plain_state(model):
                result = Imported(flat, [_like(x, device) for x in inputs.values()])
            if kind != kind_of_call(model, forward, tree):
                raise SideEffectError(
                    "The module or one of its hooks changes a variable outside it, which a plan would do only once. "
                    "Return the value instead."
                )
            return result

        try:
            self._imported = imported()
        except SideEffectError:
            # A setting that is filled in on first use stays as it is from then on.
            self._imported = imported()
        self._returned, tracked = found
        self.checksum = zlib.crc32(self._imported.text.encode())
        self.inputs = {path: spec_of(x) for path, x in inputs.items()}
        self.outputs = dict(zip(tracked, self._imported.output_specs))
        self.differentiable = [name for name, is_tracked in tracked.items() if is_tracked]
        # Beside a loss, the other outputs are most often only looked at.
        has_loss = any(not x.shape and x.dtype.kind not in "biu" for x in self.outputs.values())
        self.beside_a_loss = {name for name, x in self.outputs.items() if has_loss and x.shape}
        self.usually_differentiated = tuple(name for name in self.differentiable if name not in self.beside_a_loss)
        self.written = [self._first_names[name] for name in self._imported.written]
        self.sources = [f"params.{name}" for name, x in self.parameters.items() if x.requires_grad]
        self.sources += [f"inputs.{name}" for name, x in inputs.items() if x.requires_grad]

    def returned(self, outputs: Mapping[str, Any]) -> Any:
        """These outputs, nested as the module nests them."""
        return map_leaves(lambda _, x: outputs[x.name] if isinstance(x, _Output) else x, self._returned)

    def arguments(self, differentiated: Sequence[str]) -> list[Any]:
        """Those of `step`, as shapes."""
        state = [{name: spec_of(x) for name, x in side.items()} for side in (self.parameters, self.buffers)]
        return [*state, self.inputs, {name: self.outputs[name] for name in differentiated}, ArraySpec((), np.int64)]

    @pure
    def step(self, params: Any, buffers: Any, inputs: Any, output_grads: Mapping[str, Tensor], seed: Tensor) -> Any:
        """The `outputs`, the `buffers` that change, and for the given gradients of outputs, those of the `sources`."""
        arrays = leaves({"params": params, "buffers": buffers, "inputs": inputs})

        def called(sources: Mapping[str, Tensor]) -> dict[str, Any]:
            own = arrays | dict(sources)
            state = {x: own.get(f"params.{name}", own.get(f"buffers.{name}")) for x, name in self._first_names.items()}
            outputs, written = self._imported(state, [own[f"inputs.{path}"] for path in self.inputs], Random(seed))
            return {"outputs": dict(zip(self.outputs, outputs)), "buffers": dict(zip(self.written, written.values()))}

        def weighted(sources: Mapping[str, Tensor]) -> Any:
            results = called(sources)
            return sum((results["outputs"][name] * dy).sum() for name, dy in output_grads.items()), results

        if not output_grads:
            return called({})
        grads, results = grad(weighted, has_aux=True)({name: arrays[name] for name in self.reaching(output_grads)})
        return results | {"grads": grads}

    def reaching(self, outputs: Any) -> list[str]:
        """The sources that these outputs depend on. The others get no gradient, not even zeros."""
        state, inputs = self._imported.read_by([[*self.outputs].index(name) for name in outputs])
        read = {f"params.{self._first_names[name]}" for name in state} | {f"inputs.{[*self.inputs][n]}" for n in inputs}
        return [name for name in self.sources if name in read]


def _stand_in(path: str, x: Any) -> Any:
    if not isinstance(x, (torch.Tensor, *PLAIN)):
        raise Error(f"The module returns a {type(x).__name__} as {path}. Return tensors; for a cache, use_cache=False.")
    return _Output(path) if isinstance(x, torch.Tensor) else x


def _like(x: Any, device: Any) -> Any:
    """Its memory is never touched, and so costs nothing."""
    return torch.empty(x.shape, dtype=x.dtype, device=device, requires_grad=x.requires_grad)


@contextmanager
def _plain_state(model: Any) -> Iterator[None]:
    """Meanwhile, the module has plain tensors in place of its parameters, which may be sharded."""
    stand_ins = {id(x): torch.nn.Parameter(_like(x, x.device), x.requires_grad) for x in model.parameters()}
    old = replace_parameters(model, stand_ins)
    try:
        yield
    finally:
        replace_parameters(model, old)


def replace_parameters(model: Any, new: Mapping[int, Any]) -> dict[int, Any]:
    """`new` is keyed by the id of the parameter to replace. Returns what undoes it."""
    old = {}
    for module in model.modules():
        for name, x in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
            setattr(module, name, new[id(x)])
            old[id(new[id(x)])] = x
    return old
