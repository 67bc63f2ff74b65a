"""`x[index]` and `x[index] = new`: slices first, then index arrays on what the slices leave."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from spmd.errors import Error
from spmd.frontend.numpy.api.creation import as_dtype, common_dtype
from spmd.frontend.numpy.api.shapes import broadcast, broadcast_shapes, reshaped
from spmd.frontend.numpy.selections import Selection
from spmd.mesh.block import Shape
from spmd.rules.ops import indexing as ops
from spmd.rules.ops.creation import arange, positions
from spmd.rules.ops.window import Region, Steps, set_slice, take_slice
from spmd.rules.recorder import Tensor, implements, lift, recorder
from spmd.rules.symbols import Symbolic, as_size, same_shape
from spmd.rules.value import Value, write_out


class _Index(NamedTuple):
    """`region` is sliced and seen as `shape`. `arrays` then index some of its dims, and go to dim `axis`."""

    region: Region
    shape: Shape
    arrays: dict[int, Tensor]
    axis: int

    def sliced(self, x: Tensor) -> Tensor:
        covers = all(steps.covers(size) for steps, size in zip(self.region, x.shape))
        x = reshaped(x if covers else take_slice(x, region=self.region), self.shape)
        return np.moveaxis(x, list(self.arrays), self._places)

    def put_back(self, x: Tensor, sliced: Tensor) -> Tensor:
        new = np.moveaxis(sliced, self._places, list(self.arrays))
        new = reshaped(new, tuple(steps.length for steps in self.region))
        covers = all(steps.covers(size) for steps, size in zip(self.region, x.shape))
        return new if covers else set_slice(x, new, region=self.region)

    @property
    def _places(self) -> list[int]:
        return list(range(self.axis, self.axis + len(self.arrays)))

    @property
    def picked_shape(self) -> Shape:
        rest = [size for dim, size in enumerate(self.shape) if dim not in self.arrays]
        picks = broadcast_shapes(*(index.shape for index in self.arrays.values()))
        return (*rest[: self.axis], *picks, *rest[self.axis :])

    def read(self, x: Tensor) -> Tensor:
        x = self.sliced(x)
        return ops.gather(x, *self.arrays.values(), axis=self.axis) if self.arrays else x

    def write(self, x: Tensor, new: Tensor) -> Tensor:
        if self.arrays:
            new = ops.scatter(self.sliced(x), new, *self.arrays.values(), axis=self.axis)
        return self.put_back(x, new)


def _steps(piece: slice, size: int) -> Steps:
    step = 1 if piece.step is None else operator.index(piece.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(end: Any, default: int) -> int:
        if end is None:
            return default
        end = as_size(end)
        return max(end + size, low) if end < 0 else min(end, high)

    start = clamped(piece.start, low if step > 0 else high)
    stop = clamped(piece.stop, high if step > 0 else low)
    return Steps(start, max(-((start - stop) // step), 0), step)


def _entry(entry: Any) -> Any:
    """None, `...`, a slice, a size, or a traced array."""
    if entry is None or entry is ... or isinstance(entry, slice | Symbolic):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return int(entry)
    array = lift(np.zeros(0, int) if isinstance(entry, list) and not entry else entry)
    if array.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return int(array) if array.ndim == 0 and array.dtype != bool and array.is_constant else array


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Value) and entry.dtype == bool


def _parse(shape: Shape, index: Any) -> _Index:
    entries = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    # NumPy counts integers among the index arrays when it decides whether those are neighbours.
    fancy = [i for i, e in enumerate(entries) if not (e is None or e is ... or isinstance(e, slice))]
    together = not fancy or fancy[-1] - fancy[0] == len(fancy) - 1
    used = sum(0 if e is None or e is ... else e.ndim if _is_mask(e) else 1 for e in entries)
    if used > len(shape) or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"too many indices for array of shape {shape}")
    region: list[Steps] = []
    kept: list[int] = []
    arrays: dict[int, Tensor] = {}
    for entry in entries + [...] * all(entry is not ... for entry in entries):
        sizes = shape[len(region) :]
        if entry is None:
            kept.append(1)
        elif isinstance(entry, slice):
            region.append(_steps(entry, sizes[0]))
            kept.append(region[-1].length)
        elif entry is ... or isinstance(entry, Value):
            picks = [None] * (len(shape) - used) if entry is ... else _index_arrays(entry, sizes)
            for size, pick in zip(sizes, picks):
                arrays |= {} if pick is None else {len(kept): pick}
                region.append(Steps(0, size))
                kept.append(size)
        elif -sizes[0] <= entry < sizes[0]:
            region.append(Steps(entry + sizes[0] if entry < 0 else entry, 1))
        else:
            raise IndexError(f"index {entry} is out of bounds for axis {len(region)} with size {sizes[0]}")
    return _Index(tuple(region), tuple(kept), arrays, min(arrays, default=0) if together else 0)


def _index_arrays(entry: Tensor, sizes: Shape) -> list[Tensor]:
    if not _is_mask(entry):
        return [entry]
    if not entry.is_constant or not entry.ndim:
        raise Error(
            "The shape of x[mask] depends on the mask's values, so it cannot be planned. "
            "Keep the shape with np.where(mask, x, 0), or pass where=mask to a reduction."
        )
    if entry.shape != sizes[: entry.ndim]:
        raise IndexError(f"boolean index of shape {entry.shape} did not match indexed array")
    return [lift(index) for index in np.nonzero(np.asarray(entry))]


def _selects(x: Tensor, index: Any) -> bool:
    """Whether the index is one mask, whose values are not known."""
    if not _is_mask(index) or index.is_constant:
        return False
    if not same_shape(index.shape, x.shape[: index.ndim]):
        raise IndexError(f"boolean index of shape {index.shape} did not match indexed array")
    return True


@implements(np.ndarray.__getitem__)
def _getitem(x: Tensor, index: Any) -> Tensor:
    if _selects(x, index) and index.ndim:
        return Selection(x.copy(), lift(index).copy())
    parsed, entries = _parse(x.shape, index), index if isinstance(index, tuple) else (index,)
    is_element = not parsed.picked_shape and all(entry is not ... for entry in entries)
    if is_element or any(not pick.is_scalar for pick in parsed.arrays.values()):
        picked = parsed.read(x).copy()
        picked.is_scalar, picked.in_c_order = is_element, parsed.axis == 0 and x.in_c_order
        return picked
    view = x.viewed(parsed.read, parsed.write)
    cut = [dim for dim, (steps, size) in enumerate(zip(parsed.region, x.shape)) if not steps.covers(size)]
    rows_only = all(s.length == 1 for s in parsed.region[: max(cut, default=0)])
    view.in_c_order = x.in_c_order and rows_only and all(s.step == 1 for s in parsed.region) and not parsed.arrays
    return view


def _fitted(new: Any, shape: Shape, dtype: Any) -> Tensor:
    new = as_dtype(new, dtype)
    return broadcast(reshaped(new, new.shape[max(new.ndim - len(shape), 0) :]), shape)


@implements(np.ndarray.__setitem__)
def _setitem(x: Tensor, index: Any, new: Any) -> None:
    if _selects(x, index) and isinstance(new, Selection) and new.values.ndim == x.ndim:
        return x.assign(np.where(new.where, _fitted(new.under(index), x.shape, x.dtype), x))
    if _selects(x, index) and lift(new).ndim <= x.ndim - index.ndim:
        mask = reshaped(index, index.shape + (1,) * (x.ndim - index.ndim))
        return x.assign(np.where(mask, _fitted(new, x.shape[index.ndim :], x.dtype), x))
    parsed = _parse(x.shape, index)
    return x.assign(parsed.write(x, _fitted(new, parsed.picked_shape, x.dtype)))


@cache
def at_on_a_copy(ufunc: np.ufunc) -> Callable[..., Any]:
    def at(x: Any, *args: Any) -> Any:
        ufunc.at(x := np.array(x), *args)
        return x

    at.__name__ = f"{ufunc.__name__}.at"
    return at


@implements(np.ufunc.at)
def _at(ufunc: np.ufunc, x: Any, index: Any, *operands: Any) -> None:
    if not isinstance(x, Value):
        write_out(x, None)
    if ufunc not in (np.add, np.subtract) or not np.can_cast(common_dtype(x, *operands), x.dtype, "same_kind"):
        return x.assign(recorder().call_without_rule(at_on_a_copy(ufunc), (x, index, *operands), {}))
    # NumPy adds in the wider dtype, where a term may be finite that is not in that of `x`.
    is_huge = type(term := operands[0]) is float and x.dtype.kind == "f" and abs(term) > float(np.finfo(x.dtype).max)
    if (wide := np.dtype(float) if is_huge else common_dtype(x, term)) != x.dtype and x.dtype.kind in "fc":
        _at(ufunc, widened := x.astype(wide), index, term)
        return x.assign(widened.astype(x.dtype))
    parsed = _parse(x.shape, index)
    sliced, total = parsed.sliced(x), _fitted(term, parsed.picked_shape, x.dtype)
    if parsed.arrays and x.dtype.kind == "f" and not x.is_constant:
        # Adding a total of zero would turn the untouched negative zeros positive.
        added = ops.scatter_add(sliced, total if ufunc is np.add else -total, *parsed.arrays.values(), axis=parsed.axis)
        return x.assign(parsed.put_back(x, added))
    if parsed.arrays:
        sizes = tuple(parsed.shape[dim] for dim in parsed.arrays)
        total = ops.scatter_sum(total, *parsed.arrays.values(), axis=parsed.axis, sizes=sizes)
    return x.assign(parsed.put_back(x, ufunc(sliced, total)))


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    a, indices = lift(a).ravel() if axis is None else lift(a), as_dtype(indices, np.intp)
    axis = normalize_axis_index(axis or 0, a.ndim)
    if mode != "raise":
        indices = indices % a.shape[axis] if mode == "wrap" else np.clip(indices, 0, a.shape[axis] - 1)
    return ops.gather(a, indices, axis=axis)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    arr, indices = lift(arr).ravel() if axis is None else lift(arr), lift(indices)
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    return ops.take_along_axis(arr, indices, axis=normalize_axis_index(axis or 0, arr.ndim))


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    axis = normalize_axis_index(axis, arr.ndim)
    grids = [positions(arr.shape, dim) for dim in range(arr.ndim)]
    arr[(*grids[:axis], indices, *grids[axis + 1 :])] = values


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> Any:
    if a.ndim < 2 or (a.ndim > 2 and not all(size == a.shape[0] for size in a.shape)):
        raise ValueError("array must be at least 2-d, and all dimensions of input must be of equal length")
    if not isinstance(a, Value):
        write_out(a, None)
    count, val = min(a.shape), as_dtype(val, a.dtype)
    a[(arange(count=count),) * a.ndim] = val.ravel()[arange(count=count) % val.size] if val.ndim else val


@implements(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> Any:
    if not isinstance(a, Value) or np.shape(mask) != a.shape or np.shape(values) not in ((), a.shape):
        return NotImplemented
    return a.assign(np.where(mask, as_dtype(values, a.dtype), a))


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Tensor:
    x = as_dtype(x, np.intp) if lift(x).dtype.kind in "biu" else None
    if x is None or x.ndim != 1:
        raise TypeError("bincount takes a 1-D array of integers")
    if x.is_constant:
        minlength = len(np.bincount(np.asarray(x), minlength=minlength))
    elif not minlength:
        raise Error("The length of np.bincount depends on the values. Pass minlength, above every value.")
    counted = np.ones_like(x) if weights is None else as_dtype(weights, np.float64)
    # A negative value must fail, as in NumPy, and not count from the end.
    return ops.scatter_sum(counted, np.where(x < 0, x - minlength, x), sizes=(minlength,))
