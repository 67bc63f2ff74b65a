"""Gathers, scatters, slices and windows. What a rank does not hold is masked, since dropping it would need a count."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from spmd.mesh.block import Block
from spmd.rules.op import Site
from spmd.rules.ops import indexing as ops
from spmd.rules.ops import window
from spmd.rules.ops.loss import checked_ids
from spmd.runtime.torch.registry import indices, kernel, located, require


def _flat_places(block: Block, axis: int, given: Sequence[Any]) -> tuple[Any, Any]:
    """For index tensors of the dims from `axis` on: the place in those dims, flattened, and whether it is held."""
    flat: Any = 0
    held: Any = True
    for dim, index in enumerate(given, axis):
        size, index = block.global_shape[dim], index.long()
        require((index >= -size) & (index < size), f"An index is out of bounds for size {size}.", ops.OutOfBounds)
        place, here = located(block, dim, index % max(size, 1))
        flat, held = flat * block.shape[dim] + place, here & held
    return flat, held


def _along(mask: Any, axis: int, ndim: int) -> Any:
    return mask.view((*mask.shape, *[1] * (ndim - axis - mask.ndim)))


def _joined(x: Any, axis: int, count: int) -> Any:
    """With `count` dims from `axis` as one."""
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis : axis + count]), *x.shape[axis + count :])


def _or_nothing(held: Any, x: Any) -> Any:
    return x.masked_fill_(~held, -0.0 if x.is_floating_point() else 0)


@kernel(ops.gather)
def _gather(x: Any, *given: Any, axis: int, at: Site, out: Any) -> Any:
    places, held = _flat_places(at.inputs[0], axis, given)
    if x.numel():
        torch.index_select(_joined(x, axis, len(given)), axis, places.flatten(), out=_joined(out, axis, places.ndim))
    is_whole = at.inputs[0].shape[axis : axis + len(given)] == at.inputs[0].global_shape[axis : axis + len(given)]
    return out if is_whole else _or_nothing(_along(held, axis, out.ndim), out)


def _added(out: Any, updates: Any, given: Sequence[Any], axis: int, at: Site) -> Any:
    places, held = _flat_places(at.outputs[0], axis, given)
    updates = _joined(updates.masked_fill(~_along(held, axis, updates.ndim), 0), axis, places.ndim).to(out.dtype)
    _joined(out, axis, len(given)).movedim(axis, 0).index_put_((places.flatten(),), updates.movedim(axis, 0), True)
    return out


kernel(ops.scatter_sum)(lambda updates, *given, axis, at, out: _added(out.zero_(), updates, given, axis, at))
kernel(ops.scatter_add)(
    lambda total, updates, *given, axis, at, out: _added(out.copy_(total), updates, given, axis, at)
)


@kernel(ops.scatter)
def _scatter(x: Any, updates: Any, *given: Any, axis: int, at: Site, device: Any) -> Any:
    """Each place reads its last update, so that no two threads write to it."""
    places, held = _flat_places(at.outputs[0], axis, given)
    if not places.numel():
        return x
    old, turns = _joined(x, axis, len(given)), torch.arange(places.numel(), device=device)
    last = places.new_full((old.shape[axis],), -1)
    last.scatter_reduce_(0, places.flatten(), torch.where(held.flatten(), turns, -1), "amax")
    new = _joined(updates, axis, places.ndim).index_select(axis, last.clamp_min(0))
    return torch.where(_along(last >= 0, axis, old.ndim), new, old).reshape(x.shape)


@kernel(ops.take_along_axis)
def _take_along(x: Any, index: Any, *, axis: int, at: Site, out: Any) -> Any:
    places, held = _flat_places(at.inputs[0], axis, [index])
    return _or_nothing(held, x.take_along_dim(places, axis) if x.numel() else out)


@kernel(ops.scatter_along_axis, widens=True)
def _scatter_along(updates: Any, index: Any, *, axis: int, at: Site) -> Any:
    places, held = _flat_places(at.outputs[0], axis, [index])
    total = updates.new_zeros(at.outputs[0].shape)
    return total.scatter_add_(axis, places.expand_as(updates), updates.masked_fill(~held, 0))


@kernel(checked_ids)
def _checked_ids(ids: Any, *, count: int) -> Any:
    message = f"An id is out of bounds: ids run from 0 to {count - 1}. Replace padding with an id in that range."
    require((ids >= 0) & (ids.long() < count), message, ops.OutOfBounds)
    return ids


kernel(ops.take_row)(lambda stack, index: stack.index_select(0, index.long().view(1))[0])
kernel(ops.put_row)(lambda stack, row, index, *, out: out.copy_(stack).index_copy_(0, index.long().view(1), row[None]))
kernel(ops.add_row)(lambda stack, row, index, *, out: out.copy_(stack).index_add_(0, index.long().view(1), row[None]))


def _ascending(x: Any, index: Sequence[Any]) -> tuple[tuple[slice, ...], list[int]]:
    """Slices that PyTorch takes, and the dims that must then be flipped."""
    ranges = [range(size)[part] for size, part in zip(x.shape, index)]
    forwards = (each if each.step > 0 else each[::-1] for each in ranges)
    slices = tuple(slice(each.start, each.stop, each.step) if each else slice(0) for each in forwards)
    return slices, [dim for dim, each in enumerate(ranges) if each.step < 0]


@kernel(window.take_slice)
def _slice(x: Any, *, region: window.Region, at: Site) -> Any:
    slices, flipped = _ascending(x, window.local_index(region, at.inputs[0], at.outputs[0]))
    return x[slices].flip(flipped) if flipped else x[slices]


@kernel(window.set_slice)
def _set_slice(x: Any, new: Any, *, region: window.Region, at: Site, out: Any) -> Any:
    slices, flipped = _ascending(x, window.local_index(region, *at.inputs))
    out = x.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(x)
    out[slices] = new.flip(flipped) if flipped else new
    return out


@kernel(window.unslice)
def _unslice(new: Any, *, region: window.Region, at: Site, out: Any) -> Any:
    slices, flipped = _ascending(out.zero_(), window.local_index(region, at.outputs[0], at.inputs[0]))
    out[slices] = new.flip(flipped) if flipped else new
    return out


@kernel(window.concatenate)
def _concatenate(*xs: Any, axis: int, size: int, drop: int, out: Any) -> Any:
    if sum(x.shape[axis] for x in xs) == out.shape[axis]:
        return torch.cat(xs, axis, out=out)
    return torch.cat(xs, axis).narrow(axis, drop, size)


def _taps(sliding: window.Sliding, dense: Block, windows: Block, device: Any) -> tuple[Any, Any]:
    starts = sliding.start + sliding.step * indices(windows, sliding.axis, device)
    return located(dense, sliding.axis, starts[:, None] + sliding.dilation * indices(windows, -1, device))


@kernel(window.unfold)
def _unfold(x: Any, *, sliding: window.Sliding, at: Site, device: Any, out: Any) -> Any:
    if not x.numel():
        return out.zero_()
    (places, held), axis = _taps(sliding, at.inputs[0], at.outputs[0], device), sliding.axis
    taps = x.index_select(axis, places.flatten()).unflatten(axis, places.shape)
    return taps.masked_fill_(~_along(held, axis, taps.ndim), 0).movedim(axis + 1, -1)


@kernel(window.fold, widens=True)
def _fold(x: Any, *, sliding: window.Sliding, at: Site, device: Any) -> Any:
    (places, held), axis = _taps(sliding, at.outputs[0], at.inputs[0], device), sliding.axis
    taps = x.movedim(-1, axis + 1).masked_fill(~_along(held, axis, x.ndim), 0)
    return x.new_zeros(at.outputs[0].shape).index_add_(axis, places.flatten(), _joined(taps, axis, 2))
