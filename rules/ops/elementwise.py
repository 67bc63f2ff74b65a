"""NumPy's ufuncs, casts and selection. Operands broadcast, and have been cast to the loop's dtypes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, accumulator
from spmd.rules.draw import Draw, Example, example
from spmd.rules.native.numbers import select
from spmd.rules.native.ufunc_loops import find_loop
from spmd.rules.op import ANY, Function, Interval, Op, Site, Writer, moves, op
from spmd.rules.signature import spell
from spmd.rules.value import Tensor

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
    **inline: Function,
) -> None:
    """Declares a ufunc with operands `x` and `y`. Examples are drawn from `domain`, as integers if it is.

    `inline` has its form in a generated loop, by the kinds of dtype that it serves: `fiu=operator.add`.
    """

    def element(*dtypes: DType) -> Function | None:
        if forms := [form for kinds, form in inline.items() if dtypes[0].kind in kinds and len({*dtypes}) == 1]:
            return forms[0]
        return function if function.nout == 1 and find_loop(function, dtypes) else None

    def draw(d: Draw) -> Example:
        values: Function = d.ints if isinstance(domain[0], int) else d.floats
        shape = d.shape()
        return example(*(values(d.broadcastable(shape), *domain) for _ in range(function.nin)))

    UFUNCS[function] = op(
        spell([["..."]] * function.nin, *[["..."]] * function.nout),
        name=function.__name__,
        linear=linear,
        dtypes=lambda *given: function.resolve_dtypes((*given, *[None] * function.nout))[function.nin :],
        tuned=lambda site: lambda tape, *xs: tape.call(function, *xs[: function.nin], out=xs[function.nin :]),
        overwrites=tuple((0, operand) for operand in range(function.nin)),
        element=element,
        commutative=commutative,
        gain=gain,
        monotone=monotone,
        example=draw,
    )((lambda x: function(x)) if function.nin == 1 else (lambda x, y: function(x, y)))
    UFUNCS[function].backward = gradient


def _same(x: Any) -> Any:
    return x


def _intrinsic(name: str) -> Function:
    return operator.methodcaller("through", name)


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


ufunc(np.add, lambda dy, x, y: (dy, dy), linear="x + y", commutative=True, fiu=operator.add, b=operator.or_)
ufunc(np.subtract, lambda dy, x, y: (dy, -dy), linear="x + y", gain=_negated, fiu=operator.sub)
ufunc(
    np.multiply,
    lambda dy, x, y: (dy * y, dy * x),
    linear={"sum": "x, y", "prod": "x + y"},
    gain=_same,
    commutative=True,
    fiu=operator.mul,
    b=operator.and_,
)
ufunc(
    np.divide,
    lambda dy, x, y, *, out: (dy / y, -dy * out / y),
    linear="x",
    gain=_inverted,
    domain=POSITIVE,
    f=operator.truediv,
)
ufunc(np.negative, lambda dy, x: -dy, linear="x", gain=_negated, fiu=operator.neg)
ufunc(np.positive, lambda dy, x: dy, linear=moves("x"), fiu=_same)
ufunc(np.conjugate, lambda dy, x: dy, linear="x", gain=lambda: (-1, 1))
ufunc(
    np.maximum,
    partial(_chosen, np.less),
    linear={"max": "x + y"},
    commutative=True,
    monotone=True,
    fiub=lambda x, y: select((x > y) | (x != x), x, y),
)
ufunc(
    np.minimum,
    partial(_chosen, np.greater),
    linear={"min": "x + y"},
    commutative=True,
    monotone=True,
    fiub=lambda x, y: select((x < y) | (x != x), x, y),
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
ufunc(np.absolute, _magnitude, fiu=abs)
ufunc(np.fabs, _magnitude, f=abs)
ufunc(np.square, lambda dy, x: 2 * dy * x, fiu=lambda x: x * x)
ufunc(np.reciprocal, lambda dy, x, *, out: -dy * out * out, domain=POSITIVE, f=lambda x: 1 / x)
ufunc(np.sqrt, lambda dy, x, *, out: dy / (2 * out), domain=POSITIVE, f=_intrinsic("sqrt"))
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

for _steps in (np.sign, np.spacing):
    ufunc(_steps, _flat)
for _rounding in (np.floor, np.ceil, np.trunc, np.rint):
    ufunc(_rounding, _flat, f=_intrinsic(_rounding.__name__))
ufunc(np.floor_divide, _flat, domain=POSITIVE)
ufunc(np.less, fiub=operator.lt)
ufunc(np.less_equal, fiub=operator.le)
ufunc(np.greater, fiub=operator.gt)
ufunc(np.greater_equal, fiub=operator.ge)
ufunc(np.isnan, f=lambda x: x != x)
ufunc(np.isinf, f=lambda x: abs(x) == np.inf)
ufunc(np.isfinite, f=lambda x: abs(x) < np.inf)
ufunc(np.signbit)
ufunc(np.equal, domain=TRUTHS, fiub=operator.eq)
ufunc(np.not_equal, domain=TRUTHS, fiub=operator.ne)
ufunc(np.logical_and, domain=TRUTHS, b=operator.and_)
ufunc(np.logical_or, domain=TRUTHS, b=operator.or_)
ufunc(np.logical_xor, domain=TRUTHS, b=operator.xor)
ufunc(np.logical_not, domain=TRUTHS, b=operator.invert)
ufunc(np.bitwise_and, domain=SMALL_INTEGERS, iub=operator.and_)
ufunc(np.bitwise_or, domain=SMALL_INTEGERS, iub=operator.or_)
ufunc(np.bitwise_xor, domain=SMALL_INTEGERS, iub=operator.xor)
ufunc(np.invert, domain=SMALL_INTEGERS, iub=operator.invert)
for _whole in (np.bitwise_count, np.left_shift, np.right_shift, np.gcd, np.lcm):
    ufunc(_whole, domain=SMALL_INTEGERS)


@cache
def _cast_element(x: DType, *, dtype: DType) -> Function | None:
    # What a float past an integer's range becomes is up to NumPy.
    return None if x.kind == "f" and dtype.kind in "iu" else operator.methodcaller("to", dtype)


def _cast_into(site: Site) -> Writer:
    return lambda tape, x, out: tape.copy(x, out)


@op(
    "... -> ...",
    linear=moves("x"),
    dtypes=lambda x, *, dtype: dtype,
    tuned=_cast_into,
    element=_cast_element,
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
    element=lambda *dtypes: select,
    example=_where_example,
)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


where.gradient(lambda dy, condition, x, y: (None, np.where(condition, dy, 0), np.where(condition, 0, dy)))


@op("... -> ...", linear=moves("x"), view=True, element=lambda x: _same)
def identity(x: Array) -> Array:
    return x


identity.gradient(lambda dy, x: dy)


@op("... -> ...", linear=moves("x"), tuned=_cast_into, overwrites=((0, 0),), element=lambda x: _same)
def copy(x: Array) -> Array:
    return x.copy()


copy.gradient(lambda dy, x: dy)
