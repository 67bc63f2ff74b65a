"""The part of a tensor that one rank holds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.mesh.process_mesh import Ints

Array = NDArray[Any]
Shape = tuple[int, ...]


class Range(NamedTuple):
    """The indices `start:stop` of a factor of `size`."""

    size: int
    start: int
    stop: int


@dataclass(frozen=True)
class Block:
    """For each dim, a range of each of its factors. A rank stores those indices in ascending order."""

    dims: tuple[tuple[Range, ...], ...]

    @staticmethod
    def whole(shape: Shape) -> Block:
        return Block(tuple((Range(size, 0, size),) for size in shape))

    @cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(r.stop - r.start for r in dim) for dim in self.dims)

    @cached_property
    def global_shape(self) -> Shape:
        return tuple(math.prod(r.size for r in dim) for dim in self.dims)

    def runs(self, dim: int) -> tuple[Ints, int]:
        """The global starts of the dim's runs of consecutive indices, and their common length."""
        ranges, inner = list(self.dims[dim]), 1
        while len(ranges) > 1 and ranges[-1].stop - ranges[-1].start == ranges[-1].size:
            inner *= ranges.pop().size
        starts = np.zeros(1, np.int64)
        for size, start, stop in ranges[:-1]:
            starts = (starts[:, None] * size + np.arange(start, stop)).ravel()
        size, start, stop = ranges[-1]
        return (starts * size + start) * inner, (stop - start) * inner

    def indices(self, dim: int) -> Ints:
        """The global index of each local position along `dim`."""
        starts, length = self.runs(dim)
        return (starts[:, None] + np.arange(length)).ravel()

    def ends(self, dim: int) -> Ints:
        """The first and the last global index along `dim`."""
        ends = np.zeros(2, np.int64)
        for size, start, stop in self.dims[dim]:
            ends = ends * size + (start, stop - 1)
        return ends

    def locate(self, dim: int, indices: Array) -> tuple[Array, Array]:
        """The local position of each global index along `dim`, and whether this block holds it."""
        rest, position, stride = np.asarray(indices, np.int64), np.zeros(np.shape(indices), np.int64), 1
        held = np.ones(np.shape(indices), bool)
        for size, start, stop in reversed(self.dims[dim]):
            rest, digit = np.divmod(rest, max(size, 1))
            held &= (digit >= start) & (digit < stop)
            position += (digit - start) * stride
            stride *= stop - start
        held &= rest == 0
        return np.where(held, position, 0), held

    def take(self, whole: Array) -> Array:
        """This block of a whole array; a view where NumPy can make one."""
        sizes, where = self._factored
        return whole.reshape(sizes)[where].reshape(self.shape)

    @cached_property
    def _factored(self) -> tuple[Shape, tuple[Any, ...]]:
        ranges = [r for dim in self.dims for r in dim]
        return tuple(r.size for r in ranges), (*(slice(r.start, r.stop) for r in ranges), ...)
