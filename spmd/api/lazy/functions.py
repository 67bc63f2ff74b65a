"""NumPy's functions that sharded arrays answer at once, since the sizes or the way depend on the values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from spmd.api.lazy.npy import save_npy
from spmd.api.lazy.recording import apply, distributed, root_of, whole
from spmd.api.lazy.rows import argwhere, sample_sort
from spmd.api.lazy.tape import Lazy
from spmd.errors import Error
from spmd.frontend.numpy.api.linalg import is_tall, reduced_system

# A handler returns NotImplemented to leave a call to be recorded.
AT_ONCE: dict[Any, Callable[..., Any]] = {}


def at_once(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        AT_ONCE.update(dict.fromkeys(functions, handler))
        return handler

    return register


at_once(np.shape)(lambda a: a.shape)
at_once(np.ndim)(lambda a: a.ndim)
at_once(np.argwhere)(lambda a: argwhere(a) if a.ndim else NotImplemented)
at_once(np.flatnonzero)(lambda a: argwhere(a.reshape(-1))[:, 0].copy())
at_once(np.extract)(lambda condition, arr: np.ravel(arr)[np.flatnonzero(condition)])
at_once(np.union1d)(lambda ar1, ar2: np.unique(np.concatenate([ar1, ar2], None)))
at_once(np.asarray, np.asanyarray)(lambda a: a if isinstance(a, Lazy) else NotImplemented)


@at_once(np.nonzero, np.where)
def _nonzero(a: Any) -> Any:
    return tuple(column.copy() for column in argwhere(a).T) if a.ndim else NotImplemented


@at_once(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    return np.take(a, np.flatnonzero(condition), axis) if np.ndim(condition) == 1 else NotImplemented


def _sorting(gives_order: bool) -> Callable[..., Any]:
    def sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
        # With other dims, the split can move to one of those.
        is_vector = axis is None or (a.ndim == 1 and axis in (0, -1))
        return sample_sort(a.reshape(-1), gives_order) if is_vector and a.dtype.kind != "V" else NotImplemented

    return sort


at_once(np.sort)(_sorting(gives_order=False))
at_once(np.argsort)(_sorting(gives_order=True))


@at_once(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    if not (flat := ar.reshape(-1)).size:
        return NotImplemented
    order = np.argsort(flat) if return_index or return_inverse else None
    ordered = np.sort(flat)
    differs = ordered[1:] != ordered[:-1]
    if equal_nan and ar.dtype.kind in "fc":
        differs &= ordered[:-1] == ordered[:-1]
    is_first = np.concatenate([np.ones(1, bool), differs])
    found = [ordered[is_first], *([order[is_first]] if return_index and order is not None else [])]
    if return_inverse:
        found.append((np.cumsum(is_first) - 1)[np.argsort(order)].reshape(ar.shape))  # type: ignore[arg-type]
    if return_counts:
        found.append(np.diff(np.concatenate([np.flatnonzero(is_first), np.array([flat.size])])))
    return tuple(found) if found[1:] else found[0]


def _named_unique(function: Any, *wanted: bool) -> None:
    def unique(x: Any) -> Any:
        found = _unique(x, *wanted, equal_nan=False)
        return type(function(np.zeros(1)))(*found) if any(wanted) and found is not NotImplemented else found

    at_once(function)(unique)


_named_unique(np.unique_values)
_named_unique(np.unique_counts, False, False, True)
_named_unique(np.unique_inverse, False, True)
_named_unique(np.unique_all, True, True, True)


@at_once(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    if not isinstance(x, Lazy) or x.ndim != 1 or not x.size or x.dtype.kind not in "biu":
        return NotImplemented
    if np.min(x) < 0:  # type: ignore[call-overload]
        raise ValueError("'list' argument must have no negative elements")
    return apply(root_of(x)._tape, np.bincount, (x, weights, max(minlength, int(np.max(x)) + 1)), {})  # type: ignore[call-overload]


@at_once(np.median)
def _median(a: Any, axis: int | None = None) -> Any:
    if not a.size or not (axis is None or (a.ndim == 1 and axis in (0, -1))):
        return NotImplemented
    ordered = np.sort(a, None)
    last = ordered[-1]
    return last if last != last else np.mean([ordered[place] for place in range((a.size - 1) // 2, a.size // 2 + 1)])


def _quantiles(function: Any, whole_range: float) -> None:
    def quantile(a: Any, q: Any, axis: int | None = None) -> Any:
        if not hasattr(a, "_tape") or not a.size or not (axis is None or (a.ndim == 1 and axis in (0, -1))):
            return NotImplemented
        ordered, like = (
            np.sort(a, None),
            function(np.zeros(1, a.dtype), q := np.asarray(q) if isinstance(q, Lazy) else q),
        )
        below, shares = np.divmod(np.true_divide(q, whole_range, dtype=float) * (a.size - 1), 1)
        pairs = ([ordered[int(n)], ordered[min(int(n) + 1, a.size - 1)]] for n in np.ravel(below))
        found = np.reshape([np.quantile(pair, share) for pair, share in zip(pairs, np.ravel(shares))], like.shape)
        return (np.full_like(found, np.nan) if ordered[-1] != ordered[-1] else found).astype(like.dtype)[()]

    at_once(function)(quantile)


_quantiles(np.quantile, 1)
_quantiles(np.percentile, 100)


@at_once(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    if not (isinstance(a, Lazy) and is_tall(a, b)):
        return NotImplemented
    *small, rcond = reduced_system(a, b, rcond)
    x, *others = np.linalg.lstsq(*map(whole, small), rcond)  # type: ignore[call-overload]
    return distributed(root_of(a)._tape, x), *others


def _overlap(function: Any, a: Any, b: Any, max_work: Any = None) -> bool:
    if not (isinstance(a, Lazy) and isinstance(b, Lazy) and root_of(a) is root_of(b)):
        return False
    if a._form.model is None or b._form.model is None:
        raise Error("Whether these views overlap depends on strides, which a transposed result does not have here.")
    return function(a._form.model, b._form.model)


for _function in (np.shares_memory, np.may_share_memory):
    at_once(_function)(partial(_overlap, _function))


@at_once(np.save)
def _save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    save_npy(file, arr)


if __name__ == "__main__":
    from spmd.report.numpy_page import page

    print(page(AT_ONCE), end="")
