"""Functions that return views of their operand with other dims."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from spmd.errors import Error
from spmd.mesh.block import Shape
from spmd.rules.ops import shape as ops
from spmd.rules.ops.creation import arange, positions
from spmd.rules.ops.indexing import gather
from spmd.rules.ops.window import Sliding, unfold
from spmd.rules.recorder import Tensor, implements, lift, recorder
from spmd.rules.symbols import as_size, is_symbolic, same, same_shape

READ_ONLY = "This view is read-only. Copy it before writing to it."


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_size, shape if isinstance(shape, Sequence) or getattr(shape, "ndim", 0) > 0 else [shape]))


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    return x if same_shape(x.shape, shape) else ops.reshape(x, shape=shape)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if same_shape(x.shape, shape) else ops.broadcast_to(x, shape=shape)


def broadcast_shapes(*shapes: Shape) -> Shape:
    ndim = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes))
    return tuple(next((size for size in sizes if not same(size, 1)), 1) for sizes in columns)


def _c_or_f(a: Tensor, order: str | None) -> str:
    if (order := (order or "C").upper()) not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if order in ("A", "K") and a.ndim > 1:
        if not a.in_c_order:
            raise Error(
                f"order={order!r} follows the strides, which a transposed or sliced array that is spread over ranks "
                "does not have. Say order='C' or order='F'."
            )
        recorder().rely_on_memory_order()
    return "F" if order == "F" else "C"


@implements(np.reshape)
def _reshape(a: Tensor, shape: Any, order: str = "C") -> Tensor:
    new = as_shape(shape)
    if _c_or_f(a, order) == "F":
        return _reshape(a.T, new[::-1]).T
    if a.is_scalar:
        a = np.array(a, like=a)
    known = math.prod(size for size in new if not same(size, -1))
    free = sum(same(size, -1) for size in new)
    if free == 1 and not same(known, 0):
        new = tuple(a.size // known if same(size, -1) else size for size in new)
    if math.prod(new) != a.size or any(not is_symbolic([size]) and size < 0 for size in new):
        raise ValueError(f"cannot reshape array of shape {a.shape} into shape {shape}")
    only_ones_differ = same_shape(*(tuple(n for n in s if not same(n, 1)) for s in (a.shape, new)))
    if a.in_c_order or only_ones_differ:
        view = a.viewed(lambda x: reshaped(x, new), lambda base, x: reshaped(x, base.shape))
        view.in_c_order = a.in_c_order
        return view
    return a.viewed(lambda x: reshaped(x, new), None)


@implements(np.ravel)
def _ravel(a: Tensor, order: str = "C") -> Tensor:
    a = a.T if _c_or_f(a, order) == "F" else a
    if a.in_c_order:
        return _reshape(a, -1)
    # Unlike a reshape, this copies all that is not contiguous.
    either = a.viewed(lambda x: reshaped(x, (a.size,)), None)
    either.in_c_order = True
    return either


@implements(np.transpose)
def _transpose(a: Tensor, axes: Any = None) -> Tensor:
    order = normalize_axis_tuple(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    if order == tuple(range(a.ndim)):
        return a
    inverse = tuple(map(order.index, range(a.ndim)))
    view = a.viewed(lambda x: ops.transpose(x, axes=order), lambda base, x: ops.transpose(x, axes=inverse))
    return view


@implements(np.rollaxis)
def _rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    return _transpose(a, np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


@implements(np.swapaxes)
def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    order, (i, j) = list(range(a.ndim)), (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    order[i], order[j] = j, i
    return _transpose(a, order)


@implements(np.moveaxis)
def _moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    # An empty array whose sizes are the dims' numbers shows where NumPy puts each.
    return _transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@implements(np.squeeze)
def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    gone = [d for d in range(a.ndim) if a.shape[d] == 1] if axis is None else normalize_axis_tuple(axis, a.ndim)
    if any(a.shape[dim] != 1 for dim in gone):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return _reshape(a, [size for dim, size in enumerate(a.shape) if dim not in gone])


@implements(np.expand_dims)
def _expand_dims(a: Tensor, axis: Any) -> Tensor:
    ndim, sizes = a.ndim + np.size(axis), iter(a.shape)
    new = normalize_axis_tuple(axis, ndim)
    return _reshape(a, [1 if dim in new else next(sizes) for dim in range(ndim)])


implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: _swapaxes(x, -1, -2))


def _at_least(shape_for: Callable[[Shape], Shape]) -> Any:
    def widen(*arrays: Any) -> Any:
        views = [a if len(shape_for(a.shape)) == a.ndim else _reshape(a, shape_for(a.shape)) for a in map(lift, arrays)]
        return views[0] if len(views) == 1 else tuple(views)

    return widen


implements(np.atleast_1d)(_at_least(lambda shape: shape or (1,)))
implements(np.atleast_2d)(_at_least(lambda shape: (1,) * (2 - len(shape)) + shape))
implements(np.atleast_3d)(_at_least(lambda shape: (1,) * (2 - len(shape)) + shape + (1,) * (len(shape) < 3)))


@implements(np.broadcast_to)
def _broadcast_to(array: Tensor, shape: Any) -> Tensor:
    return array.viewed(lambda x: broadcast(x, as_shape(shape)), READ_ONLY)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    arrays = [lift(x) for x in args]
    views = tuple(_broadcast_to(x, broadcast_shapes(*(x.shape for x in arrays))) for x in arrays)
    for view, model in itertools.product(views, arrays):
        if same_shape(view.shape, model.shape):
            recorder().lay_out_like(view, model)
    return views


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Tensor, ...]:
    dims = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = (lift(x).reshape([-1 if d == dim else 1 for d in range(len(xi))]) for x, dim in zip(xi, dims))
    return tuple(grid.copy() for grid in (lines if sparse else _broadcast_arrays(*lines)))


@implements(np.flip)
def _flip(m: Tensor, axis: Any = None) -> Tensor:
    axes = normalize_axis_tuple(range(m.ndim) if axis is None else axis, m.ndim)
    return m[tuple(slice(None, None, -1 if dim in axes else 1) for dim in range(m.ndim))]


implements(np.flipud)(lambda m: _flip(m, 0))
implements(np.fliplr)(lambda m: _flip(m, 1))


@implements(np.rot90)
def _rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = normalize_axis_tuple(tuple(axes), m.ndim)
    for _ in range(operator.index(k) % 4):
        m = _swapaxes(_flip(m, second), first, second)
    return m


@implements(np.diagonal)
def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    def read(x: Tensor) -> Tensor:
        x, row, column = _moveaxis(x, (axis1, axis2), (-2, -1)), max(-offset, 0), max(offset, 0)
        count = max(min(x.shape[-2] - row, x.shape[-1] - column), 0)
        return gather(x, arange(count=count, start=row), arange(count=count, start=column), axis=x.ndim - 2)

    return a.viewed(read, READ_ONLY)


implements(np.linalg.diagonal)(lambda x, *, offset=0: _diagonal(x, offset, -2, -1))


@implements(np.diag)
def _diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim == 2:
        return _diagonal(v, k)
    padded = np.pad(v, (0, abs(k)))
    on_it = positions(padded.shape * 2, 1) - positions(padded.shape * 2, 0) == k
    return np.where(on_it, padded[:, None] if k >= 0 else padded, v.dtype.type(0))


@implements(sliding_window_view)
def _sliding_window_view(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, allow_duplicate=True)

    def read(x: Tensor) -> Tensor:
        for dim, width in zip(axes, map(operator.index, as_shape(window_shape)), strict=True):
            if not 0 < width <= x.shape[dim]:
                raise ValueError("window shape must be positive, and cannot be larger than input array shape")
            x = unfold(x, sliding=Sliding(dim, x.shape[dim] - width + 1, width))
        return x

    return x.viewed(read, READ_ONLY)
