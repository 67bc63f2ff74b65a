"""Statistics that skip NaN, running products and extremes, medians, histograms and covariances."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from spmd.frontend.numpy.api.creation import as_dtype, as_float
from spmd.frontend.numpy.api.reductions import along, summed_as
from spmd.mesh.reductions import identity, is_inexact
from spmd.rules.ops import reduction
from spmd.rules.ops.elementwise import cast
from spmd.rules.recorder import Tensor, implements, lift, recorder


def _filled(a: Any, fill: Any) -> Tensor:
    return np.where(a == a, a, a.dtype.type(fill)) if is_inexact((a := lift(a)).dtype) else a


implements(np.nansum)(
    lambda a, axis=None, dtype=None, *, keepdims=False: np.sum(_filled(a, 0), axis, dtype, keepdims=keepdims)
)
implements(np.nanprod)(
    lambda a, axis=None, dtype=None, *, keepdims=False: np.prod(_filled(a, 1), axis, dtype, keepdims=keepdims)
)
implements(np.nancumsum)(lambda a, axis=None, dtype=None: np.cumsum(_filled(a, 0), axis, dtype))
implements(np.nancumprod)(lambda a, axis=None, dtype=None: np.cumprod(_filled(a, 1), axis, dtype))
implements(np.nanmean)(
    lambda a, axis=None, dtype=None, *, keepdims=False: np.mean(
        _filled(a, 0), axis, dtype, keepdims=keepdims, where=a == a
    )
)


def _spread(function: Any) -> Any:
    def spread(a: Tensor, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        found = function(_filled(a, 0), axis, dtype, ddof=ddof, keepdims=keepdims, where=a == a)
        return (
            np.where(np.sum(a == a, axis, keepdims=keepdims) > ddof, found, np.nan)[()]
            if is_inexact(a.dtype)
            else found
        )

    return spread


def _extreme(function: Any, kind: str) -> Any:
    def extreme(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        found = function(_filled(a, identity(kind, a.dtype)), axis, keepdims=keepdims)
        return np.where(np.any(a == a, axis, keepdims=keepdims), found, np.nan)[()] if is_inexact(a.dtype) else found

    return extreme


implements(np.nanvar)(_spread(np.var))
implements(np.nanstd)(_spread(np.std))
implements(np.nanmax)(_extreme(np.max, "max"))
implements(np.nanmin)(_extreme(np.min, "min"))


def _running(kind: str) -> Any:
    def running(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
        x, dim = along(summed_as(a, dtype) if kind == "prod" else as_dtype(a, dtype or lift(a).dtype), axis)
        return reduction.accumulate(x, axis=dim, kind=kind)

    return running


implements(np.cumprod)(_running("prod"))
implements(np.maximum.accumulate)(_running("max"))
implements(np.minimum.accumulate)(_running("min"))


def _cumulative(function: Any, first: int) -> Any:
    def cumulative(x: Tensor, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension, an axis is required.")
        found = function(x, axis, dtype)
        widths = [(int(dim == normalize_axis_index(axis or 0, found.ndim)), 0) for dim in range(found.ndim)]
        return np.pad(found, widths, constant_values=first) if include_initial else found

    return cumulative


implements(np.cumulative_sum)(_cumulative(np.cumsum, 0))
implements(np.cumulative_prod)(_cumulative(np.cumprod, 1))


def _median(skips_nan: bool) -> Any:
    def median(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
        if not a.size or a.dtype.kind not in "biuf" or len(axes) == a.ndim:
            return NotImplemented
        rows = np.moveaxis(as_float(a), axes, range(-len(axes), 0))
        rows = np.sort(rows.reshape(*rows.shape[: a.ndim - len(axes)], -1))
        # NaN is sorted last, so it is what is picked from a row that has one, or if those are skipped, nothing else.
        count = np.sum(rows == rows, -1, keepdims=True)
        count = count if skips_nan else np.where(count == rows.shape[-1], count, 0)
        low, high = (np.take_along_axis(rows, np.where(count > 0, x, -1), -1) for x in ((count - 1) // 2, count // 2))
        found = np.where(count % 2 == 1, low, (low + np.where(count % 2 == 1, 0, high)) / 2)[..., 0]
        return np.expand_dims(found, axes) if keepdims else found

    return median


implements(np.median)(_median(skips_nan=False))
implements(np.nanmedian)(_median(skips_nan=True))


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str) or not (a := lift(a)).size or a.dtype.kind not in "iuf" or recorder().holds_traced(range):
        return NotImplemented
    is_even = isinstance(bins, int | np.integer)
    ends = np.stack([a.min(), a.max()]) if is_even and range is None else lift(np.zeros(2, a.dtype))
    edges = recorder().call_without_rule(np.histogram_bin_edges, (ends, bins, range), {}, is_small=True)
    limits = range and tuple(map(float, range))
    counts = reduction.histogram(
        a, lift(edges), *[lift(x) for x in [weights] if x is not None], is_even=is_even, limits=limits
    )
    return counts / cast(np.diff(lift(edges)), np.float64) / counts.sum() if density else counts, lift(edges)


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    given = [lift(x) for x in (m, y) if x is not None]
    if any(not 0 < x.ndim <= 2 for x in given) or not given[0].size:
        return NotImplemented
    rows = [x[None] if x.ndim == 1 else x if rowvar or (x is not given[0] and len(x) == 1) else x.T for x in given]
    x = cast(np.concatenate(rows), np.result_type(*(x.dtype for x in rows), np.float64))
    x = x - x.mean(1, keepdims=True)
    count = max(x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze(x @ x.T.conj() * np.true_divide(1, count))


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Tensor:
    if (covariances := _cov(x, y, rowvar)) is NotImplemented or covariances.dtype.kind == "c" or not covariances.ndim:
        return NotImplemented
    deviations = np.sqrt(np.diagonal(covariances))
    return np.clip(covariances / deviations[:, None] / deviations, -1, 1)
