"""NumPy's ufuncs, casts and selection. Operands broadcast, and have been cast to the loop's dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, accumulator
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import ANY, Function, Interval, Op, moves, op
from spmd.rules.recorder import Tensor
from spmd.rules.signature import spell

UFUNCS: dict[np.ufunc, Op] = {}
LN2, LN10 = math.log(2), math.log(10)
POSITIVE, UNIT, SMALL_INTEGERS, TRUTHS = (0.2, 3.0), (-0.9, 0.9), (1, 5), (0, 1)


def ufunc(
    function: np.ufunc,
    gradient: Function | None = None,
    linear: str | Mapping[str, str] = "",
    domain: tuple[float, float] = (-2.0, 2.0),
    commutative: bool = False,
    gain: Callable[..., Interval] | None = None,
    monotone: bool = False,
) -> None:
    """Declares a ufunc with operands `x` and `y`. Examples are drawn from `domain`, as integers if it is."""

    def draw(d: Draw) -> Example:
        values: Function = d.ints if isinstance(domain[0], int) else d.floats
        shape = d.shape()
        return example(*(values(d.broadcastable(shape), *domain) for _ in range(function.nin)))

    UFUNCS[function] = op(
        spell([["..."]] * function.nin, *[["..."]] * function.nout),
        name=function.__name__,
        linear=linear,
        dtypes=lambda *given: function.resolve_dtypes((*given, *[None] * function.nout))[function.nin :],
        overwrites=tuple((0, operand) for operand in range(function.nin)),
        elementwise=True,
        commutative=commutative,
        gain=gain,
        monotone=monotone,
        checks_integers=function is np.power,
        example=draw,
    )((lambda x: function(x)) if function.nin == 1 else (lambda x, y: function(x, y)))
    UFUNCS[function].backward = gradient


def _negated() -> Interval:
    return -1, -1


def _inverted(divisor: Interval) -> Interval:
    low, high = divisor
    return (1 / high, 1 / low) if low > 0 or high < 0 else ANY


def _to_degrees() -> Interval:
    return math.degrees(1), math.degrees(1)


def _flat(dy: Tensor, *operands: Tensor) -> tuple[None, ...]:
    return (None,) * len(operands)


def _chosen(loses: np.ufunc, dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient goes to the operand that was chosen, in halves where they tie, and to both beside a NaN."""
    share = np.where(x == y, 0.5 * dy, dy)
    return np.where(loses(x, y), 0, share), np.where(loses(y, x), 0, share)


def _first_chosen(dy: Tensor, x: Tensor, y: Tensor, *, out: Tensor) -> tuple[Tensor, Tensor]:
    is_first = (x == out) | (y != y)
    return np.where(is_first, dy, 0), np.where(is_first, 0, dy)


def _by_shares(power: np.ufunc, dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    # From the operands' difference, since a large result has lost it to rounding.
    gap = cast(y, accumulator(y.dtype)) - cast(x, accumulator(x.dtype))
    return dy / (1 + power(gap)), dy / (1 + power(-gap))


def _angle(dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    # The squared radius would overflow or vanish long before the slopes do. At the origin they count as zero.
    radius = np.hypot(cast(x, accumulator(x.dtype)), cast(y, accumulator(y.dtype)))
    radius = np.where(radius == 0, 1, radius)
    return dy * (y / radius / radius), -dy * (x / radius / radius)


def _magnitude(dy: Tensor, x: Tensor) -> Tensor:
    return dy * np.where(x == x, np.sign(x), 0)


def _power(dy: Tensor, x: Tensor, y: Tensor, *, out: Tensor) -> tuple[Tensor, Tensor]:
    # The substitutes keep 0 * inf out of x**0 and 0**y, here and in a second gradient.
    is_flat, is_zero = y == 0, (x == 0) & (y >= 0)
    slope = y * np.where(is_flat, 1, x) ** (y - 1)
    return np.where(is_flat, 0, dy * slope), dy * (out * np.log(np.where(is_zero, 1, x)))


ufunc(np.add, lambda dy, x, y: (dy, dy), linear="x + y", commutative=True)
ufunc(np.subtract, lambda dy, x, y: (dy, -dy), linear="x + y", gain=_negated)
ufunc(
    np.multiply,
    lambda dy, x, y: (dy * y, dy * x),
    linear={"sum": "x, y", "prod": "x + y"},
    gain=lambda other: other,
    commutative=True,
)
ufunc(
    np.divide,
    lambda dy, x, y, *, out: (dy / y, -dy * out / y),
    linear="x",
    gain=_inverted,
    domain=POSITIVE,
)
ufunc(np.negative, lambda dy, x: -dy, linear="x", gain=_negated)
ufunc(np.positive, lambda dy, x: dy, linear=moves("x"))
ufunc(np.conjugate, lambda dy, x: dy, linear="x", gain=lambda: (-1, 1))
ufunc(
    np.maximum,
    partial(_chosen, np.less),
    linear={"max": "x + y"},
    commutative=True,
    monotone=True,
)
ufunc(
    np.minimum,
    partial(_chosen, np.greater),
    linear={"min": "x + y"},
    commutative=True,
    monotone=True,
)
ufunc(np.fmax, _first_chosen)
ufunc(np.fmin, _first_chosen)
ufunc(np.power, _power, domain=POSITIVE)
ufunc(np.float_power, _power, domain=POSITIVE)
ufunc(np.remainder, lambda dy, x, y: (dy, -dy * (x // y)), domain=POSITIVE)
ufunc(np.fmod, lambda dy, x, y: (dy, -dy * np.trunc(x / y)), domain=POSITIVE)
ufunc(np.hypot, lambda dy, x, y, *, out: (dy * x / out, dy * y / out))
ufunc(np.arctan2, _angle)
ufunc(np.logaddexp, partial(_by_shares, np.exp))
ufunc(np.logaddexp2, partial(_by_shares, np.exp2))
ufunc(np.copysign, lambda dy, x, y, *, out: (dy * (out / np.where(x == 0, 1, x)), None))
ufunc(np.nextafter, lambda dy, x, y: (np.where(x == y, 0, dy), None))
ufunc(np.heaviside, lambda dy, x, y: (None, np.where(x == 0, dy, 0)))
ufunc(np.ldexp, lambda dy, x, y: (np.ldexp(dy, y), None), linear="x", gain=lambda: ANY, domain=SMALL_INTEGERS)
ufunc(np.absolute, _magnitude)
ufunc(np.fabs, _magnitude)
ufunc(np.square, lambda dy, x: 2 * dy * x)
ufunc(np.reciprocal, lambda dy, x, *, out: -dy * out * out, domain=POSITIVE)
ufunc(np.sqrt, lambda dy, x, *, out: dy / (2 * out), domain=POSITIVE)
ufunc(np.cbrt, lambda dy, x, *, out: dy / (3 * out * out), domain=POSITIVE)
ufunc(np.exp, lambda dy, x, *, out: dy * out)
ufunc(np.exp2, lambda dy, x, *, out: dy * out * LN2)
ufunc(np.expm1, lambda dy, x: dy * np.exp(x))
ufunc(np.log, lambda dy, x: dy / x, domain=POSITIVE)
ufunc(np.log2, lambda dy, x: dy / (x * LN2), domain=POSITIVE)
ufunc(np.log10, lambda dy, x: dy / (x * LN10), domain=POSITIVE)
ufunc(np.log1p, lambda dy, x: dy / (1 + x), domain=POSITIVE)
ufunc(np.sin, lambda dy, x: dy * np.cos(x))
ufunc(np.cos, lambda dy, x: -dy * np.sin(x))
ufunc(np.tan, lambda dy, x, *, out: dy * (1 + out * out), domain=UNIT)
ufunc(np.arcsin, lambda dy, x: dy / np.sqrt(1 - x * x), domain=UNIT)
ufunc(np.arccos, lambda dy, x: -dy / np.sqrt(1 - x * x), domain=UNIT)
ufunc(np.arctan, lambda dy, x: dy / (1 + x * x))
ufunc(np.sinh, lambda dy, x: dy * np.cosh(x))
ufunc(np.cosh, lambda dy, x: dy * np.sinh(x))
ufunc(np.tanh, lambda dy, x, *, out: dy * (1 - out * out))
ufunc(np.arcsinh, lambda dy, x: dy / np.sqrt(x * x + 1))
ufunc(np.arccosh, lambda dy, x: dy / np.sqrt(x * x - 1), domain=(1.2, 3.0))
ufunc(np.arctanh, lambda dy, x: dy / (1 - x * x), domain=UNIT)
ufunc(np.deg2rad, lambda dy, x: np.deg2rad(dy), linear="x")
ufunc(np.radians, lambda dy, x: np.radians(dy), linear="x")
ufunc(np.rad2deg, lambda dy, x: np.rad2deg(dy), linear="x", gain=_to_degrees)
ufunc(np.degrees, lambda dy, x: np.degrees(dy), linear="x", gain=_to_degrees)
ufunc(np.modf, lambda dy, x: dy[0])
ufunc(np.frexp, lambda dy, x, *, out: np.ldexp(dy[0], -out[1]))
ufunc(np.divmod, lambda dy, x, y, *, out: (dy[1], dy[1] if dy[1] is None else -dy[1] * out[0]), domain=POSITIVE)

for _steps in (np.sign, np.spacing, np.floor, np.ceil, np.trunc, np.rint):
    ufunc(_steps, _flat)
ufunc(np.floor_divide, _flat, domain=POSITIVE)
for _test in (np.less, np.less_equal, np.greater, np.greater_equal, np.isnan, np.isinf, np.isfinite, np.signbit):
    ufunc(_test)
for _logic in (np.equal, np.not_equal, np.logical_and, np.logical_or, np.logical_xor, np.logical_not):
    ufunc(_logic, domain=TRUTHS)
for _bits in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):
    ufunc(_bits, domain=SMALL_INTEGERS)
for _whole in (np.bitwise_count, np.left_shift, np.right_shift, np.gcd, np.lcm):
    ufunc(_whole, domain=SMALL_INTEGERS)


@op(
    "... -> ...",
    linear=moves("x"),
    dtypes=lambda x, *, dtype: dtype,
    elementwise=True,
    monotone=True,
    example=lambda d: example(
        d.floats(d.shape()).astype(d.choice(["float32", "float64"])),
        dtype=np.dtype(d.choice(["float64", "int32", "bool"])),
    ),
)
def astype(x: Array, *, dtype: DType) -> Array:
    return x.astype(dtype)


astype.gradient(lambda dy, x: dy)


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else astype(x, dtype=np.dtype(dtype))


def _where_example(d: Draw) -> Example:
    shape = d.shape()
    return example(d.floats(d.broadcastable(shape)) > 0, d.floats(shape), d.floats(d.broadcastable(shape)))


@op(
    "..., ..., ... -> ...",
    linear=moves("x + y"),
    dtypes=lambda condition, x, y: x,
    elementwise=True,
    example=_where_example,
)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


where.gradient(lambda dy, condition, x, y: (None, np.where(condition, dy, 0), np.where(condition, 0, dy)))


@op("... -> ...", linear=moves("x"), view=True, elementwise=True)
def identity(x: Array) -> Array:
    return x


identity.gradient(lambda dy, x: dy)


@op("... -> ...", linear=moves("x"), view=True)
def detach(x: Array) -> Array:
    return x


detach.gradient(lambda dy, x: None)


@op("... -> ...", linear=moves("x"), overwrites=((0, 0),), elementwise=True)
def copy(x: Array) -> Array:
    return x.copy()


copy.gradient(lambda dy, x: dy)


def _complex_example(d: Draw, with_part: bool = False) -> Example:
    shape = d.shape()
    return example(
        d.floats(shape) + 1j * d.floats(shape), *[d.floats(shape)] * with_part, part=d.choice(("real", "imag"))
    )


@op("... -> ...", linear="z", dtypes=lambda z: np.finfo(z).dtype, view=True, example=_complex_example)
def complex_part(z: Array, *, part: str) -> Array:
    """The real or the imaginary one."""
    return z.real if part == "real" else z.imag


@op("..., ... -> ...", example=lambda d: _complex_example(d, with_part=True))
def set_complex_part(z: Array, new: Array, *, part: str) -> Array:
    complex_part.kernel(z := np.array(z), part=part)[...] = new
    return z
