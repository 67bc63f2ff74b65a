"""Makes one call from Python of many brief kernels, each of which takes less time than the call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from spmd.rules.native.flow import count, require
from spmd.rules.native.grids import Grid
from spmd.rules.native.kernel import Kernel, NativeCall
from spmd.rules.native.numbers import Number
from spmd.rules.native.source import CURRENT
from spmd.rules.tape import Action, Tape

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
    _in_turn(tape := Tape(), np.array(addresses, np.uint64))
    (together,) = tape.calls
    assert isinstance(together, NativeCall)
    together.arguments = together.arguments, calls
    return together
