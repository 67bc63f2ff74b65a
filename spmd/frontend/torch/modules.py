"""One kind of call of a module, as a function of arrays that gives its outputs and their gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from spmd.errors import Error
from spmd.frontend.numpy.function import ArraySpec, pure
from spmd.frontend.numpy.layers import Random
from spmd.frontend.numpy.transforms import dropping, grad, recompute
from spmd.frontend.torch.calls import INPUT, Call, Values, ordered, replayed
from spmd.frontend.torch.exporting import Exported, export
from spmd.frontend.torch.gradients import MarkedGradients, refuse_own_gradients
from spmd.frontend.torch.guards import PLAIN, SideEffectError, kind_of_call, refusing_effects
from spmd.frontend.torch.tensors import numpy_dtype, tensors_in
from spmd.graph.tree import leaves, map_leaves
from spmd.rules.op import Function
from spmd.rules.recorder import Tensor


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


@dataclasses.dataclass
class _Output:
    """Stands for a tensor in what the module returned."""

    __array_ufunc__ = None
    name: str


class ModuleCall:
    """`forward` is the module's own. It is exported as if its tensors were on the `device`.

    Nothing here has the order of the module's own dicts, which may differ between ranks.
    """

    def __init__(self, model: Any, forward: Function, tree: Mapping[str, Any], device: Any = "cpu") -> None:
        inputs, found = dict(sorted(tensors_in(tree).items())), list[Any]()

        def flat(*tensors: Any) -> list[Any]:
            by_path = dict(zip(inputs, tensors))
            given = map_leaves(lambda path, x: by_path.get(path, x), dict(tree))
            positional = [given.pop(key) for key in tree if key.isdigit()]
            with refusing_effects(model), MarkedGradients() if torch.is_grad_enabled() else nullcontext():
                returned = forward(*positional, **given)
            outputs = dict(sorted(tensors_in({"out": returned}).items()))
            refuse_own_gradients(outputs.values())
            found[:] = map_leaves(_stand_in, returned, "out"), {name: x.requires_grad for name, x in outputs.items()}
            return [*outputs.values()]

        def exported() -> Exported:
            kind, result = kind_of_call(model, forward, tree), export(model, flat, inputs, device)
            if kind != kind_of_call(model, forward, tree):
                raise SideEffectError(
                    "The module or one of its hooks changes a variable outside it, which a plan would do only once. "
                    "Return the value instead."
                )
            return result

        try:
            self.exported = exported()
        except SideEffectError:
            # A setting that is filled in on first use stays as it is from then on.
            self.exported = exported()
        self._returned, tracked = found
        uses = {call.args[0]: number for number, call in enumerate(self.exported.calls) if call.op == INPUT}
        self.parameters, self.buffers = (
            dict(sorted(named, key=lambda pair: (uses.get(f"{side}.{pair[0]}", -1), pair[0])))
            for side, named in (("params", model.named_parameters()), ("buffers", model.named_buffers()))
        )
        self.inputs = {path: spec_of(x) for path, x in inputs.items()}
        self._results = dict(zip(tracked, self.exported.outputs))
        self.outputs = {name: ArraySpec(call.shape, call.dtype) for name, call in self._results.items()}
        self.differentiable = [name for name, is_tracked in tracked.items() if is_tracked]
        # Beside a loss, the other outputs are most often only looked at.
        has_loss = any(not x.shape and x.dtype.kind not in "biu" for x in self.outputs.values())
        self.beside_a_loss = {name for name, x in self.outputs.items() if has_loss and x.shape}
        self.usually_differentiated = tuple(name for name in self.differentiable if name not in self.beside_a_loss)
        self.written = [*self.exported.written]
        self.sources = [f"params.{name}" for name, x in self.parameters.items() if x.requires_grad]
        self.sources += [f"inputs.{name}" for name, x in inputs.items() if x.requires_grad]
        # The calls that the backward pass makes again, each with whether its own result is kept.
        self.dropped: Mapping[Call, bool] = {}
        # A named strategy lays values out through these.
        self.in_use: Callable[[str, Tensor], Tensor] = lambda _, x: x
        self.marked: Callable[[Call, Tensor], Tensor] = lambda _, x: x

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
        arrays, calls = leaves({"params": params, "buffers": buffers, "inputs": inputs}), self.exported.calls

        def called(sources: Mapping[str, Tensor]) -> dict[str, Any]:
            own = arrays | dict(sources)

            def read(path: str) -> Tensor:
                side, _, name = path.partition(".")
                return self.in_use(name, own[path]) if side == "params" else own[path]

            values, random = Values(read), Random(seed)
            for call in (call for call in calls if call.op != INPUT):
                run: Function = partial(replayed, call, values, random, call.module)
                run = run if call not in self.dropped else (recompute if self.dropped[call] else dropping)(run)
                values[call] = self.marked(call, run())
            sides = {"outputs": self._results, "buffers": self.exported.written}
            return {side: {name: values[call] for name, call in ends.items()} for side, ends in sides.items()}

        def weighted(sources: Mapping[str, Tensor]) -> Any:
            results = called(sources)
            return sum((results["outputs"][name] * dy).sum() for name, dy in output_grads.items()), results

        if not output_grads:
            return called({})
        grads, results = grad(weighted, has_aux=True)({name: arrays[name] for name in self.reaching(output_grads)})
        return results | {"grads": grads}

    def reaching(self, outputs: Iterable[str]) -> list[str]:
        """The sources that these outputs depend on. The others get no gradient, not even zeros."""
        calls = ordered(map(self._results.__getitem__, outputs), _has_no_gradient)
        read = {call.args[0] for call in calls if call.op == INPUT}
        return [name for name in self.sources if name in read]


def _has_no_gradient(call: Call) -> bool:
    return call.name == "detach" or (not isinstance(call.type, list) and call.dtype.kind in "biu")


def _stand_in(path: str, x: Any) -> Any:
    if not isinstance(x, (torch.Tensor, *PLAIN)):
        raise Error(f"The module returns a {type(x).__name__} as {path}. Return tensors; for a cache, use_cache=False.")
    return _Output(path) if isinstance(x, torch.Tensor) else x
