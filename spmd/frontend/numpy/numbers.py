"""Python's arithmetic on a function's float arguments, repeated in Python before a call where the trace rests on it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spmd.frontend.numpy.places import is_same

# These raise, or give another kind of number, for some operands. NumPy's do neither.
_PARTIAL = (operator.truediv, operator.floordiv, operator.mod, operator.pow)


class Numbers:
    """A list of steps, each with the value that it had while the function was traced."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.arguments: dict[int, str] = {}
        self._steps: dict[int, tuple[Callable[..., Any], Sequence[int]]] = {}
        # The steps whose values the function has looked at, and those that must give the same kind of number again.
        self.read_steps: set[int] = set()
        self._partial: set[int] = set()

    def constant(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def argument(self, path: str, value: float) -> int:
        self.arguments[place := self.constant(value)] = path
        return place

    def apply(self, function: Callable[..., Any], operands: Sequence[int]) -> int:
        try:
            place = self.constant(function(*(self.values[x] for x in operands)))
        except ArithmeticError:
            self.read_steps.update(operands)
            raise
        self._steps[place] = function, operands
        is_fixed = operands[-1] not in self._steps and operands[-1] not in self.arguments
        if function in _PARTIAL and (function is operator.pow or not is_fixed):
            self._partial.add(place)
        return place

    def read(self, place: int) -> Any:
        self.read_steps.add(place)
        return self.values[place]

    def deciding(self) -> dict[str, float]:
        """The arguments that a step which was read follows from."""
        needed = {*self.read_steps}
        for place in reversed(self._steps):
            needed.update(self._steps[place][1] if place in needed else ())
        return {path: self.values[place] for place, path in self.arguments.items() if place in needed}

    def hold(self, given: Mapping[str, Any]) -> bool:
        """Whether the function would take the same path with these arguments."""
        if not (self.read_steps or self._partial):
            return True
        old, new = self.values, [*self.values]
        for place, path in self.arguments.items():
            new[place] = float(given[path])
        try:
            for place, (function, operands) in self._steps.items():
                new[place] = function(*(new[x] for x in operands))
        except ArithmeticError:
            return False
        is_alike = all(type(new[x]) is type(old[x]) for x in self._partial)
        return is_alike and all(is_same(new[x], old[x]) for x in self.read_steps)
