"""A NumPy call without its arrays, and what it gives for arrays of some shapes, which one trace of it tells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error, ShapeError
from spmd.frontend.numpy.fallback import GatheredOp
from spmd.frontend.numpy.handles import Traced, View
from spmd.frontend.numpy.tracer import Tracer
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.block import Shape
from spmd.mesh.reductions import DType
from spmd.rules.ops.creation import Literal
from spmd.rules.value import TensorType

# A function that makes an argument from the call's operands, followed by what it takes besides.
Template = tuple[Any, ...]
# An array's shape, dtype and whether it is contiguous, or the class of a number.
Kind = tuple[Shape, DType, bool] | type


def _operand(operands: Sequence[Any], number: int) -> Any:
    return operands[number]


def _fixed(operands: Sequence[Any], value: Any, *_: Any) -> Any:
    return value.array if isinstance(value, Literal) else value


def _nested(operands: Sequence[Any], kind: type, *items: Template) -> Any:
    filled = [x[0](operands, *x[1:]) for x in items]
    return slice(*filled) if kind is slice else kind(filled)


def template_of(x: Any, is_operand: Callable[[Any], bool], operands: list[Any]) -> Template:
    """Adds the operands that it meets to the list."""
    if is_operand(x):
        operands.append(x)
        return _operand, len(operands) - 1
    if isinstance(x, list | tuple | slice | dict):
        items = (x.start, x.stop, x.step) if isinstance(x, slice) else x.items() if isinstance(x, dict) else x
        kind = next(kind for kind in (list, tuple, slice, dict) if isinstance(x, kind))
        return _nested, kind, *(template_of(item, is_operand, operands) for item in items)
    # Equal numbers may differ in sign or kind, which their text shows.
    return (
        _fixed,
        Literal(x) if isinstance(x, np.ndarray) else x,
        type(x),
        isinstance(x, float | complex | np.inexact) and repr(x),
    )


class Call:
    """Calls are compared by identity. Its results with the numbers `made` are new arrays."""

    def __init__(self, function: Callable[..., Any], template: Template | None, made: tuple[int, ...]) -> None:
        self.function, self._template, self.made = function, template, made

    def __call__(self, *operands: Any) -> Any:
        if self._template is None:
            return self.function(*operands)
        args, kwargs = _nested(operands, *self._template[1:])
        return self.function(*args, **kwargs)

    def results(self, *operands: Any) -> list[Any]:
        return [*leaves(self(*operands)).values()]


@lru_cache(maxsize=1 << 12)
def call_of(function: Callable[..., Any], template: Template | None = None, made: tuple[int, ...] = (0,)) -> Call:
    """Without a template, the operands are the arguments."""
    return Call(function, template, made)


class Result(NamedTuple):
    """It `is_operand` number `of`, or a view of that, or else new. NumPy may copy a view that `is_ambiguous`."""

    shape: Shape
    dtype: DType
    in_c_order: bool
    is_scalar: bool
    is_python_number: bool
    of: int | None = None
    is_operand: bool = False
    is_read_only: bool = False
    is_ambiguous: bool = False


class Outcome(NamedTuple):
    """`nesting` has each of the `results`' numbers in its place. A call that `may_fail` can do so for some values."""

    results: tuple[Any, ...]
    nesting: Any
    written: tuple[int, ...]
    may_fail: bool


def stand_in(tracer: Tracer, name: str, kind: Kind) -> Traced:
    shape, dtype, in_c_order = ((), np.dtype(kind), True) if isinstance(kind, type) else kind
    value = tracer.input(name, TensorType(shape, dtype))
    value.in_c_order, value.is_scalar, value.weak = in_c_order, isinstance(kind, type), kind is float
    return value


@lru_cache(maxsize=1 << 12)
def outcome_of(call: Call, kinds: tuple[Kind, ...]) -> Outcome | None:
    """None if it cannot be recorded, for want of a rule or because it needs the values."""
    tracer = Tracer(strict=True)
    try:
        with tracer.recording():
            operands = [stand_in(tracer, str(number), kind) for number, kind in enumerate(kinds)]
            returned = call(*operands)
            found = leaves(returned)
            results = tuple(_result(x, operands) if isinstance(x, Traced) else x for x in found.values())
            written = tuple(n for n, x in enumerate(operands) if x.variable != tracer.inputs[str(n)])
    except ShapeError as error:
        raise ValueError(error.message) from None
    except Error:
        return None
    indexing = (x for x in tracer.nodes if x.op.checks_integers)
    may_fail = any(isinstance(node.op, GatheredOp) for node in tracer.nodes) or any(
        tracer.types[var].dtype.kind in "iu" and var not in tracer.constants for x in indexing for var in x.inputs[1:]
    )
    numbers = dict(zip(found, range(len(found))))
    return Outcome(results, map_leaves(lambda path, _: numbers[path], returned), written, may_fail)


def _result(x: Traced, operands: list[Traced]) -> Result:
    found, writes = Result(x.shape, x.dtype, x.in_c_order, x.is_scalar, x.weak), []
    while isinstance(x, View) and x._base is not None:
        writes.append(x._write)
        x = x._base
    if (of := next((number for number, operand in enumerate(operands) if operand is x), None)) is None:
        return found
    is_read_only = any(isinstance(write, str) for write in writes)
    return found._replace(of=of, is_operand=not writes, is_read_only=is_read_only, is_ambiguous=None in writes)
