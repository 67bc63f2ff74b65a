"""Gives each slot its memory: a place in one arena, or for a result, an array from a pool."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import DType
from spmd.planner.liveness import lifetimes
from spmd.planner.program import Program
from spmd.runtime.commands import ALIGNMENT


@dataclass(frozen=True)
class Buffers:
    """Where each written slot lives. `owners` leads from a slot to the first slot that used its memory.

    An owner is an argument, a place in the arena, or, if it has no offset, a new array on each run.
    """

    owners: Mapping[int, int]
    offsets: Mapping[int, int]
    arena_bytes: int


def assign_buffers(program: Program, largest: float = math.inf) -> Buffers:
    """The arena takes the temporaries of up to `largest` bytes, but for routed ones, whose sizes change."""
    owners, spans, steps = lifetimes(program)
    pooled = [x for x, (born, end) in spans.items() if born >= 0 and end < steps and program.slots[x].nbytes <= largest]
    pooled = [x for x in pooled if not program.slots[x].is_routed]
    offsets, size = _pack([(program.slots[slot].nbytes, *spans[slot]) for slot in pooled])
    return Buffers(owners, dict(zip(pooled, offsets)), size)


def _pack(requests: list[tuple[int, int, float]]) -> tuple[list[int], int]:
    """Offsets for (bytes, first step, last step), the largest first, each in the lowest gap that fits."""
    if not requests:
        return [], 0
    sizes, firsts, lasts = map(np.array, zip(*requests))
    sizes = -(-sizes // ALIGNMENT) * ALIGNMENT
    offsets, placed = np.zeros(len(sizes), np.int64), np.zeros(len(sizes), bool)
    for index in np.argsort(-sizes, kind="stable"):
        overlapping = np.flatnonzero(placed & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        overlapping = overlapping[np.argsort(offsets[overlapping])]
        ends = np.concatenate([[0], np.maximum.accumulate(offsets[overlapping] + sizes[overlapping])])
        fits = np.append(offsets[overlapping] - ends[:-1] >= sizes[index], True)
        offsets[index], placed[index] = ends[fits.argmax()], True
    return offsets.tolist(), int((offsets + sizes).max())


# The allocator reuses smaller arrays by itself.
LEAST_BYTES = 1 << 20


class Loan:
    """The base of an array that is handed out, and so of all its views. It ends with the last of them."""

    def __init__(self, memory: Array) -> None:
        self.memory, self.__array_interface__ = memory, memory.__array_interface__


class BufferPool:
    """Keeps the memory of a result that is no longer in use for the next, since clearing new pages is slow."""

    def __init__(self, shape: Shape, dtype: DType, keeps: bool) -> None:
        self._shape, self._dtype = shape, dtype
        self._size = math.prod(shape) * dtype.itemsize if keeps else 0
        self._kept: deque[Array] = deque(maxlen=1)

    def take(self) -> Array:
        if self._size < LEAST_BYTES:
            return np.empty(self._shape, self._dtype)
        loan: Any = Loan(self._kept.pop() if self._kept else np.empty(self._size, np.uint8))
        weakref.finalize(loan, _give_back, weakref.ref(self), loan.memory).atexit = False
        return np.asarray(loan).view(self._dtype).reshape(self._shape)


def _give_back(lender: weakref.ref[BufferPool], memory: Array) -> None:
    if pool := lender():
        pool._kept.append(memory)
