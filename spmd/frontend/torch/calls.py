"""An exported module as plain data: ATen calls that refer to each other, and their replay as NumPy's functions."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import spmd.frontend.torch.images
import spmd.frontend.torch.layers  # noqa: F401  (they register their ops)
from spmd.errors import Error, Source
from spmd.frontend.numpy.layers import Random
from spmd.frontend.numpy.tracer import current_tracer
from spmd.frontend.torch.aten import ATEN, tensor, unsupported
from spmd.mesh.block import Shape
from spmd.mesh.reductions import DType
from spmd.rules.op import Function, parameters_of
from spmd.rules.recorder import Tensor
from spmd.rules.value import TensorType

# Its one argument is a path such as `params.lm_head.weight`, `buffers.mask` or `inputs.0`.
INPUT = "input"


@dataclass(eq=False, repr=False)
class Call:
    """`op` has its overload, as in `add.Tensor`. `args` and `kwargs` include the defaults.

    `type` is a list if it has several results. `module` is the path of the module that makes the call.
    """

    __match_args__ = ("name", "args")

    op: str
    args: tuple[Any, ...]
    type: Any
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    source: Source | None = None
    module: str = ""

    @property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> list[Call]:
        found: list[Call] = []
        mapped(found.append, (self.args, self.kwargs))
        return found

    @property
    def parameter(self) -> str:
        """Its name, if it is a parameter."""
        is_one = self.op == INPUT and self.args[0].startswith("params.")
        return self.args[0].removeprefix("params.") if is_one else ""

    @property
    def is_random(self) -> bool:
        return (rule := rule_for(self.op)) is not None and "random" in _parameters(rule)

    def reading(self, new: Callable[[Call], Any], **changes: Any) -> Call:
        """A copy with `new(operand)` in place of each operand."""
        return replace(self, args=mapped(new, self.args), kwargs=mapped(new, self.kwargs), **changes)

    def made(self, op: str, *args: Any, shape: Shape | None = None, dtype: DType | None = None) -> Call:
        """A call on the same line, by default of the same type."""
        kind = TensorType(self.shape if shape is None else shape, dtype or self.dtype)
        return Call(op, args, kind, {}, self.source, self.module)


def mapped(function: Callable[[Call], Any], x: Any) -> Any:
    if isinstance(x, Call):
        return function(x)
    if type(x) in (list, tuple):
        return type(x)([mapped(function, item) for item in x])
    return {key: mapped(function, item) for key, item in x.items()} if type(x) is dict else x


def ordered(results: Iterable[Call], is_known: Callable[[Call], bool] = lambda _: False) -> Iterator[Call]:
    """All that the results depend on, each call after its operands.

    The order follows from the operands alone. That of the export may differ between ranks, as a set's does.
    """
    seen, pending = set[Call](), [(x, False) for x in results][::-1]
    while pending:
        call, is_ready = pending.pop()
        if is_ready:
            yield call
        elif call not in seen and not is_known(call):
            seen.add(call)
            pending += [(call, True), *((x, False) for x in reversed(call.operands))]


def described(call: Call, name_of: Callable[[Call], object]) -> str:
    return repr((call.op, mapped(name_of, (call.args, call.kwargs)), call.type))


def rule_for(op: str) -> Function | None:
    return ATEN.get(op) or ATEN.get(op.partition(".")[0])


def _parameters(function: Function) -> dict[str, inspect.Parameter]:
    return {x.name: x for x in parameters_of(function)}


def replayed(call: Call, values: Mapping[Call, Any], random: Random | None, module: str = "") -> Any:
    """In a trace, its ops get its line, and its result the name of the `module`."""
    first = len(tracer.nodes) if (tracer := current_tracer()) else 0
    try:
        result = _applied(call, values, random)
    except Error as error:
        raise Error(error.message, call.source) from None
    if tracer and len(tracer.nodes) > first:
        tracer.nodes[first:] = [x._replace(source=call.source) for x in tracer.nodes[first:]]
        if module and hasattr(result, "variable"):
            tracer.labels.setdefault(result.variable, f"{module}:{call.name.lstrip('_')}")
    return result


class Values(dict[Call, Any]):
    """Asks `read` for an input, by its path, at each use. So a weight may be gathered anew for each."""

    def __init__(self, read: Callable[[str], Tensor]) -> None:
        self.read = read

    def __missing__(self, call: Call) -> Tensor:
        assert call.op == INPUT, call.op
        return self.read(call.args[0])


def _applied(call: Call, values: Mapping[Call, Any], random: Random | None) -> Any:
    function = rule_for(call.op)
    assert function
    args, kwargs = mapped(values.__getitem__, (call.args, call.kwargs))
    offered, parameters = {**kwargs, "out": call.type, "random": random}, _parameters(function)
    if "operands" not in parameters:
        args = args[: sum(x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters.values())]
    result = function(*args, **{name: offered[name] for name in parameters if name in offered})

    def conformed(x: Any, kind: TensorType) -> Any:
        if x is not None and (x := tensor(x, kind.dtype)).shape != kind.shape:
            raise unsupported(f"aten.{call.op} with these arguments")
        return x

    return [*map(conformed, result, call.type)] if isinstance(call.type, list) else conformed(result, call.type)
