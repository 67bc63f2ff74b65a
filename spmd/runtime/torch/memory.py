"""Memory for tensors. PyTorch caches that of a GPU, and this does the same for the CPU, where new pages are slow."""

from __future__ import annotations

import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from spmd.mesh.block import Array
from spmd.runtime.buffers import Loan
from spmd.runtime.commands import aligned_bytes

# The allocator reuses smaller arrays by itself.
LEAST_BYTES = 1 << 17
# What is cached and what is in use may together be this many times the most that was ever in use, and these bytes.
SLACK, SLACK_BYTES = 1.25, 1 << 26


class _Cache:
    def __init__(self) -> None:
        self._free, self._lock = defaultdict[int, list[Array]](list), threading.Lock()
        # A finalizer may run at any moment, so it only appends here.
        self._returned: deque[Array] = deque()
        self._used = self._cached = self._peak = 0

    def take(self, size: int) -> Array:
        with self._lock:
            while self._returned:
                memory = self._returned.popleft()
                self._free[len(memory)].append(memory)
                self._used, self._cached = self._used - len(memory), self._cached + len(memory)
            self._used += size
            self._peak = max(self._peak, self._used)
            # The sizes are kept in the order of their last use.
            self._free[size] = own = self._free.pop(size, [])
            self._cached -= size * bool(own)
            memory = own.pop() if own else aligned_bytes(size)
            for old in self._free.values():
                while old and self._used + self._cached > SLACK * self._peak + SLACK_BYTES:
                    self._cached -= len(old.pop())
        weakref.finalize(loan := Loan(memory), self._returned.append, memory).atexit = False
        return np.asarray(loan)


_CACHE = _Cache()


def empty(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    if str(device) != "cpu" or (size := math.prod(shape) * dtype.itemsize) < LEAST_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # Not a view, which autograd would not let a user write to.
    return torch.empty(0, dtype=dtype, device=device).set_(
        torch.from_numpy(_CACHE.take(size)).untyped_storage(), 0, shape
    )
