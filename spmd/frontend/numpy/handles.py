"""Traced values. Variables never change, so a write moves a handle to a new one, and its views follow."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spmd.errors import Error, is_user_file
from spmd.frontend.numpy.numbers import Numbers
from spmd.graph.builder import Builder
from spmd.graph.ir import Var
from spmd.graph.patterns import Pattern
from spmd.rules.recorder import RECORDER, Tensor
from spmd.rules.value import TensorType, Value, Write

_PRINTERS = ("logging", "pprint")
_AMBIGUOUS = (
    "NumPy reshapes a transposed or sliced array into a view or a copy, depending on its strides, "
    "and a write has made the difference visible. Call .copy() on the reshaped array."
)


_UNKNOWN = "A value that depends on the function's arguments cannot {}: it is not known while planning. {}"
_WAYS_OUT = (
    "Compute both cases and choose with np.where, use NumPy's functions on it (np.take(table, ids, 0) for "
    "table[ids]), or fix the argument with functools.partial. To write it into an array, make that with np.zeros, "
    "or pass it as an argument."
)


class Handles(Builder):
    """A builder whose values act as NumPy's arrays and Python's numbers do."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        super().__init__(patterns)
        self.numbers, self.relies_on_memory_order = Numbers(), False

    def value(self, var: Var) -> Traced:
        return Traced(self, var)

    def rely_on_memory_order(self) -> None:
        self.relies_on_memory_order = True


class Traced(Value):
    # For a Python number that follows from float arguments, its place in the tracer's `numbers`.
    number: int | None = None
    # The plain arrays that show its elements to code which knows no traced values.
    _shown: tuple[weakref.ref[Any], ...] = ()

    def __init__(self, tracer: Handles, var: Var) -> None:
        self.tracer, self._var, self._in_doubt = tracer, var, False
        self._shape, self._dtype, density = tracer.types[var]
        self._is_routed = density < 1
        self.is_scalar = not self.shape

    def __repr__(self) -> str:
        # Debuggers and our own messages may see that it is traced. The function may not.
        caller = sys._getframe(1)
        is_functions = is_user_file(caller.f_code.co_filename) or caller.f_globals.get("__name__") in _PRINTERS
        if RECORDER.get() and is_functions:
            return repr(self._plain("be printed"))
        return f"<traced {TensorType(self.shape, self.dtype)}>"

    @property
    def variable(self) -> Var:
        if self._in_doubt:
            raise Error(_AMBIGUOUS)
        return self._var

    def assign(self, new: Tensor) -> None:
        if not self.tracer.is_made_each_round(self._var):
            raise Error("The function of a scan cannot write to an array from outside it. Carry that array instead.")
        if any(shown() is not None for shown in self._shown):
            raise Error(
                "A library has made a plain array of this one, which would not see the write. "
                "Give the library a copy, or write before you call it."
            )
        self._var = self.tracer.lift(new).variable
        self.tracer.rely_on_memory_order()

    @property
    def root(self) -> Traced:
        """The value that owns its elements."""
        return self

    def shown(self) -> Any:
        array = np.array(self.concrete("become a plain array"))
        array.flags.writeable = False
        self.root._shown = (*(x for x in self.root._shown if x() is not None), weakref.ref(array))
        return array

    def doubt(self) -> None:
        """A write may or may not have reached these elements, so reading them is an error."""
        self._in_doubt = True

    def viewed(self, read: Callable[[Value], Tensor], write: Write) -> Value:
        return View(self, read, write)

    @property
    def is_constant(self) -> bool:
        return self.variable in self.tracer.constants

    def concrete(self, purpose: str) -> Any:
        if self.number is not None:
            return np.asarray(self.tracer.numbers.read(self.number))
        if not self.is_constant:
            way_out = "Return it, and print the result." if purpose == "be printed" else _WAYS_OUT
            raise Error(_UNKNOWN.format(purpose, way_out))
        return self.tracer.fold(self.variable)


class View(Traced):
    def __init__(self, base: Traced, read: Callable[[Value], Tensor], write: Write) -> None:
        super().__init__(base.tracer, read(base).variable)
        self._base: Traced | None = base
        self._read, self._write, self._seen = read, write, base.variable
        # Those who know better say so.
        self.is_scalar, self.in_c_order = False, not self.shape

    @property
    def variable(self) -> Var:
        if self._base is not None and (self._seen != self._base.variable or not self.tracer.can_see(self._var)):
            self._in_doubt = self._write is None and self._seen != self._base.variable
            self._var, self._seen = self._read(self._base).variable, self._base.variable
        return super().variable

    def assign(self, new: Tensor) -> None:
        if isinstance(self._write, str):
            raise Error(self._write)
        if self._base is not None and self._write is not None:
            self._base.assign(self._write(self._base, new))
            self._var, self._seen = self.tracer.lift(new).variable, self._base.variable
            return
        if self._base is not None:
            self._base.doubt()
            self._base = None
        super().assign(new)

    @property
    def root(self) -> Traced:
        return self if self._base is None else self._base.root

    def doubt(self) -> None:
        if self._base is None:
            super().doubt()
        else:
            self._base.doubt()
