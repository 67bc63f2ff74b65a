"""Ufuncs with their methods and options, and the other elementwise functions."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from spmd.frontend.numpy.api.creation import as_dtype, common_dtype, kind_of
from spmd.frontend.numpy.api.shapes import READ_ONLY
from spmd.rules.ops import elementwise
from spmd.rules.recorder import NUMPY, Tensor, implements, lift, recorder
from spmd.rules.value import Value, write_out

_REDUCES: dict[Any, Any] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logical_and, "reduce"): np.all,
    (np.logical_or, "reduce"): np.any,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
    (np.maximum, "accumulate"): lambda x, **options: NUMPY[np.maximum.accumulate](x, **options),
    (np.minimum, "accumulate"): lambda x, **options: NUMPY[np.minimum.accumulate](x, **options),
    (np.logaddexp, "reduce"): lambda x, **options: NUMPY[np.logaddexp.reduce](x, **options),
}


@implements(np.ufunc)
def _dispatch(ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    if method == "at":
        return NUMPY[np.ufunc.at](ufunc, *inputs)
    where = options.pop("where", True) if method == "__call__" and out else True
    if method == "outer":
        first, second = map(lift, inputs)
        results = ufunc(first.reshape(first.shape + (1,) * second.ndim), second, **options)
    elif (ufunc, method) in _REDUCES:
        results = _REDUCES[ufunc, method](*inputs, **{"axis": 0, **options})
    elif method == "__call__" and ufunc in NUMPY and not options:
        results = NUMPY[ufunc](*inputs)
    elif method == "__call__" and ufunc in elementwise.UFUNCS and options.keys() <= {"dtype", "casting"}:
        results = _call(ufunc, inputs, **options)
    else:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        results = recorder().call_without_rule(function, inputs, options)
    if not out:
        return results
    for target, result in zip(out, results if len(out) > 1 else [results]):
        if method == "__call__" and result.ndim > target.ndim:
            raise ValueError(f"an output of shape {target.shape} does not match the broadcast shape {result.shape}")
        casting = options.get("casting", "same_kind")
        if method == "__call__" and not np.can_cast(result.dtype, target.dtype, casting):
            raise TypeError(f"Cannot cast the result of {ufunc.__name__} from {result.dtype} to {target.dtype}")
        write_out(target, result if where is True else np.where(where, as_dtype(result, target.dtype), target))
    return out if len(out) > 1 else out[0]


def _call(ufunc: np.ufunc, inputs: tuple[Any, ...], dtype: Any = None, casting: Any = "same_kind") -> Tensor:
    fixed = {} if dtype is None else {"signature": (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)}
    loop = ufunc.resolve_dtypes((*map(kind_of, inputs), *[None] * ufunc.nout), casting=casting, **fixed)  # type: ignore[arg-type]
    if loop[-1].kind == "b" and loop[0].kind in "iu" and any(kind_of(x) is int for x in inputs):
        # NumPy compares with a Python integer by value, also where the array's dtype cannot hold it.
        limits = np.iinfo(loop[0])
        if not all(type(x) is int and limits.min <= x <= limits.max for x in inputs if kind_of(x) is int):
            loop = tuple(np.dtype(np.int64) if kind_of(x) is int else kind_of(x) for x in inputs)
            loop = ufunc.resolve_dtypes((*loop, None))
    operands = [as_dtype(x, dtype) for x, dtype in zip(inputs, loop)]
    if ufunc is np.power and type(inputs[1]) in (int, float) and inputs[1] == 2:
        return elementwise.UFUNCS[np.square](operands[0])
    return elementwise.UFUNCS[ufunc](*operands)


@implements(np.where)
def _where(condition: Any, x: Any, y: Any) -> Tensor:
    dtype = common_dtype(x, y)
    return elementwise.where(as_dtype(condition, bool), as_dtype(x, dtype), as_dtype(y, dtype))


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    low, high, a = (min if a_min is None else a_min), (max if a_max is None else a_max), lift(a).copy("K")
    if a.dtype.kind in "iu":
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.astype)
def _astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    if x.dtype == dtype:
        return x.copy("K") if copy else x
    result = elementwise.cast(x, dtype)
    result.is_scalar = x.is_scalar
    return result


@implements(np.round, np.around)
def _round(a: Tensor, decimals: int = 0) -> Tensor:
    if a.dtype.kind in "iu":
        return a.copy("K") if decimals >= 0 else NotImplemented
    scale = 10.0 ** abs(decimals)
    return np.rint(a) if not decimals else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    return ((np.abs(a - b * 1.0) <= atol + rtol * np.abs(b)) & np.isfinite(b)) | (a == b)


@implements(np.nan_to_num)
def _nan_to_num(x: Tensor, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if x.dtype.kind != "f":
        return x.copy("K") if x.dtype.kind in "biu" else NotImplemented
    largest = float(np.finfo(x.dtype).max)
    high, low = (largest if posinf is None else posinf), (-largest if neginf is None else neginf)
    return np.where(np.isnan(x), nan, np.where(x == np.inf, high, np.where(x == -np.inf, low, x))).astype(x.dtype)


def _all_as_bool(x: Tensor) -> Tensor:
    (found := x.all()).weak = True
    return found


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if (a := lift(a1)).shape != (b := lift(a2)).shape:
        return False
    return _all_as_bool((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)


implements(np.allclose)(lambda a, b, rtol=1e-5, atol=1e-8: _all_as_bool(_isclose(a, b, rtol, atol)))
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)
implements(np.real)(lambda val: _complex_part(val, "real") if val.dtype.kind == "c" else val)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if any(lift(x).dtype != bool for x in condlist) or not 0 < len(condlist) == len(choicelist):
        return NotImplemented
    found = as_dtype(default, common_dtype(*choicelist, default))
    for condition, choice in zip(condlist[::-1], choicelist[::-1]):
        found = _where(condition, as_dtype(choice, found.dtype), found)
    return found


def _complex_part(z: Tensor, part: str) -> Tensor:
    read = partial(elementwise.complex_part, part=part)
    return read(z) if z.is_scalar else z.viewed(read, partial(elementwise.set_complex_part, part=part))


@implements(np.imag)
def _imag(val: Tensor) -> Tensor:
    if val.dtype.kind == "c":
        return _complex_part(val, "imag")
    return np.zeros_like(val)[()] if val.is_scalar else np.zeros_like(val).viewed(lambda x: x, READ_ONLY)


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(
    lambda a, axis=None: a.size if axis is None else math.prod(a.shape[d] for d in normalize_axis_tuple(axis, a.ndim))
)
implements(np.result_type)(
    lambda *xs: np.result_type(*((x.stands_for() if x.weak else x.dtype) if isinstance(x, Value) else x for x in xs))
)
implements(np.can_cast)(lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting))
implements(np.common_type)(lambda *arrays: np.common_type(*(np.empty(0, x.dtype) for x in arrays)))
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")


@implements(np.copyto)
def _copyto(dst: Any, src: Any) -> None:
    if not np.can_cast(common_dtype(dst, src), dst.dtype, "same_kind"):
        raise TypeError(f"Cannot cast array data from {lift(src).dtype} to {dst.dtype} by the rule 'same_kind'")
    write_out(dst, src)
