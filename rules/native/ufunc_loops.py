"""Calls NumPy's own inner loop of a ufunc from a kernel, so that `exp` or `//` there gives NumPy's very bits."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np

from spmd.mesh.reductions import DType
from spmd.rules.native.grids import Grid
from spmd.rules.native.numbers import INDEX, Number
from spmd.rules.native.source import CURRENT


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
        ("loops", ctypes.c_int),
    )


@cache
def find_loop(ufunc: np.ufunc, dtypes: tuple[DType, ...]) -> tuple[int, int] | None:
    """The addresses of the loop for these operands, and of its data."""
    fields = _Ufunc.from_address(id(ufunc))
    if (*fields.counts[:3], fields.loops) != (ufunc.nin, ufunc.nout, ufunc.nargs, ufunc.ntypes):
        return None
    for number, types in enumerate(ufunc.types):
        if tuple(map(np.dtype, types[: ufunc.nin])) == dtypes and fields.functions[number]:
            return fields.functions[number], fields.data[number] if fields.data else 0
    return None


def call_loop(loop: Sequence[Number], lines: Sequence[Grid], start: Sequence[Number | int], length: Number) -> None:
    """`lines` are the operands and then the result, each used from its `start`."""
    source = CURRENT.get()
    addresses, strides, lengths = (Grid.on_stack(len(lines), INDEX) for _ in range(3))
    lengths[0] = length
    for place, (line, first) in enumerate(zip(lines, start)):
        addresses[place] = Number(source.value(f"ptrtoint ptr {line.at(first).address} to i64"), INDEX)
        strides[place] = line.strides[0]
    function, data = (source.value(f"inttoptr i64 {address.ref} to ptr") for address in loop)
    pointers = ", ".join(f"ptr {x}" for x in (addresses.address, lengths.address, strides.address, data))
    source.lines.append(f"call void {function}({pointers})")
