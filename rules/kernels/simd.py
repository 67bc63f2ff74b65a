"""What the numba kernels share: compiler settings, and scalar functions that vectorise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload

from spmd.mesh.block import Array

Compiled = Callable[..., Any]
# Long sums are made in the operand's precision over this many elements, and in float64 beyond.
RUN = 1024


def _compiler(*flags: str) -> Callable[[Compiled], Compiled]:
    return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=set(flags))


# Sums may be reordered, but NaN and infinities keep their meaning.
kernel = _compiler("contract", "reassoc", "nsz")
exact = _compiler("contract")


def rows(x: Array) -> Array:
    """`x` as a C-ordered matrix of its last dim. It copies only if it must."""
    return np.ascontiguousarray(x).reshape(-1, x.shape[-1] if x.ndim else 1)


def flat(x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1)


def alike(site: Any, *operands: int) -> bool:
    """Whether none of these operands is broadcast."""
    return len({site.inputs[index].shape for index in operands}) == 1


@intrinsic  # type: ignore[untyped-decorator]
def _power_of_two(context: Any, rounded: Any) -> Any:
    """2**n, from a float32 whose low bits hold n + 127."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.bitcast(args[0], word), word(23)), ir.FloatType())

    return numba.float32(numba.float32), generate


F = np.float32
_ROUNDER = F(1.5 * 2**23 + 127)
_LOG2E, _LN2_HIGH, _LN2_LOW = F(1 / math.log(2)), F(0.693359375), F(math.log(2) - 0.693359375)
_LOWEST, _HIGHEST = F(-80), F(88)


def _exp32(x: Any) -> Any:
    clamped = _LOWEST if x < _LOWEST else x
    clamped = _HIGHEST if clamped > _HIGHEST else clamped
    rounded = clamped * _LOG2E + _ROUNDER
    n = rounded - _ROUNDER
    r = clamped - n * _LN2_HIGH - n * _LN2_LOW
    tail = F(1 / 24) + r * (F(1 / 120) + r * (F(1 / 720) + r * F(1 / 5040)))
    result = (F(1) + r * (F(1) + r * (F(1 / 2) + r * (F(1 / 6) + r * tail)))) * _power_of_two(rounded)
    # Results near the subnormal range become zero: arithmetic on subnormals is very slow.
    result = F(0) if x < _LOWEST else result
    return F(np.inf) if x > _HIGHEST else result


def exp(x: Any) -> Any:
    """In a kernel, a polynomial for float32, since a call of libm would stop the loop from vectorising."""
    return math.exp(x)


@overload(exp, jit_options={"fastmath": {"contract"}, "forceinline": True})
def _(x):  # type: ignore[no-untyped-def]
    return (lambda x: _compiled_exp32(x)) if x == numba.float32 else lambda x: math.exp(x)


_compiled_exp32 = numba.njit(fastmath={"contract"}, forceinline=True)(_exp32)


@_compiler("nnan", "nsz", "reassoc")
def largest(row: Array) -> Any:
    """It may pass over a NaN, which then shows in the exponentials that follow."""
    top = row[0]
    for i in range(len(row)):
        top = row[i] if row[i] > top else top
    return top


@kernel
def sum_of_exps(row: Array, shift: Any) -> Any:
    total = 0.0
    for start in range(0, len(row), RUN):
        run, part = row[start : start + RUN], row.dtype.type(0)
        for i in range(len(run)):
            part += exp(run[i] - shift)
        total += part
    return total


@kernel
def normalize(row: Array) -> Any:
    """Overwrites the row with its softmax, and returns the log of the denominator."""
    top, total = largest(row), row.dtype.type(0)
    for i in range(len(row)):
        row[i] = exp(row[i] - top)
        total += row[i]
    inverse = row.dtype.type(1) / total
    for i in range(len(row)):
        row[i] *= inverse
    return top + np.log(total)
