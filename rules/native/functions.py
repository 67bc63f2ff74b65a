"""Mathematical functions inside a kernel. A call of libm would take a vector one lane at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.rules.native.numbers import DOUBLE, Number, larger, select, smaller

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
