"""Exports a module, and replays its ATen ops as NumPy's, so that it can be traced like any function."""

from __future__ import annotations

import inspect
import operator
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_arg
from torch.fx.operator_schemas import get_signature_for_torch_op

import spmd.frontend.torch.layers  # noqa: F401  (registers its ops)
from spmd.errors import Error, Source
from spmd.frontend.numpy.function import ArraySpec
from spmd.frontend.numpy.layers import Random
from spmd.frontend.numpy.tracer import current_tracer
from spmd.frontend.torch.aten import ATEN, tensor, unsupported
from spmd.frontend.torch.tensors import as_array, numpy_dtype
from spmd.rules.op import Function
from spmd.rules.recorder import Tensor
from spmd.rules.value import TensorType

# They check what the export has already fixed.
SKIPPED = ("_assert_tensor_metadata",)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Results(NamedTuple):
    """The flat outputs, and the new values of the buffers that were written to."""

    outputs: list[Tensor]
    buffers: dict[str, Tensor]


class Imported:
    """`module` takes tensors by position, and returns a flat list of them. Only the inputs' types are read."""

    def __init__(self, module: Any, inputs: Sequence[Any]) -> None:
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                exported = torch.export.export(module, tuple(inputs), strict=False)
                self.program = exported.run_decompositions(_decompositions())
        except Error:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise Error(
                f"torch.export cannot export the module: {type(error).__name__}: {cause} It must not branch on a "
                "tensor's values, nor make a shape from them."
            ) from error
        self.signature = self.program.graph_signature
        for node in self._nodes():
            if not (node.target is operator.getitem or _rule_for(node.target) or _names(node.target)[1] in SKIPPED):
                raise Error(unsupported(str(node.target)).message, _source(node))
        for spec in self.signature.output_specs:
            if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION):
                raise Error(f"The module writes to {spec.target}, which is no buffer. Write to a clone() of it.")
        self.written = [spec.target for spec in self.signature.output_specs if spec.target]
        self._outputs = self.program.graph.output_node().args[0][len(self.written) :]
        self.output_specs = [ArraySpec(*_type(node.meta["val"])) for node in self._outputs]

    @property
    def text(self) -> str:
        """Its ops and their types."""
        return repr([(x.format_node(), _type(x.meta.get("val"))) for x in self.program.graph.nodes if x.op != "output"])

    def read_by(self, outputs: Sequence[int]) -> tuple[list[str], list[int]]:
        """The state and the inputs that a gradient can reach from the outputs at these positions."""
        reached = {self._outputs[number] for number in outputs}
        for node in reversed(self.program.graph.nodes):
            if node in reached and _names(node.target)[1] != "detach":
                reached.update(node.all_input_nodes)
        names, specs = {node.name for node in reached}, self.signature.input_specs
        inputs = (spec for spec in specs if spec.kind == InputKind.USER_INPUT)
        state = [spec.target for spec in specs if spec.kind == InputKind.PARAMETER and spec.arg.name in names]
        return state, [number for number, spec in enumerate(inputs) if spec.arg.name in names]

    def _nodes(self) -> Iterator[Any]:
        return (node for node in self.program.graph.nodes if node.op == "call_function")

    def __call__(self, state: Mapping[str, Tensor], inputs: Sequence[Tensor], random: Random) -> Results:
        """`state` has the parameters and the buffers, by all their names."""
        given, values = iter(inputs), dict[str, Any]()
        for spec in self.signature.input_specs:
            if spec.kind == InputKind.CONSTANT_TENSOR:
                values[spec.arg.name] = tensor(as_array(self.program.constants[spec.target]))
            else:
                values[spec.arg.name] = next(given) if spec.kind == InputKind.USER_INPUT else state[spec.target]
        for node in self._nodes():
            values[node.name] = _replayed(node, values, random)
        specs = [(spec, values[spec.arg.name]) for spec in self.signature.output_specs]
        return Results(
            [x for spec, x in specs if not spec.target], {spec.target: x for spec, x in specs if spec.target}
        )


def _names(op: Any) -> tuple[str, str]:
    """With its overload, and without."""
    name = str(op).removeprefix("aten.")
    return name, name.partition(".")[0]


def _rule_for(op: Any) -> Function | None:
    return next((ATEN[name] for name in _names(op) if name in ATEN), None) if str(op).startswith("aten.") else None


@cache
def _decompositions() -> Any:
    """PyTorch takes apart every op that has no rule here, down to its core set."""
    table = torch.export.default_decompositions()
    for op in [op for op in table if _rule_for(op)]:
        table.pop(op)
    return table


@cache
def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


@cache
def _schema(op: Any) -> inspect.Signature:
    return get_signature_for_torch_op(op)[0]


def _source(node: Any) -> Source | None:
    """The innermost line outside PyTorch's own layers, if there is one."""
    frames = [Source(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    own = [x for x in frames if not x.file.startswith((*torch.__path__, os.path.dirname(__file__)))]
    return next(reversed(own or frames), None)


def _type(fake: Any) -> Any:
    if isinstance(fake, tuple | list):
        return [*map(_type, fake)]
    return None if fake is None else TensorType(tuple(fake.shape), numpy_dtype(fake.dtype))


def _replayed(node: Any, values: Mapping[str, Any], random: Random) -> Any:
    if node.target is operator.getitem:
        if (value := values[node.args[0].name][node.args[1]]) is None and node.users:
            raise Error(unsupported(f"result {node.args[1]} of {node.args[0].target}").message, _source(node))
        return value
    if (function := _rule_for(node.target)) is None:
        return None
    tracer, source = current_tracer(), _source(node)
    first = len(tracer.nodes) if tracer else 0
    try:
        result = _applied(function, node, values, random)
    except Error as error:
        raise Error(error.message, source) from None
    if tracer:
        tracer.nodes[first:] = [x._replace(source=source) for x in tracer.nodes[first:]]
    return result


def _applied(function: Function, node: Any, values: Mapping[str, Any], random: Random) -> Any:
    bound, parameters = _schema(node.target).bind(*node.args, **node.kwargs), _parameters(function)
    bound.apply_defaults()
    args, kwargs = map_arg((bound.args, bound.kwargs), lambda x: values[x.name])
    offered = {**kwargs, "out": (kinds := _type(node.meta["val"])), "random": random}
    if "common" in parameters:
        offered["common"] = numpy_dtype(torch.result_type(*map_arg(node.args, lambda x: x.meta["val"])))
    if "operands" not in parameters:
        args = args[: sum(x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters.values())]
    result = function(*args, **{name: offered[name] for name in parameters if name in offered})

    def conformed(x: Any, kind: TensorType) -> Any:
        if x is not None and (x := tensor(x, kind.dtype)).shape != kind.shape:
            raise unsupported(f"{node.target} with these arguments")
        return x

    return [*map(conformed, result, kinds)] if isinstance(kinds, list) else conformed(result, kinds)
