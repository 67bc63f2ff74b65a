"""Reading and writing at integer indices, and sorting. A rank answers -0 for the rows that it does not hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.reductions import neutral
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, moves, op
from spmd.rules.ops.creation import arange
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule, names, replaced, spell


class OutOfBounds(Error, IndexError):
    pass


def locate(block: Block, axis: int, indices: Sequence[Array]) -> tuple[tuple[Array, ...], Array]:
    """Local positions for index arrays of the dims from `axis` on, and where the block holds them all."""
    places, held = [], np.ones(np.broadcast_shapes(*(index.shape for index in indices)), bool)
    for dim, index in enumerate(indices, axis):
        size, index = block.global_shape[dim], index.astype(np.int64, copy=False)
        if held.size and (outside := index[(index < -size) | (index >= size)]).size:
            raise OutOfBounds(f"Index {outside[0]} is out of bounds for a dimension of size {size}.")
        place, here = block.locate(dim, np.where(index < 0, index + size, index))
        places.append(np.broadcast_to(place, held.shape))
        held &= here
    return tuple(places), held


def _dims(ndim: int, axis: int, count: int) -> tuple[list[str], list[str], list[str]]:
    """The indexed dims, all the dims of the indexed array, and those of the picked elements."""
    dims = names(ndim)
    return dims[axis : axis + count], dims, [*dims[:axis], "...", *dims[axis + count :]]


def _gather_rule(x: Shape, *indices: Shape, axis: int) -> Rule:
    indexed, dims, picked = _dims(len(x), axis, len(indices))
    return Rule(spell([dims, *[["..."]] * len(indices)], picked), reduced=indexed)


def _gather_example(d: Draw) -> Example:
    (x,), attrs = d.along_an_axis()
    shape, sizes = d.shape(0, 2), x.shape[attrs["axis"] :][: d.integer(1, 2)]
    return example(x, *(d.ints(d.broadcastable(shape), -size, size - 1) for size in sizes), **attrs)


@op(_gather_rule, linear="x", checks_integers=True, example=_gather_example)
def gather(x: Array, *indices: Array, axis: int = 0, at: Site) -> Array:
    """`x[:, ..., i, j]`, with the index arrays on neighbouring dims from `axis`. An embedding is one."""
    places, held = locate(at.inputs[0], axis, indices)
    lead: tuple[Any, ...] = (slice(None),) * axis
    if not held.any():
        return np.full(at.outputs[0].shape, neutral("sum", x.dtype))
    out = np.asarray(x[(*lead, *places)])
    if not held.all():
        out[(*lead, ~held)] = neutral("sum", x.dtype)
    return out


@gather.gradient
def _(dy: Tensor, x: Tensor, *indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    return scatter_sum(dy, *indices, axis=axis, sizes=x.shape[axis : axis + len(indices)]), *[None] * len(indices)


def _index_ndim(indices: Sequence[Shape]) -> int:
    return max(map(len, indices))


def _scatter_sum_rule(updates: Shape, *indices: Shape, axis: int, sizes: Shape) -> Rule:
    indexed, dims, picked = _dims(len(updates) - _index_ndim(indices) + len(sizes), axis, len(sizes))
    return Rule(spell([picked, *[["..."]] * len(indices)], dims), reduced="...", sizes=dict(zip(indexed, sizes)))


def _scatter_sum_example(d: Draw) -> Example:
    (x, *indices), attrs = _gather_example(d)
    sizes = x.shape[attrs["axis"] :][: len(indices)]
    return example(d.floats(gather(x, *indices, **attrs).shape), *indices, sizes=sizes, **attrs)


@op(
    _scatter_sum_rule,
    linear="updates",
    precise=True,
    checks_integers=True,
    example=_scatter_sum_example,
)
def scatter_sum(updates: Array, *indices: Array, axis: int = 0, sizes: Shape, at: Site) -> Array:
    """Zeros, with each update added at its index: the transpose of `gather`."""
    return _added_at(np.zeros(at.outputs[0].shape, updates.dtype), updates, indices, axis, at)


def _added_at(out: Array, updates: Array, indices: Sequence[Array], axis: int, at: Site) -> Array:
    places, held = locate(at.outputs[0], axis, indices)
    lead: tuple[Any, ...] = (slice(None),) * axis
    np.add.at(out, (*lead, *(place[held] for place in places)), updates[(*lead, held)])
    return out


scatter_sum.gradient(lambda dy, updates, *indices, axis: (gather(dy, *indices, axis=axis), *[None] * len(indices)))


def _scatter_add_example(d: Draw) -> Example:
    operands, attrs = _scatter_sum_example(d)
    return example(d.floats(scatter_sum(*operands, **attrs).shape), *operands, axis=attrs["axis"])


def _scatter_add_rule(total: Shape, updates: Shape, *indices: Shape, axis: int) -> Rule:
    _, dims, picked = _dims(len(total), axis, len(indices))
    return Rule(spell([dims, picked, *[["..."]] * len(indices)], dims), reduced="...")


@op(
    _scatter_add_rule,
    linear="total + updates",
    precise=True,
    overwrites=((0, 0),),
    checks_integers=True,
    example=_scatter_add_example,
)
def scatter_add(total: Array, updates: Array, *indices: Array, axis: int = 0, at: Site) -> Array:
    """`total` with each update added at its index, as by `np.add.at`. It touches only the rows that are indexed."""
    return _added_at(total.copy(), updates, indices, axis, at)


scatter_add.gradient(
    lambda dy, total, updates, *indices, axis: (dy, gather(dy, *indices, axis=axis), *[None] * len(indices))
)


def _scatter_rule(x: Shape, updates: Shape, *indices: Shape, axis: int) -> Rule:
    _, dims, picked = _dims(len(x), axis, len(indices))
    return Rule(spell([dims, picked, *[["..."]] * len(indices)], dims))


def _scatter_example(d: Draw) -> Example:
    (x, *indices), attrs = _gather_example(d)
    return example(x, d.floats(gather(x, *indices, **attrs).shape), *indices, **attrs)


@op(_scatter_rule, linear=moves("x + updates"), checks_integers=True, example=_scatter_example)
def scatter(x: Array, updates: Array, *indices: Array, axis: int = 0, at: Site) -> Array:
    """`x` with the updates written at their indices. The last write to an index wins."""
    places, held = locate(at.outputs[0], axis, indices)
    lead: tuple[Any, ...] = (slice(None),) * axis
    out = x.copy()
    out[(*lead, *(place[held] for place in places))] = updates[(*lead, held)]
    return out


@scatter.gradient
def _(dy: Tensor, x: Tensor, updates: Tensor, *indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    shape = updates.shape[axis : axis + _index_ndim([index.shape for index in indices])]
    order = arange(count=math.prod(shape)).reshape(shape)
    winners = scatter(np.zeros_like(order, shape=x.shape[axis : axis + len(indices)]), order, *indices)
    won = (gather(winners, *indices) == order).reshape(shape + (1,) * (x.ndim - axis - len(indices)))
    d_updates = np.where(won, gather(dy, *indices, axis=axis), 0)
    return scatter(dy, np.zeros_like(updates), *indices, axis=axis), d_updates, *[None] * len(indices)


def _take_along_rule(x: Shape, index: Shape, *, axis: int) -> Rule:
    dims = names(len(x))
    return Rule(spell([replaced(dims, axis, "n"), dims], dims), reduced="n", broadcast=True)


def _take_along_example(d: Draw) -> Example:
    (x,), attrs = d.along_an_axis()
    axis = attrs["axis"]
    return example(x, d.ints((*x.shape[:axis], d.size(), *x.shape[axis + 1 :]), 0, x.shape[axis] - 1), **attrs)


@op(_take_along_rule, linear="x", checks_integers=True, example=_take_along_example)
def take_along_axis(x: Array, index: Array, *, axis: int, at: Site) -> Array:
    (place,), held = locate(at.inputs[0], axis, [index])
    if not x.size:
        return np.full(at.outputs[0].shape, neutral("sum", x.dtype))
    return np.where(held, np.take_along_axis(x, place, axis), neutral("sum", x.dtype))


@take_along_axis.gradient
def _(dy: Tensor, x: Tensor, index: Tensor, *, axis: int) -> tuple[Tensor, None]:
    return scatter_along_axis(dy, index, axis=axis, size=x.shape[axis]), None


def _scatter_along_rule(updates: Shape, index: Shape, *, axis: int, size: int) -> Rule:
    dims = names(len(updates))
    text = spell([dims, dims], replaced(dims, axis, "n"))
    return Rule(text, reduced=[dims[axis]], sizes={"n": size}, broadcast=True)


def _scatter_along_example(d: Draw) -> Example:
    (x, index), attrs = _take_along_example(d)
    return example(d.floats(index.shape), index, size=x.shape[attrs["axis"]], **attrs)


@op(_scatter_along_rule, linear="updates", precise=True, checks_integers=True, example=_scatter_along_example)
def scatter_along_axis(updates: Array, index: Array, *, axis: int, size: int, at: Site) -> Array:
    """Zeros, with each update added at its index: the transpose of `take_along_axis`."""
    (place,), held = locate(at.outputs[0], axis, [np.broadcast_to(index, updates.shape)])
    where = list(np.nonzero(held))
    where[axis] = place[held]
    out = np.zeros(at.outputs[0].shape, updates.dtype)
    np.add.at(out, tuple(where), updates[held])
    return out


scatter_along_axis.gradient(lambda dy, updates, index, *, axis: (take_along_axis(dy, index, axis=axis), None))


def whole_along(x: Shape, *, axis: int) -> Rule:
    dims = names(len(x))
    return Rule(spell([dims], dims), whole=[dims[axis]])


@op(
    whole_along,
    dtypes=lambda x: np.intp,
    example=lambda d: d.along_an_axis(descending=d.choice((False, True))),
)
def argsort(x: Array, *, axis: int, descending: bool = False) -> Array:
    """Always stable, so that ties do not depend on the layout."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@op(whole_along, example=lambda d: d.along_an_axis())
def sort(x: Array, *, axis: int) -> Array:
    return np.sort(x, axis)


sort.gradient(lambda dy, x, *, axis: scatter_along_axis(dy, argsort(x, axis=axis), axis=axis, size=x.shape[axis]))


def _row_rule(stack: Shape, *others: Shape) -> Rule:
    dims = names(len(stack))
    text = spell([dims, dims[1:], []], dims) if len(others) > 1 else spell([dims, []], dims[1:])
    return Rule(text, whole=dims[:1])


def _row_example(d: Draw, with_row: bool = True) -> Example:
    row, count = d.floats(d.shape(1, 2)), d.integer(1, 3)
    return example(d.floats((count, *row.shape)), *[row] * with_row, np.array(d.integer(0, count - 1)))


@op(_row_rule, linear=moves("stack"), example=lambda d: _row_example(d, with_row=False))
def take_row(stack: Array, index: Array) -> Array:
    """What one round of a scan reads. Every rank has its block of each row."""
    return np.array(stack[index])


def _put(stack: Array, row: Array, index: Array) -> Array:
    stack[int(index)] = row
    return stack


def _add(stack: Array, row: Array, index: Array) -> Array:
    stack[int(index)] += row
    return stack


@op(_row_rule, linear=moves("stack + row"), in_place=_put, overwrites=((0, 0),), example=_row_example)
def put_row(stack: Array, row: Array, index: Array) -> Array:
    return _put(stack.copy(), row, index)


@op(_row_rule, linear="stack + row", in_place=_add, overwrites=((0, 0),), example=_row_example)
def add_row(stack: Array, row: Array, index: Array) -> Array:
    return _add(stack.copy(), row, index)


take_row.gradient(lambda dy, stack, index: (lambda total: add_row(total, dy, index), None))
add_row.gradient(lambda dy, stack, row, index: (dy, take_row(dy, index), None))


@put_row.gradient
def _(dy: Tensor, stack: Tensor, row: Tensor, index: Tensor) -> tuple[Tensor, ...]:
    d_row = take_row(dy, index)
    return put_row(dy, np.zeros_like(d_row), index), d_row, None
