"""Random operands, from which an op's declaration builds the examples that test it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.rules.signature import BATCH, Rule, factors_in, parse

T = TypeVar("T")


class Example(NamedTuple):
    operands: tuple[Array, ...]
    attrs: dict[str, Any]


def example(*operands: Array, **attrs: Any) -> Example:
    return Example(operands, attrs)


class Draw:
    """Sizes are small and mostly do not divide a mesh, so blocks come out uneven or empty."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def size(self) -> int:
        return self.choice((1, 2, 3, 4, 4, 5, 6, 7))

    def shape(self, fewest: int = 1, most: int = 3) -> Shape:
        return tuple(self.size() for _ in range(self.integer(fewest, most)))

    def broadcastable(self, shape: Shape) -> Shape:
        kept = shape[self.choice((0, 0, self.integer(0, len(shape)))) :]
        return tuple(self.choice((1, size, size, size)) for size in kept)

    def axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(sorted(self.rng.permutation(ndim)[: self.integer(1, ndim)].tolist()))

    def floats(self, shape: Shape, low: float = -2, high: float = 2) -> Array:
        return np.asarray(self.rng.uniform(low, high, shape))

    def ints(self, shape: Shape, low: int, high: int) -> Array:
        return np.asarray(self.rng.integers(low, high + 1, shape))

    def seed(self) -> Array:
        return self.ints((self.integer(2, 3),), 0, 99).astype(np.uint64)

    def along_an_axis(self, **attrs: Any) -> Example:
        x = self.floats(self.shape())
        return example(x, axis=self.integer(0, x.ndim - 1), **attrs)

    def fitting(self, rule: Rule, **attrs: Any) -> Example:
        """Floats of shapes that fit the rule."""
        inputs, batch = parse(rule.text)[0], self.shape(1, 2)
        sizes = {n: int(n) if n.isdigit() else self.size() for dims in inputs for n in factors_in(dims)}
        sizes |= rule.sizes
        shapes = [
            [n for dim in dims for n in (batch if dim == (BATCH,) else [np.prod([sizes[f] for f in dim])])]
            for dims in inputs
        ]
        return example(*(self.floats(tuple(map(int, shape))) for shape in shapes), **attrs)
