"""Reductions and running sums. Along a split dim, ranks exchange summaries and never the dim."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.reductions import REDUCTIONS, accumulator, identity, neutral
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Op, Site, op
from spmd.rules.ops.creation import positions
from spmd.rules.ops.indexing import scatter_along_axis, whole_along
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule, names, replaced, spell
from spmd.rules.strategies import run_edges

Axis = tuple[int, ...]


def _reduce_example(d: Draw) -> Example:
    x = d.floats(d.shape())
    return example(x, axis=d.axes(x.ndim), keepdims=d.choice((False, True)))


def _reduction(kind: str) -> Op:
    def rule(x: Shape, *, axis: Axis, keepdims: bool) -> Rule:
        dims = names(len(x))
        kept = ["1" if dim in axis else name for dim, name in enumerate(dims) if keepdims or dim not in axis]
        return Rule(spell([dims], kept), reduced=[dims[dim] for dim in axis], reduction=kind)

    def kernel(x: Array, *, axis: Axis, keepdims: bool = False) -> Array:
        return REDUCTIONS[kind].reduce(x, axis, x.dtype, keepdims=keepdims, initial=identity(kind, x.dtype))

    return op(rule, name=kind, linear={kind: "x"}, precise=True, reduces=kind, example=_reduce_example)(kernel)


REDUCE = {kind: _reduction(kind) for kind in REDUCTIONS}


def _spread(y: Tensor, x: Tensor, axis: Axis) -> Tensor:
    """A reduction's result, shaped to broadcast against its operand."""
    return y.reshape([1 if dim in axis else size for dim, size in enumerate(x.shape)])


REDUCE["sum"].gradient(lambda dy, x, *, axis: np.broadcast_to(_spread(dy, x, axis), x.shape))


@REDUCE["max"].gradient
@REDUCE["min"].gradient
def _shared_by_ties(dy: Tensor, x: Tensor, *, out: Tensor, axis: Axis) -> Tensor:
    chosen = (x == _spread(out, x, axis)).astype(accumulator(x.dtype))
    return chosen * (_spread(dy, x, axis) / chosen.sum(axis, keepdims=True))


@REDUCE["prod"].gradient
def _product_of_the_others(dy: Tensor, x: Tensor, *, axis: Axis) -> Tensor:
    def no_other_is(kind: Tensor) -> Tensor:
        return kind.sum(axis, keepdims=True) == kind

    safe = np.where(x == 0, 1, x).astype(accumulator(x.dtype))
    others = safe.prod(axis, keepdims=True) / safe
    with_a_zero = np.where((x == 0) | no_other_is(~np.isfinite(x)), 0, others * 0)
    return _spread(dy, x, axis) * np.where(no_other_is(x == 0), others, with_a_zero)


@op(
    Rule("... -> 1", reduced="..."),
    dtypes=accumulator,
    precise=True,
)
def squared_l2_norm(x: Array) -> Array:
    """The sum of all squares, as shape [1]."""
    return np.square(x).sum().reshape(1)


squared_l2_norm.gradient(lambda dy, x: 2 * dy.reshape(()) * x)


@op(
    Rule("1, ... -> 1", whole="..."),
    precise=True,
    example=lambda d: example(d.floats((1,)), d.floats(d.shape())),
)
def add_squares(total: Array, x: Array) -> Array:
    """One term more of a global norm. It is put into a plan after its layouts are chosen."""
    return total + squared_l2_norm.kernel(x)


def _arg_extreme(name: str, find: Any, extreme: Any) -> Op:
    def rule(x: Shape, *, axis: int) -> Rule:
        return Rule(spell([names(len(x))], replaced(names(len(x)), axis)), staged=[names(len(x))[axis]])

    def with_ties(d: Draw) -> Example:
        (x,), attrs = d.along_an_axis()
        return example(x.round(), **attrs)

    def stages(x: Tensor, *, axis: int) -> Tensor:
        found = (x == extreme(x, axis, keepdims=True)) | (x != x)
        return np.where(found, positions(x.shape, axis), x.shape[axis]).min(axis)

    declare = op(rule, name=name, dtypes=lambda x: np.intp, example=with_ties)
    declared = declare(lambda x, *, axis: find(x, axis))
    declared.decomposition(stages)
    return declared


argmax, argmin = _arg_extreme("argmax", np.argmax, np.max), _arg_extreme("argmin", np.argmin, np.min)


def staged_along(x: Shape, *more: Shape, axis: int) -> Rule:
    """The rule of an op that keeps its operands' shape and works along `axis`."""
    dims = names(len(x))
    return Rule(spell([dims] * (1 + len(more)), dims), staged=[dims[axis]])


def _running_sum(x: Array, axis: int, reverse: bool) -> Array:
    return np.flip(np.flip(x, axis).cumsum(axis, x.dtype), axis) if reverse else x.cumsum(axis, x.dtype)


@op(staged_along, linear="x", precise=True, example=lambda d: d.along_an_axis(reverse=d.choice((False, True))))
def cumsum(x: Array, *, axis: int, reverse: bool = False) -> Array:
    return _running_sum(x, axis, reverse)


cumsum.gradient(lambda dy, x, *, axis, reverse: cumsum(dy, axis=axis, reverse=not reverse))


@cumsum.decomposition
def _(x: Tensor, *, axis: int, reverse: bool, layouts: tuple[DistAttr, ...]) -> Tensor:
    edges = run_edges(layouts[0].dims[axis], layouts[0].mesh) or (0,)
    return segment_cumsum(x, segment_totals(x, axis=axis, edges=edges), axis=axis, edges=edges, reverse=reverse)


def segments(block: Block, axis: int, edges: tuple[int, ...]) -> list[tuple[int, Any]]:
    """The number of each segment that the block touches, and the local index of its elements."""
    cuts = np.searchsorted(block.indices(axis), [*edges, block.global_shape[axis]]).tolist()
    pairs = enumerate(itertools.pairwise(cuts))
    return [(number, (*[slice(None)] * axis, slice(a, b))) for number, (a, b) in pairs if b > a]


def _totals_rule(x: Shape, *, axis: int, edges: tuple[int, ...]) -> Rule:
    dims = names(len(x))
    return Rule(spell([dims], replaced(dims, axis, str(len(edges)))), reduced=[dims[axis]])


def _totals_example(d: Draw) -> Example:
    (x,), attrs = d.along_an_axis()
    return example(x, edges=tuple(range(0, x.shape[attrs["axis"]], d.integer(1, 3))), **attrs)


@op(_totals_rule, linear="x", precise=True, example=_totals_example)
def segment_totals(x: Array, *, axis: int, edges: tuple[int, ...], at: Site) -> Array:
    """The sum of each segment along `axis`. Segments start at `edges`."""
    out = np.full(at.outputs[0].shape, nothing := neutral("sum", x.dtype))
    for number, index in segments(at.inputs[0], axis, edges):
        out[(*index[:-1], number)] = x[index].sum(axis, x.dtype, initial=nothing)
    return out


def _segment_cumsum_rule(x: Shape, totals: Shape, *, axis: int, edges: tuple[int, ...]) -> Rule:
    dims = names(len(x))
    return Rule(spell([dims, replaced(dims, axis, str(len(edges)))], dims), aligned={dims[axis]: edges})


def _segment_cumsum_example(d: Draw) -> Example:
    (x,), attrs = _totals_example(d)
    return example(x, segment_totals(x, **attrs), reverse=d.choice((False, True)), **attrs)


@op(_segment_cumsum_rule, linear="x + totals", precise=True, example=_segment_cumsum_example)
def segment_cumsum(x: Array, totals: Array, *, axis: int, edges: tuple[int, ...], reverse: bool, at: Site) -> Array:
    """A running sum within each segment, on top of the totals of the segments before it."""
    out, running = x.copy(), _running_sum(totals, axis, reverse)
    first = (*[slice(None)] * axis, slice(-1, None) if reverse else slice(1))
    for number, index in segments(at.inputs[0], axis, edges):
        if 0 <= (previous := number + (1 if reverse else -1)) < len(edges):
            out[index][first] += running.take([previous], axis)
        out[index] = _running_sum(out[index], axis, reverse)
    return out


@op(whole_along, example=lambda d: d.along_an_axis(kind=d.choice(("prod", "max", "min"))))
def accumulate(x: Array, *, axis: int, kind: str) -> Array:
    """A running product, maximum or minimum."""
    return REDUCTIONS[kind].accumulate(x, axis, x.dtype)


@accumulate.gradient
def _(dy: Tensor, x: Tensor, *, out: Tensor, axis: int, kind: str) -> Tensor:
    if kind != "prod":
        latest = accumulate(np.where((x == out) | (x != x), positions(x.shape, axis), 0), axis=axis, kind="max")
        return scatter_along_axis(dy, latest, axis=axis, size=x.shape[axis])
    # The first zero has the product of the others for its slope, and what follows it has none.
    zeros = cumsum((x == 0).astype(np.int64), axis=axis)
    is_first = (x == 0) & (zeros == 1)
    others = accumulate(np.where(is_first, 1, x), axis=axis, kind=kind)
    before = cumsum(dy * out, axis=axis, reverse=True) / np.where(x == 0, 1, x)
    return np.where(zeros == 0, before, np.where(is_first, cumsum(dy * others, axis=axis, reverse=True), 0))


def _histogram_rule(x: Shape, edges: Shape, *weights: Shape) -> Rule:
    dims = names(len(x))
    text = spell([dims, ["e"], *[dims] * len(weights)], ["b"])
    return Rule(text, reduced=dims, whole="b", sizes={"b": edges[0] - 1})


def _histogram_example(d: Draw) -> Example:
    x, edges = d.floats(d.shape()), np.linspace(-1, 1, d.integer(2, 5))
    return example(x, edges, *[d.floats(x.shape)] * d.integer(0, 1), is_even=d.choice((False, True)))


@op(_histogram_rule, dtypes=lambda x, edges, *weights: weights[0] if weights else np.intp, example=_histogram_example)
def histogram(x: Array, edges: Array, *weights: Array, is_even: bool, limits: Any = None) -> Array:
    """Even bins are found by arithmetic, from the `limits` that were given or else from the edges."""
    bins, ends = (len(edges) - 1, limits or (edges[0], edges[-1])) if is_even else (edges, None)
    return np.histogram(x, bins, ends, weights=weights[0] if weights else None)[0]


@op("..., () -> ...", example=lambda d: example(d.floats(d.shape()), np.array(True)))
def unless_empty(x: Array, has_elements: Array) -> Array:
    """A copy of an extreme of the elements that a mask selects, which fails if there are none."""
    if not has_elements:
        raise Error("The mask selects no element, so there is no maximum or minimum. Pass initial.")
    return x.copy()


unless_empty.gradient(lambda dy, x, has_elements: (dy, None))
