"""Records what a function does to its arguments, with the line of each op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import spmd.frontend.numpy.api  # noqa: F401  (registers NumPy's functions)
from spmd.errors import Error
from spmd.frontend.numpy.api.creation import as_dtype
from spmd.frontend.numpy.fallback import call_without_rule
from spmd.frontend.numpy.handles import Handles, Traced
from spmd.frontend.numpy.observer import OBSERVER
from spmd.frontend.numpy.outside import Outside
from spmd.graph.ir import Layers
from spmd.graph.patterns import Pattern
from spmd.graph.tree import leaves
from spmd.mesh.reductions import is_float
from spmd.rules.op import Op
from spmd.rules.ops.creation import Literal, arange, constant
from spmd.rules.recorder import RECORDER, Tensor
from spmd.rules.symbols import Symbolic
from spmd.rules.value import TensorType, Value


def check_dtype(dtype: np.dtype[Any], name: str) -> None:
    if not (dtype.kind in "biuc" or is_float(dtype)):
        raise Error(f"{name} has dtype {dtype}, which cannot be sharded. Use numbers or booleans.")


def check_class(x: Any) -> None:
    """A masked array, a matrix or a pandas Series has operators and methods of its own."""
    override = getattr(type(x), "__array_ufunc__", None) if hasattr(x, "dtype") or hasattr(x, "dtypes") else None
    if override and type(x) not in (np.ndarray, np.memmap) and not type(x).__module__.startswith("spmd."):
        way_out = "x.filled(0) and x.mask" if hasattr(x, "filled") else "np.asarray(x)"
        raise Error(f"A {type(x).__name__} would lose its meaning in a plan. Use plain arrays, such as {way_out}.")


def raising(errstate: Mapping[str, Any]) -> dict[str, str]:
    """The kinds of floating-point error that do more than warn."""
    return {kind: mode for kind, mode in errstate.items() if mode not in ("ignore", "warn", "print")}


class Tracer(Handles):
    def __init__(self, strict: bool = False, patterns: Sequence[Pattern] = ()) -> None:
        super().__init__(patterns)
        self.strict = strict
        # How floating-point errors were handled at the start, and the kinds that the function ignored somewhere.
        self.errstate: Mapping[str, Any] = np.geterr()
        self.ignored: set[str] = set()
        # What the functions that are passed to NumPy read, which a plan calls only after this one has returned.
        self.callbacks: list[Outside] = []

    def input(self, name: str, kind: TensorType, layers: Layers | None = None) -> Traced:
        check_dtype(kind.dtype, name)
        value = self.new(kind, layers)
        self.inputs[name], value.is_scalar = value.variable, False
        return value

    def apply(self, op: Op, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> tuple[Traced, ...]:
        values = [self.lift(operand) for operand in operands]
        inputs = tuple(value.variable for value in values)
        if not all(map(self.can_see, inputs)):
            raise Error("A value from inside a scan was used outside it. Return it from the scan's function.")
        if (errstate := np.geterr()) != self.errstate:
            self._note_errstate(errstate)
        # An attribute is part of the op, so a float that is used as one is guarded.
        attrs = {name: x.item() if isinstance(x, Value) else x for name, x in attrs.items()}
        results = self.record(op, inputs, attrs)
        for result in results:
            result.in_c_order = result.ndim < 2 or all(value.in_c_order for value in values)
        return results

    def _note_errstate(self, errstate: Mapping[str, Any]) -> None:
        if raising(errstate) != raising(self.errstate):
            raise Error(
                "A plan cannot raise for floating-point errors in only some of its ops, nor let the function catch "
                "one. Put np.errstate around the call of the plan, or test the result with np.isfinite."
            )
        self.ignored |= {kind for kind, mode in errstate.items() if mode == "ignore" != self.errstate[kind]}

    def lift(self, operand: Any) -> Traced:
        if isinstance(operand, Traced):
            if operand.tracer is self:
                return operand
            operand = operand.concrete("be used after its function was traced")
        if isinstance(operand, Symbolic):
            return self.number(operand)
        if isinstance(operand, list | tuple) and self.holds_traced(operand):
            return np.stack([self.lift(item) for item in operand])  # type: ignore[return-value]
        check_class(operand)
        for item in operand if isinstance(operand, list | tuple) else ():
            check_class(item)
        observer, is_array = OBSERVER.get(), isinstance(operand, np.ndarray)
        is_large = is_array and observer is not None and observer.outside.is_large(operand)
        literal = Literal(operand, copy=not is_large)
        check_dtype(literal.array.dtype, "A constant")
        value = self.record(constant, (), {"value": literal})[0]
        value.in_c_order = not is_array or operand.flags.c_contiguous
        return value

    def arithmetic(self, python: Callable[..., Any], ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
        operands = [self.number(x) if isinstance(x, Symbolic) else x for x in operands]
        is_known = all(x.number is not None for x in operands if isinstance(x, Traced))
        if is_known:
            places = [x.number if isinstance(x, Traced) else self.numbers.constant(x) for x in operands]
            place = self.numbers.apply(python, places)  # type: ignore[arg-type]
            kind = type(self.numbers.values[place])
        else:
            kind = type(python(*(x.stands_for(1) if isinstance(x, Traced) else x or 1 for x in operands)))
        # Python counts with truth values, where NumPy has logic, and its powers may leave the operands' kind.
        if kind is not bool:
            operands = [self._as_number(x, kind) for x in operands]
        result = ufunc(*operands)
        result.weak, result.number = True, place if is_known else None
        return result

    def _as_number(self, x: Any, kind: type) -> Any:
        if not isinstance(x, Traced):
            return int(x) if type(x) is bool else x
        return x if np.can_cast(kind, x.dtype) else as_dtype(x, kind)

    def lay_out_like(self, new: Tensor, model: Tensor) -> None:
        if new.variable != model.variable and not self.differentiating:
            self.likes.setdefault(new.variable, model.variable)

    def holds_traced(self, nested: Any) -> bool:
        return any(isinstance(leaf, Value | Symbolic) for leaf in leaves(nested).values())

    def number(self, size: Any) -> Traced:
        number = arange(count=1, start=size)[0]
        number.weak = True
        return number

    def call_without_rule(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_small: bool = False
    ) -> Any:
        return call_without_rule(function, args, kwargs, self.strict, self.callbacks, is_small)


def current_tracer() -> Tracer | None:
    recorder = RECORDER.get()
    return recorder if isinstance(recorder, Tracer) else None
