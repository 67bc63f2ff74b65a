"""Constructors. A filled array is a broadcast number, so planning allocates nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from spmd.rules.numpy_api.promotion import as_dtype
from spmd.rules.numpy_api.shapes import as_shape, broadcast
from spmd.rules.ops.creation import arange, positions
from spmd.rules.ops.elementwise import identity
from spmd.rules.symbols import Symbolic
from spmd.rules.value import Tensor, Value, implements, lift, recorder


@implements(np.copy)
def _copy(a: Tensor, order: str = "K") -> Tensor:
    copy = identity(a)
    copy.is_scalar, copy.in_c_order = False, order == "C" or a.ndim < 2 or (a.in_c_order and order != "F")
    return copy


def _as_array(x: Tensor) -> Tensor:
    x.is_scalar = False
    return x


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    fill = as_dtype(fill_value, lift(fill_value).dtype if dtype is None else dtype)
    return _as_array(broadcast(fill, as_shape(shape)).copy())


@implements(np.full_like)
def _full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    a = lift(a)
    filled = _full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    filled.in_c_order = a.in_c_order or filled.ndim < 2
    if shape is None:
        recorder().lay_out_like(filled, a)
    return filled


implements(np.zeros, np.empty)(lambda shape, dtype=None: _full(shape, 0, np.dtype(dtype)))
implements(np.ones)(lambda shape, dtype=None: _full(shape, 1, np.dtype(dtype)))
implements(np.zeros_like, np.empty_like)(lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape))
implements(np.ones_like)(lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape))


@implements(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(type(x) in (int, Symbolic) for x in (start, stop, step)):
        return NotImplemented
    count = max(-((start - stop) // step), 0)
    return arange(count=count, start=start, step=step, dtype=np.dtype(np.int64 if dtype is None else dtype))


def _diagonal_number(rows: int, columns: int | None) -> Tensor:
    shape = (rows, rows if columns is None else columns)
    return positions(shape, 1) - positions(shape, 0)


implements(np.eye)(lambda N, M=None, k=0, dtype=float: (_diagonal_number(N, M) == k).astype(dtype))
implements(np.tri)(lambda N, M=None, k=0, dtype=float: (_diagonal_number(N, M) <= k).astype(dtype))
implements(np.identity)(lambda n, dtype=None: (_diagonal_number(n, n) == 0).astype(np.dtype(dtype)))


def _triangle(m: Tensor, keep: np.ufunc, k: int) -> Tensor:
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    return np.where(keep(_diagonal_number(rows, columns), k), m, m.dtype.type(0))


implements(np.triu)(lambda m, k=0: _triangle(m, np.greater_equal, k))
implements(np.tril)(lambda m, k=0: _triangle(m, np.less_equal, k))


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None) -> Tensor:
    if isinstance(a, Value) and not (a.weak or a.is_scalar):
        return a if dtype is None else a.astype(dtype, copy=False)
    return _array(a, dtype)


@implements(np.array)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True) -> Tensor:
    if not copy:
        return _asarray(object, dtype)
    lifted = lift(object)
    return _as_array(lifted.astype(lifted.dtype if dtype is None else dtype))


@implements(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None) -> Tensor:
    a = np.atleast_1d(_asarray(a, dtype))
    if a.in_c_order:
        return a
    # It may be in C order all the same, and then NumPy does not copy it.
    either = a.viewed(lambda x: x, None)
    either.in_c_order = True
    return either
