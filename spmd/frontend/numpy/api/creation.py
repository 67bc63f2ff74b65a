"""NumPy's constructors and its promotion of dtypes. A filled array is a broadcast number, so it needs no memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from spmd.frontend.numpy.api.shapes import as_shape, broadcast
from spmd.mesh.reductions import DType
from spmd.rules.ops.creation import arange, positions
from spmd.rules.ops.elementwise import cast, identity
from spmd.rules.recorder import Tensor, implements, lift, recorder
from spmd.rules.symbols import Symbolic
from spmd.rules.value import Value

_NUMBERS = (int, float, complex)


def kind_of(operand: Any) -> Any:
    """The operand's dtype, or its Python type if it is a Python number."""
    if type(operand) in _NUMBERS:
        return type(operand)
    if isinstance(operand, Symbolic):
        return int
    if isinstance(operand, Value) and operand.weak and operand.dtype != bool:
        return operand.stands_for
    return operand.dtype if hasattr(operand, "dtype") else lift(operand).dtype


def common_dtype(*operands: Any) -> DType:
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in map(kind_of, operands)))


def as_dtype(operand: Any, dtype: Any) -> Tensor:
    if type(operand) in _NUMBERS:
        return lift(np.asarray(operand, dtype))
    return cast(lift(operand), dtype)


def as_float(x: Tensor, dtype: Any = None) -> Tensor:
    """As NumPy's statistics treat their input: integers and booleans become float64."""
    x = lift(x)
    return cast(x, dtype or (np.float64 if x.dtype.kind in "biu" else x.dtype))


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


def _indices_from(function: Any) -> Any:
    # They depend on the shape alone.
    return lambda arr, *args, **kwargs: function(np.broadcast_to(False, arr.shape), *args, **kwargs)


for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    implements(_function)(_indices_from(_function))


@implements(np.vander)
def _vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    if x.ndim != 1 or (count := len(x) if N is None else N) < 1:
        return NotImplemented
    factors = np.where(positions((len(x), count), 1) > 0, cast(x, np.promote_types(x.dtype, int))[:, None], 1)
    return np.cumprod(factors, 1)[:, :: 1 if increasing else -1].copy()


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
