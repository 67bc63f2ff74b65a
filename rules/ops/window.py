"""Ops whose results read a shifted range of their operands. A split dim exchanges only halos."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.reductions import neutral
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, moves, op
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule, Window, names, replaced, spell
from spmd.rules.symbols import is_symbolic, same


class Steps(NamedTuple):
    """`length` indices from `start`, `step` apart."""

    start: int
    length: int
    step: int = 1

    def covers(self, size: int) -> bool:
        return same(self.start, 0) and same(self.length, size) and self.step == 1


Region = tuple[Steps, ...]


def along(shape: Shape, axis: int, start: int, count: int) -> Region:
    return tuple(Steps(start, count) if dim == axis else Steps(0, size) for dim, size in enumerate(shape))


def _region_dims(shape: Shape, region: Region, lands: bool) -> list[tuple[list[str], list[str], dict[str, Any]]]:
    """Names for the dims of an array and of a region of it, with the facts that tie them.

    A region that is one of several equal parts has a second form, in which its inner factor passes through.
    """
    forms: list[tuple[list[str], list[str], dict[str, Any]]] = []
    for by_parts in (False, True):
        outer, inner, windows, sizes = names(len(shape)), names(len(shape)), {}, {}
        for dim, (size, (start, count, step)) in enumerate(zip(shape, region)):
            name = inner[dim]
            sizes[name] = count
            if region[dim].covers(size):
                continue
            is_part = not is_symbolic((size, start, count)) and count > 1 and size % count == start % count == 0
            if by_parts and is_part and step == 1:
                outer[dim] = f"({size // count} {name})"
                continue
            outer[dim] = f"n{dim}"
            follower, leader = (name, outer[dim]) if lands else (outer[dim], name)
            windows[follower] = Window(leader, start, step, lands=lands)
        form = outer, inner, {"windows": windows, "sizes": sizes}
        if not forms or outer != forms[0][0]:
            forms.append(form)
    return forms


def local_index(region: Region, outer: Block, inner: Block) -> tuple[Any, ...]:
    """Where this rank's block of the region lies in its block of the whole array."""
    index = []
    for dim, (start, _, step) in enumerate(region):
        if inner.shape[dim] == outer.shape[dim] and step > 0:
            index.append(slice(None))
            continue
        # In both forms of the rule the positions are evenly spaced, so the ends tell them all.
        (first, last), _ = outer.locate(dim, start + step * inner.ends(dim))
        stop = last + np.sign(step)
        index.append(slice(first, None if stop < 0 else stop, step) if inner.shape[dim] else slice(0))
    return (*index, ...)


def _draw_region(d: Draw, shape: Shape) -> Region:
    def steps(size: int) -> Steps:
        ends = sorted(d.integer(0, size) for _ in range(2))
        picked = range(size)[ends[0] : ends[1] + 1 : d.choice((1, 1, 2))][:: d.choice((1, 1, -1))]
        return d.choice((Steps(0, size), Steps(size // 2, size // 2), Steps(picked.start, len(picked), picked.step)))

    return tuple(steps(size) for size in shape)


def _slice_example(d: Draw) -> Example:
    x = d.floats(d.shape())
    return example(x, region=_draw_region(d, x.shape))


@op(
    lambda x, *, region: [Rule(spell([a], b), **facts) for a, b, facts in _region_dims(x, region, lands=False)],
    name="slice",
    linear=moves("x"),
    view=True,
    example=_slice_example,
)
def take_slice(x: Array, *, region: Region, at: Site) -> Array:
    return x[local_index(region, at.inputs[0], at.outputs[0])]


@take_slice.gradient
def _(dy: Tensor, x: Tensor, *, region: Region) -> Tensor:
    # Zeros of a routed tensor's shape would be written out for every expert.
    return unslice(dy, region=region, shape=x.shape) if x._is_routed else set_slice(np.zeros_like(x), dy, region=region)


def _set_slice_example(d: Draw) -> Example:
    (x,), attrs = _slice_example(d)
    return example(x, d.floats(tuple(steps.length for steps in attrs["region"])), **attrs)


def _landing(site: Site, *, region: Region) -> tuple[Any, ...]:
    return local_index(region, *site.inputs)


@op(
    lambda x, new, *, region: [Rule(spell([a, b], a), **more) for a, b, more in _region_dims(x, region, lands=True)],
    linear=moves("x + new"),
    lands=_landing,
    overwrites=((0, 0),),
    example=_set_slice_example,
)
def set_slice(x: Array, new: Array, *, region: Region, at: Site) -> Array:
    out = x.copy()
    out[local_index(region, *at.inputs)] = new
    return out


@set_slice.gradient
def _(dy: Tensor, x: Tensor, new: Tensor, *, region: Region) -> tuple[Tensor, Tensor]:
    return set_slice(dy, np.zeros_like(new), region=region), take_slice(dy, region=region)


def _unslice_rule(new: Shape, *, region: Region, shape: Shape) -> list[Rule]:
    forms = _region_dims(shape, region, lands=True)
    sizes = ({name: size for name, size in zip(a, shape) if name[0] != "("} for a, _, _ in forms)
    return [Rule(spell([b], a), sizes=own, windows=facts["windows"]) for (a, b, facts), own in zip(forms, sizes)]


def _unslice_example(d: Draw) -> Example:
    (x, new), attrs = _set_slice_example(d)
    return example(new, shape=x.shape, **attrs)


@op(_unslice_rule, linear="new", example=_unslice_example)
def unslice(new: Array, *, region: Region, shape: Shape, at: Site) -> Array:
    """Zeros, with `new` in the region: the transpose of a slice."""
    out = np.zeros(at.outputs[0].shape, new.dtype)
    out[local_index(region, at.outputs[0], at.inputs[0])] = new
    return out


unslice.gradient(lambda dy, new, *, region: take_slice(dy, region=region))


def _concatenate_rule(*xs: Shape, axis: int, drop: int, size: int) -> list[Rule]:
    dims, pieces = names(len(xs[0])), names(len(xs), "p")
    starts = itertools.accumulate((x[axis] for x in xs), initial=-drop)
    windows = {piece: Window(dims[axis], -start) for piece, start in zip(pieces, starts)}
    text = spell([replaced(dims, axis, piece) for piece in pieces], dims)
    rules = [Rule(text, windows=windows, sizes={dims[axis]: size})]
    if same(drop, 0) and all(same(x[axis] * len(xs), size) for x in xs):
        rules.insert(0, Rule(spell([dims] * len(xs), replaced(dims, axis, f"({len(xs)} {dims[axis]})"))))
    return rules


def _concatenate_example(d: Draw) -> Example:
    (x,), attrs = d.along_an_axis(drop=d.choice((0, 0, 1)))
    axis = attrs["axis"]
    other = d.floats((*x.shape[:axis], d.choice((x.shape[axis], d.size())), *x.shape[axis + 1 :]))
    return example(x, other, size=x.shape[axis] + other.shape[axis] - 2 * attrs["drop"], **attrs)


@op(_concatenate_rule, linear=moves("xs"), example=_concatenate_example)
def concatenate(*xs: Array, axis: int, size: int, drop: int = 0, at: Site) -> Array:
    """Joins the operands, and keeps `size` elements after the first `drop`, which is how `roll` wraps."""
    joined = np.concatenate(xs, axis)
    # On a rank the operands arrive already cut to their windows; whole ones are cut here.
    surplus = joined.shape[axis] != at.outputs[0].shape[axis]
    return joined.take(np.arange(drop, drop + size), axis) if surplus else joined


@concatenate.gradient
def _(dy: Tensor, *xs: Tensor, axis: int, size: int, drop: int) -> tuple[Tensor, ...]:
    gradients = []
    for x, start in zip(xs, itertools.accumulate((x.shape[axis] for x in xs), initial=-drop)):
        low = min(max(start, 0), size)
        count = max(min(start + x.shape[axis], size) - low, 0)
        piece = take_slice(dy, region=along(dy.shape, axis, low, count))
        if not same(count, x.shape[axis]):
            piece = set_slice(np.zeros_like(x), piece, region=along(x.shape, axis, low - start, count))
        gradients.append(piece)
    return tuple(gradients)


class Sliding(NamedTuple):
    """`length` windows of `width` taps along `axis`. Tap k of window i is at `start + step*i + dilation*k`."""

    axis: int
    length: int
    width: int
    start: int = 0
    step: int = 1
    dilation: int = 1

    def window(self, of: str, lands: bool) -> Window:
        return Window(of, self.start, self.step, (self.width - 1) * self.dilation + 1, lands)

    def taps(self, dense: Block, windows: Block) -> tuple[Array, Array]:
        """For each window and tap of a block of windows: its place in the dense block, and if it is there."""
        starts = self.start + self.step * windows.indices(self.axis)
        return dense.locate(self.axis, starts[:, None] + self.dilation * windows.indices(-1))


def _unfold_rule(x: Shape, *, sliding: Sliding) -> Rule:
    dims = names(len(x))
    text = spell([replaced(dims, sliding.axis, "n")], [*replaced(dims, sliding.axis, "m"), "k"])
    return Rule(text, sizes={"m": sliding.length, "k": sliding.width}, windows={"n": sliding.window("m", False)})


def _unfold_example(d: Draw) -> Example:
    (x,), attrs = d.along_an_axis()
    shifts = d.integer(-1, 1), d.integer(1, 2), d.integer(1, 2)
    return example(x, sliding=Sliding(attrs["axis"], d.size(), d.integer(1, 3), *shifts))


@op(_unfold_rule, linear="x", example=_unfold_example)
def unfold(x: Array, *, sliding: Sliding, at: Site) -> Array:
    """Sliding windows, with their taps as a new last dim. Taps past either end read zero."""
    places, held = sliding.taps(at.inputs[0], at.outputs[0])
    padded = np.insert(x, x.shape[sliding.axis], 0, sliding.axis)
    return np.moveaxis(padded.take(np.where(held, places, -1), sliding.axis), sliding.axis + 1, -1)


@unfold.gradient
def _(dy: Tensor, x: Tensor, *, sliding: Sliding) -> Tensor:
    return fold(dy, sliding=sliding, size=x.shape[sliding.axis])


def _fold_rule(x: Shape, *, sliding: Sliding, size: int) -> Rule:
    dims = names(len(x) - 1)
    text = spell([[*replaced(dims, sliding.axis, "m"), "k"]], replaced(dims, sliding.axis, "n"))
    return Rule(text, reduced="k", sizes={"n": size}, windows={"m": sliding.window("n", True)})


def _fold_example(d: Draw) -> Example:
    (x,), attrs = _unfold_example(d)
    return example(d.floats(unfold(x, **attrs).shape), size=x.shape[attrs["sliding"].axis], **attrs)


@op(_fold_rule, linear="x", precise=True, example=_fold_example)
def fold(x: Array, *, sliding: Sliding, size: int, at: Site) -> Array:
    """Adds each tap back where `unfold` read it."""
    places, held = sliding.taps(at.outputs[0], at.inputs[0])
    out = np.zeros(at.outputs[0].shape, x.dtype)
    dense, windows = np.moveaxis(out, sliding.axis, 0), np.moveaxis(x, sliding.axis, 0)
    for tap in range(x.shape[-1]):
        dense[places[held[:, tap], tap]] += windows[held[:, tap], ..., tap]
    return out


fold.gradient(lambda dy, x, *, sliding: unfold(dy, sliding=sliding))


def _moving_rule(x: Shape, *new: Shape, region: Region, axes: tuple[int, ...]) -> Rule:
    dims = names(len(x))
    inner = [f"m{dim}" if dim in axes else name for dim, name in enumerate(dims)]
    sizes = {inner[dim]: region[dim].length for dim in axes}
    if new:
        return Rule(spell([dims, inner], dims), sizes=sizes)
    return Rule(spell([dims], inner), reduced=[dims[dim] for dim in axes], whole=[*sizes], sizes=sizes)


def _moving_example(d: Draw, with_new: bool = False) -> Example:
    (x, new), attrs = _set_slice_example(d)
    axes = tuple(dim for dim, steps in enumerate(attrs["region"]) if not steps.covers(x.shape[dim]))
    return example(x, *[new] * with_new, axes=axes, **attrs)


def _overlap(region: Region, axes: tuple[int, ...], block: Block) -> tuple[Any, Any]:
    """The indices, in the block and in the region, of the elements that both have."""
    if any(len(block.dims[dim]) > 1 for dim in axes):
        pairs = []
        for dim, (start, length, step) in enumerate(region):
            places, held = block.locate(dim, start + step * np.arange(length))
            pairs.append((places[held], np.flatnonzero(held)) if dim in axes else (np.arange(block.shape[dim]),) * 2)
        return np.ix_(*(x for x, _ in pairs)), np.ix_(*(x for _, x in pairs))
    outer, inner = [slice(None)] * len(region), [slice(None)] * len(region)
    for dim in axes:
        (start, length, step), ((_, low, high),) = region[dim], block.dims[dim]
        near, far = (low, high) if step > 0 else (high - 1, low - 1)
        first, stop = (min(max(-((start - edge) // step), 0), length) for edge in (near, far))
        begin, end = start + step * first - low, start + step * stop - low
        outer[dim], inner[dim] = (
            slice(begin, end if end >= 0 else None, step) if stop > first else slice(0),
            slice(first, stop),
        )
    return (*outer, ...), (*inner, ...)


@op(_moving_rule, linear="x", view=True, example=_moving_example)
def dynamic_slice(x: Array, *, region: Region, axes: tuple[int, ...], at: Site) -> Array:
    """A slice along `axes` whose layouts do not depend on its bounds. A rank answers -0 for what it does not hold."""
    outer, inner = _overlap(region, axes, at.inputs[0])
    if (own := x[outer]).shape == at.outputs[0].shape:
        return own
    out = np.full(at.outputs[0].shape, neutral("sum", x.dtype))
    out[inner] = own
    return out


def update_held(x: Array, new: Array, region: Region, axes: tuple[int, ...], block: Block) -> Array:
    outer, inner = _overlap(region, axes, block)
    x[outer] = new[inner]
    return x


@op(_moving_rule, overwrites=((0, 0),), example=lambda d: _moving_example(d, with_new=True))
def dynamic_set_slice(x: Array, new: Array, *, region: Region, axes: tuple[int, ...], at: Site) -> Array:
    """The write to such a slice. Each rank takes from `new` what it holds."""
    return update_held(x.copy(), new, region, axes, at.inputs[0])
