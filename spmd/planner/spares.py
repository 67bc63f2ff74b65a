"""Memory for a plan's large results. A new array's pages must be cleared, which takes as long as filling them."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import DType

# The allocator reuses smaller arrays by itself.
LEAST_BYTES = 1 << 20


class Loan:
    """The base of an array that is handed out, and so of all its views. It ends with the last of them."""

    def __init__(self, memory: Array) -> None:
        self.memory, self.__array_interface__ = memory, memory.__array_interface__


class Spare:
    """Keeps the memory of one result that is no longer in use, for the next."""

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


def _give_back(lender: weakref.ref[Spare], memory: Array) -> None:
    if spare := lender():
        spare._kept.append(memory)
