"""What is tracing now, and what NumPy's functions do to its values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from spmd.errors import Error

# An array or a `Value`. NumPy's protocols make them interchangeable, which its stubs cannot say.
Tensor = Any


class Recorder(Protocol):
    """Whatever is tracing now. `loops` are the repeated regions that are open."""

    loops: tuple[int, ...]

    def apply(self, op: Any, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> tuple[Tensor, ...]: ...

    def lift(self, operand: Any) -> Tensor:
        """Any array or number as a `Value`."""

    def lay_out_like(self, new: Tensor, model: Tensor) -> None: ...

    def holds_traced(self, nested: Any) -> bool: ...

    def number(self, size: Any) -> Tensor:
        """A symbolic size as a traced Python integer."""

    def arithmetic(self, python: Callable[..., Any], ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
        """An operator on Python numbers, some of them traced."""

    def rely_on_memory_order(self) -> None:
        """The result would differ if an argument were stored in another order."""

    def call_without_rule(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_small: bool = False
    ) -> Any:
        """If it `is_small`, its operands are summaries that every rank is meant to gather."""


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
# NumPy functions and ufuncs, and what each does to values. `spmd.frontend.numpy.api` fills it.
NUMPY: dict[Any, Callable[..., Any]] = {}


def recorder() -> Recorder:
    if (current := RECORDER.get()) is None:
        raise Error("A traced value was used after its function was traced. Return it instead of storing it.")
    return current


def lift(operand: Any) -> Tensor:
    return recorder().lift(operand)


def implements(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Says what NumPy functions do to values. The handler returns NotImplemented for options it lacks."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        NUMPY.update(dict.fromkeys(functions, handler))
        return handler

    return register
