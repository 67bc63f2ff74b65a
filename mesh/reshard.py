"""Chooses the hops from one layout to another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.cluster import ONE_HOST, Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import axes_of, longest, subdivided
from spmd.mesh.hops import Hop, all_reduce, move, reduce_scatter
from spmd.mesh.overlap import contains
from spmd.mesh.process_mesh import Axes, ProcessMesh

Hops = tuple[Hop, ...]

MOST_AXES_REORDERED = 3


@dataclass(frozen=True)
class Reshard:
    """`received` is the most elements that any rank receives over all the hops."""

    hops: Hops
    received: int
    seconds: float


@lru_cache(maxsize=1 << 15)
def plan_reshard(source: DistAttr, target: DistAttr, itemsize: float, cluster: Cluster = ONE_HOST) -> Reshard:
    if source.shape != target.shape:
        raise Error(f"Cannot reshard shape {source.shape} to {target.shape}. A reshard keeps the shape.")
    if source.has_halo and not contains(source, target):
        raise Error(f"The ranges of {source} may leave gaps, so only an op's operand can be laid out so.")
    options = (
        Reshard(hops, most_received([(hop, 1) for hop in hops]), sum(h.seconds(itemsize, cluster) for h in hops))
        for hops in _ways(source, target, cluster)
    )
    # Rounding keeps the last bit of a float from choosing between equal times.
    return min(options, key=lambda way: (float(f"{way.seconds:.9e}"), way.received, len(way.hops)))


def most_received(weighted: list[tuple[Hop, float]]) -> int:
    """The largest sum, over ranks, of what a rank receives in each hop times that hop's weight."""
    totals: dict[ProcessMesh, Any] = {}
    for hop, weight in weighted:
        totals[hop.target.mesh] = totals.get(hop.target.mesh, 0) + hop.received * weight
    if len(totals) <= 1:
        return int(np.max(next(iter(totals.values()), 0)))
    by_rank = np.zeros(max(mesh.grid.max() for mesh in totals) + 1)
    for mesh, counts in totals.items():
        by_rank[mesh.grid] += counts
    return int(by_rank.max())


def _ways(source: DistAttr, target: DistAttr, cluster: Cluster) -> Iterator[Hops]:
    """Reduce what must be reduced, then move, then become partial where the target newly is."""
    comparable = source.mesh == target.mesh and source.reduction == target.reduction
    kept = tuple(axis for axis in source.partial if comparable and axis in target.partial)
    for goal in _before_partial(source, target, kept):
        last = (Hop("to_partial", goal, target),) if goal != target else ()
        for hops in _reductions(source, goal, kept):
            reached = hops[-1].target if hops else source
            yield hops + ((move(reached, goal, cluster),) if reached != goal else ()) + last


def _before_partial(source: DistAttr, target: DistAttr, kept: Axes) -> Iterator[DistAttr]:
    """Layouts from which the target is a local step: a split along an axis is also a partial along it."""
    plain = target.with_partial(kept)
    yield plain
    fresh = tuple(axis for axis in target.partial if axis not in kept and axis in source.split_axes)
    if fresh and source.mesh == target.mesh and not target.has_halo:
        yield _refined(plain, source, fresh)


def _refined(layout: DistAttr, model: DistAttr, axes: Axes) -> DistAttr:
    """`layout` with its blocks cut further along `axes`, each on the dim where `model` has it."""
    mesh, dims = layout.mesh, list(layout.dims)
    partial = tuple(axis for axis in layout.partial if axis not in axes)
    for index, wanted in enumerate(model.dims):
        extra = tuple(axis for axis in axes_of(wanted) if axis in axes)
        if not extra:
            continue
        same_axes = {*axes_of(wanted)} == {*axes_of(dims[index]), *extra}
        fits = same_axes and contains(DistAttr(mesh, (dims[index],)), DistAttr(mesh, (wanted,)))
        fits = fits and not any(factor.spans for factor in wanted)
        dims[index] = wanted if fits else subdivided(dims[index], extra, mesh)
    return DistAttr(mesh, tuple(dims), partial, layout.reduction)


def scattered(layout: DistAttr, axes: Axes) -> DistAttr:
    """`layout` with each of `axes` put where it leaves the smallest blocks."""
    mesh, dims = layout.mesh, list(layout.dims)
    for axis in axes:
        cuts = [subdivided(dim, (axis,), mesh) for dim in dims]
        index = min(range(len(dims)), key=lambda i: longest(cuts[i], mesh) / max(1, longest(dims[i], mesh)))
        dims[index] = cuts[index]
    return DistAttr(mesh, tuple(dims), tuple(a for a in layout.partial if a not in axes), layout.reduction)


def _reductions(source: DistAttr, goal: DistAttr, kept: Axes) -> Iterator[Hops]:
    """Ways to finish the pending reductions, on blocks as small and as near to the goal as may be."""
    pending = tuple(axis for axis in source.partial if axis not in kept)
    if not pending:
        yield ()
        return
    new: Axes = ()
    if source.mesh == goal.mesh:
        new = tuple(axis for axis in goal.split_axes if axis not in source.split_axes)
    near = _refined(source, goal, new) if new else source
    yield _reduce_to(source, near, kept)
    if len(pending) > 1 and near.largest_block * near.mesh.count(near.split_axes) > math.prod(near.shape):
        # The rank with the largest uneven block would receive it from everyone; stages share that load.
        orders = itertools.permutations(pending) if len(pending) <= MOST_AXES_REORDERED else [pending]
        yield from (_axis_by_axis(source, goal, new, order) for order in orders)
    if contains(near, goal) and not goal.has_halo:
        return
    rest = tuple(axis for axis in pending if axis not in new)
    if source.dims:
        middles = (scattered(near, rest), scattered(source, new + rest))
        yield from (_reduce_to(source, middle, kept) for middle in dict.fromkeys(middles) if middle != near)
    if near != source:
        yield _reduce_to(source, source, kept)


def _axis_by_axis(source: DistAttr, goal: DistAttr, new: Axes, order: Axes) -> Hops:
    hops: Hops = ()
    sliced = tuple(axis for axis in new if axis not in order)
    for axis in order:
        layout = hops[-1].target if hops else source
        middle = _refined(layout, goal, sliced * (not hops) + (axis,) * (axis in new))
        hops += _reduce_to(layout, middle, tuple(other for other in layout.partial if other != axis))
    return hops


def _reduce_to(source: DistAttr, middle: DistAttr, kept: Axes) -> Hops:
    """Scatters along the partial axes that split `middle`, and all-reduces along the others."""
    hops = []
    if middle.partial != source.partial:
        hops.append(reduce_scatter(source, middle))
    elif middle != source:
        hops.append(Hop("slice", source, middle))
    if rest := tuple(axis for axis in middle.partial if axis not in kept):
        hops.append(all_reduce(middle, rest))
    return tuple(hops)
