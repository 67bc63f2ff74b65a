"""Command buffers whose brief kernels run in batches, since each takes less time than a call from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.runtime.commands import Action, CommandBuffer
from spmd.runtime.cpu.llvm.flow import count, lanes, require
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel, NativeCall
from spmd.runtime.cpu.llvm.numbers import CURRENT, Number, computed_as, is_bfloat16

# Other threads, and Ctrl-C, get their turn only between calls from Python.
MOST_BYTES, LONGEST_BATCH = 1 << 20, 128


def is_brief(call: Action) -> bool:
    return isinstance(call, NativeCall) and call.nbytes <= MOST_BYTES


@Kernel
def _in_turn(addresses: Grid) -> None:
    source = CURRENT.get()
    for row in count(addresses.shape[0]):
        function, table = (source.value(f"inttoptr i64 {addresses[row, column].ref} to ptr") for column in (0, 1))
        require(Number(source.value(f"call i32 {function}(ptr {table})"), np.dtype(np.int32)) == 0)


def batch(calls: Sequence[Action]) -> Action:
    """Of calls that are all brief."""
    if len(calls) == 1:
        return calls[0]
    addresses = [
        (ctypes.cast(call.func, ctypes.c_void_p).value, ctypes.addressof(call.args[0]))  # type: ignore[attr-defined]
        for call in calls
    ]
    _in_turn(commands := CommandBuffer(), np.array(addresses, np.uint64))
    (together,) = commands.calls
    assert isinstance(together, NativeCall)
    together.arguments = together.arguments, calls
    return together


# Fewer are not worth loading the compiler for.
MANY, MANY_HALVES = 8, 1 << 12


def _fit(*arrays: Array) -> bool:
    return all(x.dtype == arrays[0].dtype in (np.float32, np.float64) and x.flags.c_contiguous for x in arrays)


def are_halves(*arrays: Any) -> bool:
    """Whether they are large and lie alike, and some are bfloat16 and the others float32."""
    if not any(is_bfloat16(x.dtype) for x in arrays) or arrays[0].size < MANY_HALVES:
        return False
    alike = all(x.shape == arrays[0].shape and computed_as(x.dtype) == np.float32 for x in arrays)
    return alike and any(all(x.flags[order] for x in arrays) for order in "CF")


@Kernel
def _copy(x: Grid, out: Grid) -> None:
    for i in lanes(x.shape[0]):
        out[i] = x[i]


@Kernel
def _add(x: Grid, y: Grid, out: Grid) -> None:
    for i in lanes(x.shape[0]):
        out[i] = x[i] + y[i]


class CpuCommands(CommandBuffer):
    """The many small copies and sums of a bucket are kernels, so that they join in one batch.

    So are large ones of bfloat16, which NumPy takes one element at a time.
    """

    def copy(self, source: Array, target: Array) -> None:
        if getattr(source, "dtype", target.dtype) != target.dtype and are_halves(source, target):
            _copy(self, *(x.ravel("K") for x in (source, target)))
        else:
            super().copy(source, target)

    def copy_each(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        for source, target in pairs:
            if len(pairs) >= MANY and _fit(source, target):
                _copy(self, source.reshape(-1), target.reshape(-1))
            else:
                self.copy(source, target)

    def combine(self, ufunc: np.ufunc, x: Array, y: Array, out: Array, count: int = 1) -> None:
        if ufunc is np.add and ((count >= MANY and _fit(x, y, out)) or are_halves(x, y, out)):
            _add(self, *(z.ravel("K") for z in (x, y, out)))
        else:
            super().combine(ufunc, x, y, out)
