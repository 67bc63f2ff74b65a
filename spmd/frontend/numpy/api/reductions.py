"""Reductions, statistics, norms and sorting. A mean is a sum over the global count, whatever the blocks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from spmd.frontend.numpy.api.creation import as_dtype, as_float
from spmd.mesh.reductions import REDUCTIONS, accumulator, identity
from spmd.rules.ops import indexing as ordering
from spmd.rules.ops import reduction
from spmd.rules.ops.elementwise import cast
from spmd.rules.recorder import Tensor, implements, lift


def _axes(a: Tensor, axis: Any) -> tuple[int, ...]:
    if axis is None or (a.ndim == 0 and axis in (0, -1)):
        return tuple(range(a.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _reduce(kind: str, a: Tensor, axis: Any, keepdims: bool, initial: Any, where: Any) -> Tensor:
    axes = _axes(a, axis)
    if kind in ("max", "min") and initial is None and (where is not True or any(a.shape[d] == 0 for d in axes)):
        raise ValueError(f"a {kind} of no elements has no identity: pass initial")
    if where is not True:
        a = np.where(where, a, identity(kind, a.dtype))
    result = reduction.REDUCE[kind](a, axis=axes, keepdims=bool(keepdims))
    return result if initial is None else REDUCTIONS[kind](result, as_dtype(initial, a.dtype))


def summed_as(a: Any, dtype: Any) -> Tensor:
    """Small integers and booleans are summed as 64-bit integers."""
    a = lift(a)
    return cast(a, np.zeros(0, a.dtype).sum().dtype if dtype is None else dtype)


def _arithmetic(kind: str) -> Any:
    def reduce(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        return _reduce(kind, summed_as(a, dtype), axis, keepdims, initial, where)

    return reduce


def _extreme(kind: str) -> Any:
    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
        return _reduce(kind, lift(a), axis, keepdims, initial, where)

    return reduce


def _logical(kind: str) -> Any:
    def reduce(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
        a = as_dtype(a, bool)
        a = a if where is True else np.where(where, a, kind == "min")
        return reduction.REDUCE[kind](a, axis=_axes(a, axis), keepdims=bool(keepdims))

    return reduce


_sum = implements(np.sum)(_arithmetic("sum"))
implements(np.prod)(_arithmetic("prod"))
implements(np.max, np.amax)(_extreme("max"))
implements(np.min, np.amin)(_extreme("min"))
implements(np.any)(_logical("max"))
implements(np.all)(_logical("min"))
implements(np.ptp)(
    lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
)
implements(np.count_nonzero)(lambda a, axis=None, *, keepdims=False: _sum(cast(a, bool), axis, keepdims=keepdims))
implements(np.trace)(lambda a, offset=0, axis1=0, axis2=1: np.diagonal(a, offset, axis1, axis2).sum(-1))
implements(np.linalg.trace)(lambda x, *, offset=0: np.trace(x, offset, -2, -1))


def _average(a: Tensor, axis: Any, keepdims: bool, where: Any, ddof: float = 0) -> Tensor:
    total = _sum(cast(a, accumulator(a.dtype)), axis, keepdims=keepdims, where=where)
    if where is True:
        count = math.prod(a.shape[dim] for dim in _axes(a, axis))
    else:
        count = _sum(np.broadcast_to(lift(where), a.shape), axis, total.dtype, keepdims=keepdims)
    if ddof:
        count = np.maximum(as_dtype(count, total.dtype) - ddof, 0)
    return cast(total / count, a.dtype)


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    return _average(as_float(a, dtype), axis, keepdims, where)


@implements(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Tensor:
    # Two passes: the mean of squares less the squared mean would cancel.
    a = as_float(a, dtype)
    centred = a - _average(a, axis, True, where)
    return _average(np.square(np.abs(centred) if a.dtype.kind == "c" else centred), axis, keepdims, where, ddof)


def _root(total: Tensor, degree: float) -> Tensor:
    """A root's slope at zero is infinite, which would make the gradient of a zero norm NaN and not 0."""
    safe = np.where(total == 0, 1, total)
    return np.where(total == 0, 0, np.sqrt(safe) if degree == 2 else safe ** (1 / degree))


@implements(np.std)
def _std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Tensor:
    return _root(_var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=where), 2)


@implements(np.average)
def _weighted(a: Any, axis: int | None = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    a, weights = lift(a), lift(weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            return NotImplemented
        weights = weights.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim))
    weighted = as_float(a * weights)
    return _sum(weighted, axis, keepdims=keepdims) / _sum(
        np.broadcast_to(weights, a.shape), axis, weighted.dtype, keepdims=keepdims
    )


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    # NumPy does not count bfloat16 among its floats.
    x = as_float(x, None if np.issubdtype(lift(x).dtype, np.inexact) else np.float64)
    if ord == 2:
        return _root(_sum(np.square(np.abs(x) if x.dtype.kind == "c" else x), axis, keepdims=keepdims), 2)
    x = np.abs(x)
    if math.isinf(ord):
        return x.max(axis, keepdims=keepdims, initial=0) if ord > 0 else x.min(axis, keepdims=keepdims)
    if ord in (0, 1):
        return _sum(x if ord else x != 0, axis, x.dtype, keepdims=keepdims)
    # Below a degree of 1 the slope at a zero is infinite, and counts as 0.
    powers = x**ord if ord > 1 else np.where(x == 0, 0 if ord > 0 else np.inf, np.where(x == 0, 1, x) ** ord)
    total = _sum(powers, axis, keepdims=keepdims)
    return _root(total, ord) if ord > 0 else total ** (1 / ord)


@implements(np.linalg.norm)
def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if (ord is None and (axis is None or len(axes) <= 2)) or (ord == "fro" and len(axes) == 2):
        return _vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        return NotImplemented
    sums = _vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)


implements(np.linalg.matrix_norm)(lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims))


@implements(np.logaddexp.reduce)
def logsumexp(x: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow."""
    dtype = np.logaddexp.resolve_dtypes((x.dtype, x.dtype, None))[-1]
    wide = cast(x, accumulator(dtype))
    largest = np.finfo(wide.dtype).max
    top = np.minimum(np.max(wide, axis, keepdims=True, initial=-largest), largest)
    # Rounding to its own precision keeps the value and stops the gradient, which would cancel anyway.
    step = np.spacing(top / 2)
    shift = top // step * step
    result = cast(np.log(np.sum(np.exp(wide - shift), axis, keepdims=True)) + shift, dtype)
    return result if keepdims else np.squeeze(result, _axes(x, axis))[()]


def along(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """NumPy flattens when no axis is given."""
    a = a.ravel() if axis is None or a.ndim == 0 else a
    return a, normalize_axis_index(axis or 0, a.ndim)


def _arg_extreme(op: Any) -> Any:
    def find(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        x, dim = along(a, axis)
        if x.shape[dim] == 0:
            raise ValueError(f"attempt to get {op} of an empty sequence")
        found = op(x, axis=dim)
        return np.expand_dims(found, _axes(a, axis)) if keepdims else found

    return find


implements(np.argmax)(_arg_extreme(reduction.argmax))
implements(np.argmin)(_arg_extreme(reduction.argmin))


@implements(np.cumsum)
def _cumsum(a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    x, dim = along(summed_as(a, dtype), axis)
    return reduction.cumsum(x, axis=dim)


def _sorting(op: Any) -> Any:
    def sort(a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
        x, dim = along(a, axis)
        return op(x, axis=dim)

    return sort


implements(np.sort)(_sorting(ordering.sort))
implements(np.argsort)(_sorting(ordering.argsort))
