"""A list of calls whose arguments are bound once, so that running it again takes next to no Python."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from spmd.mesh.block import Array

Action = Callable[[], object]
ALIGNMENT = 64


def aligned_bytes(count: int) -> Array:
    memory = np.empty(count + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:count]


class CommandBuffer:
    """What writes to it may take views of its arrays, but must read and write their data only in calls."""

    def __init__(self, scratch_bytes: int = 0) -> None:
        self.calls: list[Action] = []
        # The most scratch memory in use at once. A command buffer that starts with this much allocates no more.
        self.scratch_bytes = scratch_bytes
        self._pool, self._used = aligned_bytes(scratch_bytes), 0

    def call(self, function: Callable[..., object], *args: Any, **options: Any) -> None:
        self.calls.append(partial(function, *args, **options) if args or options else function)

    def scratch(self, shape: Sequence[int], dtype: Any) -> Array:
        """Memory that is the caller's until the enclosing `scope` ends."""
        start, size = self._used, math.prod(shape) * np.dtype(dtype).itemsize
        self._used += -(-size // ALIGNMENT) * ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, self._used)
        if self._used > len(self._pool):
            return np.empty(shape, dtype)
        return self._pool[start : start + size].view(dtype).reshape(shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        used = self._used
        try:
            yield
        finally:
            self._used = used

    def copy(self, source: Array, target: Array) -> None:
        if source is not target:
            self.call(target.__setitem__, ..., source)

    def copy_each(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        for source, target in pairs:
            self.copy(source, target)

    def combine(self, ufunc: np.ufunc, x: Array, y: Array, out: Array, count: int = 1) -> None:
        """`count` tells how many such calls come together."""
        self.call(ufunc, x, y, out=out, dtype=out.dtype)

    def copied(self, x: Array, dtype: Any = None) -> Array:
        """`x` in C-ordered scratch memory."""
        copy = self.scratch(x.shape, dtype or x.dtype)
        self.copy(x, copy)
        return copy

    def reshaped(self, x: Array, shape: Sequence[int]) -> Array:
        """For reading. It copies only if it must."""
        try:
            return x.reshape(shape, copy=False)
        except ValueError:
            return self.copied(x).reshape(shape)

    def flat(self, x: Array) -> Array:
        return self.reshaped(x, (x.size,))

    def rows(self, x: Array) -> Array:
        """`x` as a matrix of its last dim."""
        return self.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1))


class _Immediate(CommandBuffer):
    def call(self, function: Callable[..., object], *args: Any, **options: Any) -> None:
        function(*args, **options)

    def scratch(self, shape: Sequence[int], dtype: Any) -> Array:
        return np.empty(shape, dtype)


# Makes each call as it is given, and keeps none.
IMMEDIATE: CommandBuffer = _Immediate()


# Takes a `CommandBuffer` to put its calls on, the operands, and then C-ordered arrays to write the results into.
Writer = Callable[..., object]
