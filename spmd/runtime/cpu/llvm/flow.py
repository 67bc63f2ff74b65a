"""Loops, conditions and variables inside a kernel. A Python loop over `count` or `lanes` writes a native one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from spmd.runtime.cpu.llvm.numbers import CURRENT, Number, alike, number, select, smaller, vector


class Variable:
    def __init__(self, first: Number) -> None:
        self._like, self._place = first, CURRENT.get().allocate(first.type)
        self.value = first

    @property
    def value(self) -> Number:
        like = self._like
        return Number(CURRENT.get().value(f"load {like.type}, ptr {self._place}"), like.dtype, like.wide)

    @value.setter
    def value(self, new: Number) -> None:
        assert new.type == self._like.type, (new.type, self._like.type)
        CURRENT.get().lines.append(f"store {new.type} {new.ref}, ptr {self._place}")


@contextmanager
def when(condition: Number) -> Iterator[None]:
    lines = CURRENT.get().lines
    then, after = CURRENT.get().labels("then", "after")
    lines += f"br i1 {condition.ref}, label %{then}, label %{after}", f"{then}:"
    yield
    lines += f"br label %{after}", f"{after}:"


def require(condition: Number) -> None:
    """Otherwise the kernel gives up."""
    lines = CURRENT.get().lines
    failed, after = CURRENT.get().labels("failed", "after")
    lines += f"br i1 {condition.ref}, label %{after}, label %{failed}", f"{failed}:", "ret i32 1", f"{after}:"


def count(stop: Any, start: Any = 0, step: int = 1) -> Iterator[Number]:
    source, counter = CURRENT.get(), Variable(number(start))
    test, body, after = source.labels("test", "body", "done")
    source.lines += f"br label %{test}", f"{test}:"
    index = counter.value
    source.lines += f"br i1 {(index < stop).ref}, label %{body}, label %{after}", f"{body}:"
    yield index
    counter.value = index + step
    source.lines += f"br label %{test}", f"{after}:"


class Lanes(NamedTuple):
    """A vector's worth of consecutive indices. If `stop` is given, only those before it count."""

    start: Number
    stop: Number | None = None

    def shifted(self, by: Any) -> Lanes:
        return Lanes(self.start + by, None if self.stop is None else self.stop + by)

    @property
    def padded(self) -> Lanes:
        """For an array that has room for the whole vector."""
        return Lanes(self.start)

    @property
    def each(self) -> list[Number]:
        """The indices one by one. A lane that does not count repeats the last that does."""
        indices = [self.start + lane for lane in range(CURRENT.get().width)]
        return indices if self.stop is None else [smaller(index, self.stop - 1) for index in indices]

    @property
    def indices(self) -> Number:
        return self.start + vector([number(lane) for lane in range(CURRENT.get().width)])

    @property
    def mask(self) -> Number | None:
        if self.stop is None:
            return None
        left = smaller(self.stop - self.start, CURRENT.get().width).to("int32")
        return vector([number(lane, "int32") for lane in range(CURRENT.get().width)]) < left


def lanes(stop: Any, start: Any = 0) -> Iterator[Lanes]:
    """The body is written twice: for whole vectors, and for what is left."""
    width, (stop, start) = CURRENT.get().width, alike(stop, start)
    end = stop - ((stop - start) & (width - 1))
    yield from map(Lanes, count(end, start, width))
    with when(end < stop):
        yield Lanes(end, stop)


def ragged_lanes(stop: Number) -> Iterator[Lanes]:
    """For a long body, which is written once and checks the end in every round."""
    for start in count(stop, step=CURRENT.get().width):
        yield Lanes(start, stop)


class Fold:
    """Combines vectors lane by lane, and the lanes at the end."""

    def __init__(self, combine: Callable[[Number, Number], Number], identity: Number) -> None:
        self._combine, self._identity, self._total = combine, identity, Variable(identity.spread())

    def take(self, x: Number, at: Lanes) -> None:
        x, mask = x.to(self._identity.dtype), at.mask
        self._total.value = self._combine(x if mask is None else select(mask, x, self._identity), self._total.value)

    @property
    def result(self) -> Number:
        total, half = self._total.value, CURRENT.get().width
        while half := half // 2:
            total = self._combine(total, total.rotated(half))
        return total.lane(0)


def summed(stop: Any, term: Callable[[Lanes], Number], dtype: Any) -> Number:
    total = Fold(lambda x, y: x + y, number(0, dtype))
    for at in lanes(stop):
        total.take(term(at), at)
    return total.result
