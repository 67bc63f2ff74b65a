"""Mathematical functions inside a kernel: our own on vectors, and NumPy's inner loops, which give NumPy's very bits."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from spmd.mesh.reductions import DType
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.numbers import CURRENT, DOUBLE, INDEX, Number, larger, select, smaller

_LOWEST, _HIGHEST = -80, 88
_LN2_HIGH = 0.693359375
# Adding this to a float32 leaves the nearest integer, with the exponent's bias, in its low bits.
_ROUNDER = 1.5 * 2**23 + 127


def sqrt(x: Number) -> Number:
    return x.through("sqrt")


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def exp(x: Number) -> Number:
    """In float32, results near the subnormal range become zero, since arithmetic on subnormals is very slow."""
    if x.dtype == DOUBLE:
        return x.through("exp")
    clamped = smaller(_HIGHEST, larger(_LOWEST, x))
    rounded = clamped * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    rest = clamped - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    power = (rounded.bits_as(np.uint32) << 23).bits_as(np.float32)
    result = polynomial(rest, [1 / math.factorial(k) for k in range(8)]) * power
    return select(x > _HIGHEST, np.inf, select(x < _LOWEST, 0, result))


def log(x: Number) -> Number:
    """By libm, so it is for a few numbers per row."""
    return x.through("log")


def rough_log(x: Number) -> Number:
    """Of positive, normal float64s, to ten digits."""
    bits = x.bits_as(np.int64)
    exponent = (bits - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    mantissa = (bits - (exponent << 52)).bits_as(DOUBLE)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(6)])
    return exponent.to(np.int32).to(DOUBLE) * math.log(2) + ratio * series


def rough_cos_of_turns(x: Number) -> Number:
    """`cos(2 pi x)` for float64s within half a turn of zero, to nine digits."""
    angle = (0.25 - abs(x)) * (2 * math.pi)
    return angle * polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])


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
