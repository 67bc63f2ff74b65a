"""The single hops between the layouts of a tensor, and lower bounds on their times, for all pairs at once.

Working out one hop takes a fraction of a millisecond, and a 3-D mesh has tens of thousands for each shape. So the
search starts from these bounds, which are mostly exact, and works out only the hops that it comes to use.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.cluster import Cluster, Link
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, axes_of, without
from spmd.mesh.overlap import common, held
from spmd.mesh.process_mesh import Axes, ProcessMesh

NONE, MOVE, REDUCE_SCATTER, ALL_REDUCE, TO_PARTIAL = range(5)


class _Tariff(NamedTuple):
    """Seconds per message and per byte, indexed by a set of mesh axes as a bit mask."""

    latency: Array
    per_byte: Array

    def seconds(self, axes: Array, received: Array) -> Array:
        return (self.latency[axes] + received * self.per_byte[axes]) * (received > 0)


class _Tariffs(NamedTuple):
    counts: Array
    ring: _Tariff
    all_to_all: _Tariff
    permute: _Tariff
    exchange: _Tariff


def _long_axes(mesh: ProcessMesh) -> Axes:
    return tuple(axis for axis in mesh.names if mesh[axis] > 1)


def _mask(mesh: ProcessMesh, axes: Iterable[str]) -> int:
    return sum(1 << _long_axes(mesh).index(axis) for axis in axes)


@lru_cache(maxsize=8)
def _tariffs(mesh: ProcessMesh, cluster: Cluster) -> _Tariffs:
    names = _long_axes(mesh)
    if cluster.neighbours(mesh, names) < mesh.size:
        # The bounds assume that leaving a node never makes a message faster.
        links = cluster.within_node, cluster.between_nodes
        best = Link(min(link.latency for link in links), max(link.bandwidth for link in links))
        cluster = dataclasses.replace(cluster, within_node=best)
    masks = range(1 << len(names))
    groups = [tuple(axis for bit, axis in enumerate(names) if mask >> bit & 1) for mask in masks]

    def times(axes: Axes, size: float) -> tuple[float, ...]:
        others = mesh.count(axes) - 1
        far = (others + 1 - cluster.neighbours(mesh, axes)) / max(others, 1)
        direct = ((others, far), (1, float(far > 0)), (others, float(far > 0)))
        return cluster.ring_seconds(mesh, axes, size), *(cluster.direct_seconds(size, *x) for x in direct)

    large = 2.0**60
    latency, per_byte = (np.array([times(axes, size) for axes in groups]).T / max(size, 1) for size in (0, large))
    return _Tariffs(np.array([mesh.count(axes) for axes in groups]), *map(_Tariff, latency, per_byte))


def _at_corners(counts: Any, mesh: ProcessMesh) -> Array:
    """The corners of the mesh stand for its ranks: whatever one of them lacks is a bound on what any lacks."""
    corners = tuple(slice(None, None, max(size - 1, 1)) for size in mesh.shape)
    return np.broadcast_to(counts, mesh.shape)[corners].ravel().astype(float)


@lru_cache(maxsize=1 << 10)
def _dim_tables(dims: tuple[DimLayout, ...], mesh: ProcessMesh) -> tuple[Array, Array, Array, Array]:
    """For each pair: the indices that corner ranks keep, the axes that move, whether any arrive, and if none need."""
    alone, count = [DistAttr(mesh, (dim,)) for dim in dims], len(dims)
    shared = np.empty((count, count, 1 << len(_long_axes(mesh))))
    moved, crossed, inside = (np.zeros((count, count), dtype) for dtype in (int, bool, bool))
    for i, j in itertools.combinations_with_replacement(range(count), 2):
        both = common(alone[i], alone[j])
        shared[i, j] = shared[j, i] = _at_corners(both, mesh)
        for a, b in ((i, j), (j, i)):
            old, new = axes_of(dims[a]), axes_of(dims[b])
            inside[a, b] = np.all(both == held(alone[b]))
            kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(old, new)))
            moved[a, b], crossed[a, b] = _mask(mesh, old[kept:]), len(old) > kept < len(new)
            if without(dims[a], gathered := {*old} - {*new}, mesh) == dims[b]:
                moved[a, b], crossed[a, b] = _mask(mesh, gathered), False
    return shared, moved, crossed, inside


def hop_floors(layouts: Sequence[DistAttr], itemsize: int, cluster: Cluster) -> tuple[Array, Array]:
    """For layouts of one shape on one mesh: the kind of hop from each to each, and a bound on its seconds."""
    mesh, count, device = layouts[0].mesh, len(layouts), cluster.device
    tariffs = _tariffs(mesh, cluster)
    shared = np.full((count, count, len(tariffs.counts)), float(itemsize))
    moved, crossed, inside = (np.full((count, count), start) for start in (0, False, True))
    for column in zip(*(layout.dims for layout in layouts)):
        dims = tuple(sorted(set(column)))
        index = np.array([dims.index(dim) for dim in column])
        tables = [table[index][:, index] for table in _dim_tables(dims, mesh)]
        shared, moved, crossed, inside = shared * tables[0], moved | tables[1], crossed | tables[2], inside & tables[3]
    lacking = (shared[np.arange(count), np.arange(count)] - shared).max(-1)
    sizes = np.array([layout.largest_block * itemsize for layout in layouts], float)
    split, partial = (np.array([_mask(mesh, getattr(x, key)) for x in layouts]) for key in ("split_axes", "partial"))
    reductions, halo = np.array([x.reduction for x in layouts]), np.array([x.has_halo for x in layouts])
    kept = partial[:, None] & partial * (reductions[:, None] == reductions)
    pending, opened, stay = partial[:, None] & ~kept, partial & ~kept, moved & split

    sent = tariffs.exchange.seconds(moved, lacking)
    for tariff, applies in (
        (tariffs.permute, (sizes[:, None] == sizes) | halo),
        (tariffs.all_to_all, (stay == moved) & ~crossed & ~halo),
        (tariffs.ring, (stay == 0) & ~crossed & ~halo),
    ):
        sent = np.where(applies, tariff.seconds(moved, lacking), sent)
    copied = device.latency + (np.minimum(sizes[:, None], sizes) + sizes) / device.bandwidth
    others, reduces = tariffs.counts[pending] - 1, (pending > 0) & (opened == 0) & inside & ~halo
    hops = {
        MOVE: ((pending | opened == 0) & ~np.eye(count, dtype=bool), np.where(inside, copied * ~halo, sent)),
        REDUCE_SCATTER: (reduces & (pending & split == pending), tariffs.ring.seconds(pending, sizes * others)),
        ALL_REDUCE: (
            reduces & inside.T & (split[:, None] == split),
            2 * tariffs.ring.seconds(pending, sizes * others / (others + 1)),
        ),
        # A split along an axis is already a partial along it, once the gaps are filled.
        TO_PARTIAL: ((pending == 0) & (opened > 0) & inside.T & (split == split[:, None] & ~opened) & ~halo, copied),
    }
    # A halo may leave gaps, so nothing else can be made from it.
    cases = [applies & ~halo[:, None] for applies, _ in hops.values()]
    return np.select(cases, list(hops), NONE), np.select(cases, [seconds for _, seconds in hops.values()], np.inf)
