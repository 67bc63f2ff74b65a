"""Functions that join, split, repeat, pad and roll."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from spmd.frontend.numpy.api.creation import as_dtype, as_float
from spmd.frontend.numpy.api.shapes import as_shape, broadcast, reshaped
from spmd.rules.ops.shape import split
from spmd.rules.ops.window import Steps, along, concatenate, set_slice, take_slice
from spmd.rules.recorder import Tensor, implements, lift
from spmd.rules.symbols import same
from spmd.rules.value import Value

# A convolution with more weights than this is left to NumPy.
MOST_TAPS = 64


def _cut(x: Tensor, axis: int, *bounds: Any) -> Tensor:
    return x[(*[slice(None)] * axis, slice(*bounds))]


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    xs = [lift(x).ravel() if axis is None else lift(x) for x in arrays]
    dim = normalize_axis_index(axis or 0, xs[0].ndim)
    dtype = np.result_type(*(x.dtype for x in xs)) if dtype is None else dtype
    xs = [as_dtype(x, dtype) for x in xs]
    if any(x.ndim != xs[0].ndim for x in xs):
        raise ValueError("all the input arrays must have same number of dimensions")
    return concatenate(*xs, axis=dim, size=sum(x.shape[dim] for x in xs)) if len(xs) > 1 else xs[0].copy("K")


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Tensor:
    xs = [lift(x) for x in arrays]
    if any(x.shape != xs[0].shape for x in xs):
        raise ValueError("all input arrays must have the same shape")
    return _concatenate([np.expand_dims(x, axis) for x in xs], axis, dtype=dtype)


implements(np.vstack)(lambda tup: _concatenate([np.atleast_2d(lift(x)) for x in tup]))
implements(np.hstack)(lambda tup: _concatenate([np.atleast_1d(lift(x)) for x in tup], int(lift(tup[0]).ndim > 1)))
implements(np.column_stack)(
    lambda tup: _concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lift, tup)], 1)
)
implements(np.dstack)(lambda tup: _concatenate([np.atleast_3d(lift(x)) for x in tup], 2))
implements(np.append)(lambda arr, values, axis=None: _concatenate([arr, values], axis))


@implements(np.block)
def _block(arrays: Any) -> Tensor:
    def found(x: Any, depth: int = 0) -> list[tuple[int, Any]]:
        return [y for item in x for y in found(item, depth + 1)] if isinstance(x, list) and x else [(depth, x)]

    depths, blocks = zip(*found(arrays))
    if len({*depths}) > 1 or any(isinstance(x, list | tuple) for x in blocks):
        return NotImplemented
    ndim = max(depths[0], *map(np.ndim, blocks))

    def joined(x: Any, axis: int) -> Tensor:
        if isinstance(x, list):
            return _concatenate([joined(item, axis + 1) for item in x], axis)
        return reshaped(x := lift(x), (1,) * (ndim - x.ndim) + x.shape).copy("K")

    return joined(arrays, ndim - depths[0])


def _equal_parts(x: Tensor, parts: int, axis: int) -> list[Tensor]:
    """Views that are first read together, so that their gradients are joined and not added."""
    length, first_reads = x.shape[axis] // parts, split(x, parts=parts, axis=axis)

    def part(number: int) -> Tensor:
        region, unread = along(x.shape, axis, number * length, length), [first_reads[number]]
        view = x.viewed(
            lambda base: unread.pop() if unread else take_slice(base, region=region),
            lambda base, new: set_slice(base, new, region=region),
        )
        view.in_c_order = x.in_c_order and axis == 0
        return view

    return [part(number) for number in range(parts)]


@implements(np.array_split)
def _array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    axis = normalize_axis_index(axis, ary.ndim)
    if isinstance(indices_or_sections, int | np.integer):
        parts = int(indices_or_sections)
        if parts < 1:
            raise ValueError("number sections must be larger than 0.")
        length, longer = ary.shape[axis] // parts, ary.shape[axis] % parts
        if longer == 0 and parts > 1:
            return _equal_parts(ary, parts, axis)
        indices_or_sections = [number * length + min(number, longer) for number in range(1, parts)]
    return [_cut(ary, axis, *ends) for ends in itertools.pairwise([None, *as_shape(indices_or_sections), None])]


@implements(np.split)
def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if isinstance(indices_or_sections, int | np.integer) and ary.shape[axis] % indices_or_sections != 0:
        raise ValueError("array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


implements(np.hsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.vsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections))
implements(np.dsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2))
implements(np.unstack)(lambda x, *, axis=0: tuple(np.squeeze(y, axis)[()] for y in _split(x, x.shape[axis], axis)))


def _stretched(x: Tensor, axis: int, times: int, outer: bool) -> Tensor:
    """Copies as a new factor of the dim, so that a split of the dim stays where it is."""
    head, size, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    thin, wide = (((n, size) if outer else (size, n)) for n in (1, times))
    return reshaped(broadcast(reshaped(x, head + thin + tail), head + wide + tail), (*head, size * times, *tail))


@implements(np.tile)
def _tile(A: Tensor, reps: Any) -> Tensor:
    counts = as_shape(reps)
    x = reshaped(A, (1,) * (len(counts) - A.ndim) + A.shape)
    for axis, times in enumerate(counts, x.ndim - len(counts)):
        x = x if same(times, 1) else _stretched(x, axis, times, outer=True)
    return x.copy()


@implements(np.repeat)
def _repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    a = a.ravel() if axis is None else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    if isinstance(repeats, Value):
        repeats = repeats.concrete("decide the shape of a result")
    if len(counts := as_shape(repeats)) == 1:
        return _stretched(a, axis, counts[0], outer=False).copy()
    return np.take(a, np.arange(a.shape[axis]).repeat(counts), axis)


@implements(np.roll)
def _roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if any(isinstance(x, Value) and not x.is_constant for x in (shift if isinstance(shift, Sequence) else [shift])):
        return NotImplemented
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    shifts, axes = as_shape(shift), normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    count = max(len(shifts), len(axes))
    for by, dim in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        if a.shape[dim] != 0:
            a = concatenate(a, a, axis=dim, size=a.shape[dim], drop=-by % a.shape[dim])
    return a.copy("K")


@implements(np.pad)
def _pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or isinstance(constant_values, Value):
        return NotImplemented
    pairs = (np.broadcast_to(np.asarray(x, object), (array.ndim, 2)).tolist() for x in (pad_width, constant_values))
    widths, fills = pairs
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError("index can't contain negative values")
    if mode == "constant" and np.ndim(constant_values) == 0:
        shape = [before + size + after for size, (before, after) in zip(array.shape, widths)]
        region = tuple(Steps(before, size) for size, (before, _) in zip(array.shape, widths))
        return set_slice(np.full_like(array, constant_values, shape=shape), array, region=region)
    for axis, (pair, fill) in enumerate(zip(widths, fills)):
        if any(pair):
            before, after = (_margin(array, axis, pair[side], side, mode, fill[side]) for side in (0, 1))
            array = _concatenate([before, array, after], axis)
    return array.copy("K")


def _margin(x: Tensor, axis: int, width: int, side: int, mode: str, fill: Any) -> Tensor:
    size, shape, skip = x.shape[axis], (*x.shape[:axis], width, *x.shape[axis + 1 :]), int(mode == "reflect")
    if mode == "constant":
        return np.full_like(x, fill, shape=shape)
    if mode == "edge":
        return broadcast(_cut(x, axis, side * (size - 1), side * (size - 1) + 1), shape)
    if width + skip > size:
        picks = np.pad(np.arange(size), width, mode)  # type: ignore[call-overload]
        return np.take(x, picks[size + width :] if side else picks[:width], axis)
    if mode == "wrap":
        return _cut(x, axis, 0, width) if side else _cut(x, axis, size - width, size)
    first = size - 1 - skip if side else width - 1 + skip
    return take_slice(
        x, region=tuple(Steps(first, width, -1) if d == axis else Steps(0, n) for d, n in enumerate(x.shape))
    )


@implements(np.diff)
def _diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    axis = normalize_axis_index(axis, a.ndim)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(_cut(a, axis, 1, None), _cut(a, axis, -1))
    return a


implements(np.ediff1d)(lambda ary: NotImplemented if ary.dtype == bool else _diff(ary.ravel()))


def _edge_slopes(x: Tensor, dim: int, step: Any, order: int) -> list[Tensor]:
    if order == 1:
        return [_diff(_cut(x, dim, *bounds), 1, dim) / step for bounds in ((2,), (-2, None))]
    ends = (0, (-1.5, 2.0, -0.5)), (x.shape[dim] - 3, (0.5, -2.0, 1.5))
    terms = ((weight / step * _cut(x, dim, n, n + 1) for n, weight in enumerate(own, at)) for at, own in ends)
    return [functools.reduce(np.add, own) for own in terms]


@implements(np.gradient)
def _gradient(f: Tensor, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if (
        edge_order not in (1, 2)
        or any(map(np.ndim, varargs))
        or len(varargs) not in (0, 1, len(axes))
        or f.dtype == bool
    ):
        return NotImplemented
    if any(f.shape[dim] <= edge_order for dim in axes):
        raise ValueError("Shape of array too small to calculate a numerical gradient")
    x, found = as_float(f), []
    for dim, step in zip(axes, (varargs or (1.0,)) * len(axes)):
        ends = _edge_slopes(x, dim, step, edge_order)
        inside = (_cut(x, dim, 2, None) - _cut(x, dim, -2)) / (2.0 * step)
        found.append(_concatenate([ends[0], inside, ends[1]], dim, dtype=x.dtype))
    return tuple(found) if found[1:] else found[0]


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    long, short = sorted((lift(a), lift(v)), key=lambda x: -x.size)
    if (
        not long.ndim == short.ndim == 1
        or not 0 < (taps := len(short)) <= MOST_TAPS
        or mode not in ("full", "same", "valid")
    ):
        return NotImplemented
    widths = {"full": (taps - 1, taps - 1), "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}[mode]
    padded, inside = np.pad(long, widths), np.pad(np.ones_like(long, bool), widths)
    count = len(padded) - taps + 1
    # Past the ends there is no product, which an infinite weight would show.
    terms = (np.where(inside[k : k + count], padded[k : k + count] * short[taps - 1 - k], False) for k in range(taps))
    return functools.reduce(np.add, terms)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    if not (a := lift(a)).ndim == (v := lift(v)).ndim == 1 or len(v) > len(a):
        return NotImplemented
    return _convolve(a, (v.conj() if v.dtype.kind == "c" else v)[::-1], mode)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    dim = normalize_axis_index(axis, (y := lift(y)).ndim)
    if x is not None:
        dx = _diff(lift(x)).reshape(-1, *[1] * (y.ndim - 1 - dim)) if np.ndim(x) == 1 else _diff(lift(x), 1, axis)
    return (dx * (_cut(y, dim, 1, None) + _cut(y, dim, -1)) / 2.0).sum(axis)
