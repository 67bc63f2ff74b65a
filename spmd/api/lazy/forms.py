"""How an array sees the elements that it stores or shares: its shape and dtype, and the views that lead to it."""

from __future__ import annotations

import math
import mmap
import operator
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import DType

# For each dim, the indices that stay or the one that is picked. None adds a dim.
Sliced = tuple[range | int | None, ...]
MOST_MEMOIZED = 1 << 13


class Viewed(NamedTuple):
    """One of the results of a function that returns views."""

    read: Callable[[Any], list[Any]]
    number: int


class Form:
    """Forms are compared by identity, so those that recur are memoized.

    One that `is_ordered` has its dims in memory as C has them, as far as NumPy would go, though perhaps with gaps.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        is_ordered: bool,
        parent: Form | None = None,
        step: Sliced | Viewed = (),
        is_read_only: bool = False,
    ) -> None:
        self.shape, self.dtype, self.is_ordered, self.is_read_only = shape, dtype, is_ordered, is_read_only
        self.parent, self.step = parent, step
        # The steps without their bounds, and the bounds apart, since those often change from round to round.
        self.skeleton: tuple[Any, ...] = ()
        self.starts: tuple[int, ...] = ()
        self.lengths: tuple[int, ...] = ()
        if parent:
            self.skeleton, self.starts, self.lengths = (*parent.skeleton, step), parent.starts, parent.lengths
        if parent and not isinstance(step, Viewed):
            self.skeleton = (
                *parent.skeleton,
                tuple([x.step if isinstance(x, range) else x if x is None else 0 for x in step]),
            )
            self.starts += tuple([x.start if isinstance(x, range) else x for x in step if x is not None])
            self.lengths += tuple([len(x) for x in step if isinstance(x, range)])

    @cached_property
    def model(self) -> Array | None:
        """An array with the strides that NumPy would have here, if those are known. It takes no memory."""
        if self.parent is None:
            return _unbacked(self.shape, self.dtype) if self.is_ordered else None
        if (outer := self.parent.model) is None:
            return None
        if isinstance(self.step, Viewed):
            return self.step.read(outer)[self.step.number]
        return outer[
            (
                *(
                    slice(x.start, x.stop if x.stop >= 0 else None, x.step) if isinstance(x, range) else x
                    for x in self.step
                ),
                ...,
            )
        ]

    @cached_property
    def kind(self) -> tuple[Shape, DType, bool]:
        """All that a NumPy function's result types depend on. The last says that it is surely contiguous."""
        is_contiguous = (
            self.is_ordered if self.parent is None else self.model is not None and self.model.flags.c_contiguous
        )
        return self.shape, self.dtype, is_contiguous


def _unbacked(shape: Shape, dtype: DType) -> Array | None:
    try:
        zeros = mmap.mmap(-1, max(math.prod(shape) * dtype.itemsize, 1), mmap.MAP_PRIVATE, mmap.PROT_READ)
    except (OSError, OverflowError):
        return None
    return np.ndarray(shape, dtype, zeros)


@lru_cache(maxsize=1 << 10)
def form_of(shape: Shape, dtype: DType, is_ordered: bool = True) -> Form:
    """Of an array that stores its elements."""
    return Form(shape, dtype, is_ordered) if is_ordered or len(shape) > 1 else form_of(shape, dtype, True)


@lru_cache(maxsize=1 << 10)
def viewed(parent: Form, step: Viewed, shape: Shape, dtype: DType, is_read_only: bool) -> Form:
    form = Form(shape, dtype, False, parent, step, is_read_only or parent.is_read_only)
    if form.model is not None:
        strides = [abs(stride) for stride, size in zip(form.model.strides, shape) if stride and size > 1]
        form.is_ordered = strides == sorted(strides, reverse=True)
    return form


_SLICED: dict[Any, Form] = {}
_BASIC = (int, type(None), type(...))


def sliced(form: Form, index: tuple[Any, ...]) -> Form | None:
    """None unless the index has only slices, integers, None and `...`."""
    key: list[Any] = [form]
    for x in index:
        if type(x) is slice:
            key.append((x.start, x.stop, x.step))
        elif type(x) in _BASIC:
            key.append(x)
        elif getattr(x, "ndim", None) == 0 and x.dtype.kind in "iu":
            key.append(operator.index(x))
        else:
            return None
    try:
        return _SLICED[tuple(key)]
    except TypeError:
        # A bound is an array with no dims.
        return _sliced(form, key[1:])
    except KeyError:
        if len(_SLICED) >= MOST_MEMOIZED:
            _SLICED.clear()
    return _SLICED.setdefault(tuple(key), _sliced(form, key[1:]))


def _sliced(form: Form, entries: list[Any]) -> Form:
    used, dots = len(entries) - entries.count(None) - entries.count(...), entries.count(...)
    if dots > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(form.shape):
        raise IndexError(f"too many indices for array: array is {len(form.shape)}-dimensional, but {used} were indexed")
    at = entries.index(...) if dots else len(entries)
    step: list[Any] = []
    dims = enumerate(form.shape)
    for x in (*entries[:at], *[(None,)] * (len(form.shape) - used), *entries[at + 1 :]):
        if x is None:
            step.append(None)
            continue
        dim, size = next(dims)
        if type(x) is int and not -size <= x < size:
            raise IndexError(f"index {x} is out of bounds for axis {dim} with size {size}")
        step.append(x % size if type(x) is int else range(size)[slice(*x)])
    shape = tuple([1 if x is None else len(x) for x in step if type(x) is not int])
    parent, outer = form, form.step
    # A slice of a slice is one slice, so that `x = x[1:]` in a loop does not make an ever longer chain.
    if form.parent and not isinstance(outer, Viewed) and None not in outer:
        parent, inner, step = form.parent, step[::-1], []
        for x in outer:
            while isinstance(x, range) and inner[-1] is None:
                step.append(inner.pop())
            step.append(_within(x, inner.pop()) if isinstance(x, range) else x)
        step += inner
    plain = (range(0) if x == range(0) else x for x in step)
    return Form(shape, form.dtype, form.is_ordered, parent, tuple(plain), form.is_read_only)


def _within(outer: range, inner: range | int) -> range | int:
    if isinstance(inner, int):
        return outer[inner]
    start, step = outer.start + outer.step * inner.start, outer.step * inner.step
    return range(start, start + step * len(inner), step)
