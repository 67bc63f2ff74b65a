"""The single hops between the layouts of a tensor, and lower bounds on their times, for all pairs at once.

Working out one hop takes a fraction of a millisecond, and a 3-D mesh has tens of thousands for each shape. So the
search starts from these bounds, which are mostly exact, and works out only the hops that it comes to use.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.cluster import Cluster, Link
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, axes_of, bounds, without
from spmd.mesh.overlap import common, held
from spmd.mesh.process_mesh import Axes, ProcessMesh


class _AlphaBeta(NamedTuple):
    """Seconds per message and per byte, indexed by a set of mesh axes as a bit mask."""

    latency: Array
    per_byte: Array

    def seconds(self, axes: Array, received: Array) -> Array:
        return (self.latency[axes] + received * self.per_byte[axes]) * (received > 0)


class _CollectiveCosts(NamedTuple):
    counts: Array
    ring: _AlphaBeta
    all_to_all: _AlphaBeta
    permute: _AlphaBeta
    exchange: _AlphaBeta
    # A reduce-scatter along one axis after another, by the bytes that it leaves on a rank.
    in_stages: _AlphaBeta
    all_reduce: _AlphaBeta


def _long_axes(mesh: ProcessMesh) -> Axes:
    return tuple(axis for axis in mesh.names if mesh[axis] > 1)


@lru_cache(maxsize=1 << 10)
def _mask(mesh: ProcessMesh, axes: Axes) -> int:
    return sum(1 << _long_axes(mesh).index(axis) for axis in axes)


@lru_cache(maxsize=8)
def _collective_costs(mesh: ProcessMesh, cluster: Cluster) -> _CollectiveCosts:
    # The bounds assume that more peers never make a message faster.
    names, cluster = _long_axes(mesh), dataclasses.replace(cluster, is_switched=True)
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
        stages = min(
            sum(
                cluster.ring_seconds(mesh, (axis,), size * mesh.count(order[:n]) * (mesh[axis] - 1))
                for n, axis in enumerate(order)
            )
            for order in itertools.permutations(axes)
        )
        gathering, summing = (cluster.ring_seconds(mesh, axes, size, x) for x in (False, True))
        return gathering, *(cluster.direct_seconds(size, *x) for x in direct), stages, summing

    large = 2.0**60
    latency, per_byte = (np.array([times(axes, size) for axes in groups]).T / max(size, 1) for size in (0, large))
    return _CollectiveCosts(np.array([mesh.count(axes) for axes in groups]), *map(_AlphaBeta, latency, per_byte))


@lru_cache(maxsize=8)
def _corners(mesh: ProcessMesh) -> Array:
    """The corners of the mesh stand for its ranks: whatever one of them lacks is a bound on what any lacks."""
    corners = tuple(slice(None, None, max(size - 1, 1)) for size in mesh.shape)
    return np.arange(mesh.size).reshape(mesh.shape)[corners].ravel()


@lru_cache(maxsize=1 << 10)
def _dim_tables(dims: tuple[DimLayout, ...], mesh: ProcessMesh) -> tuple[Array, Array, Array, Array]:
    """For each pair: the indices that corner ranks keep, the axes that move, whether any arrive, and if none need."""
    count, corners = len(dims), _corners(mesh)
    shared, inside = np.empty((count, count, 1 << len(_long_axes(mesh)))), np.empty((count, count), bool)
    # Most dims are one range for each rank. Others are compared pair by pair.
    plain = [number for number, dim in enumerate(dims) if len(dim) == 1]
    ranges = [[np.broadcast_to(x, mesh.shape) for x in bounds(dims[n][0], mesh, mesh.all_coords)] for n in plain]
    starts, stops = np.array(ranges).reshape(len(plain), 2, mesh.size).swapaxes(0, 1)
    low, high = starts[:, corners], stops[:, corners]
    shared[np.ix_(plain, plain)] = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low)).clip(0)
    for number, start, stop in zip(plain, starts, stops):
        inside[number, plain] = ((start <= starts) & (stops <= stop) | (starts >= stops)).all(1)
    for i, j in ((i, j) for i in range(count) if len(dims[i]) > 1 for j in range(count) if j >= i or j in plain):
        shared[i, j], inside[i, j], inside[j, i] = _compared(dims[i], dims[j], mesh)
        shared[j, i] = shared[i, j]
    orders, index = {dim: axes_of(dim) for dim in dims}, {dim: number for number, dim in enumerate(dims)}
    distinct = {order: number for number, order in enumerate(dict.fromkeys(orders.values()))}
    table = np.array([[_moving(mesh, old, new) for new in distinct] for old in distinct])
    moved, crossed = table[np.ix_(*[[distinct[order] for order in orders.values()]] * 2)].transpose(2, 0, 1)
    for dim, order in orders.items():
        for gathered in (x for size in range(len(order) + 1) for x in itertools.combinations(order, size)):
            if (rest := index.get(without(dim, gathered, mesh))) is not None:
                moved[index[dim], rest], crossed[index[dim], rest] = _mask(mesh, gathered), False
    return shared, moved, crossed > 0, inside


@lru_cache(maxsize=1 << 13)
def _compared(first: DimLayout, second: DimLayout, mesh: ProcessMesh) -> tuple[Array, bool, bool]:
    """What the corner ranks hold in both, and whether each lies within the other."""
    a, b = DistAttr(mesh, (first,)), DistAttr(mesh, (second,))
    both = np.asarray(common(a, b))
    return np.broadcast_to(both, mesh.shape).flat[_corners(mesh)], (both == held(b)).all(), (both == held(a)).all()


@lru_cache(maxsize=1 << 12)
def _moving(mesh: ProcessMesh, old: Axes, new: Axes) -> tuple[int, bool]:
    kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(old, new)))
    return _mask(mesh, old[kept:]), len(old) > kept < len(new)


def hop_bounds(layouts: Sequence[DistAttr], itemsize: float, cluster: Cluster) -> Array:
    """For layouts of one shape on one mesh: a bound on the seconds of one hop from each to each, if there is one."""
    mesh, count, device = layouts[0].mesh, len(layouts), cluster.device
    costs = _collective_costs(mesh, cluster)
    shared = np.full((count, count, len(costs.counts)), float(itemsize))
    moved, crossed, inside = (np.full((count, count), start) for start in (0, False, True))
    for column in zip(*(layout.dims for layout in layouts)):
        dims = tuple(sorted(set(column)))
        index = np.array([*map({dim: number for number, dim in enumerate(dims)}.get, column)])
        tables = [table.take(index, 0).take(index, 1) for table in _dim_tables(dims, mesh)]
        shared, moved, crossed, inside = shared * tables[0], moved | tables[1], crossed | tables[2], inside & tables[3]
    lacking = (shared[np.arange(count), np.arange(count)] - shared).max(-1)
    sizes = np.array([layout.largest_block * itemsize for layout in layouts], float)
    split, partial = (np.array([_mask(mesh, getattr(x, key)) for x in layouts]) for key in ("split_axes", "partial"))
    reductions, halo = np.array([x.reduction for x in layouts]), np.array([x.has_halo for x in layouts])
    kept = partial[:, None] & partial * (reductions[:, None] == reductions)
    pending, opened, stay = partial[:, None] & ~kept, partial & ~kept, moved & split

    sent = costs.exchange.seconds(moved, lacking)
    for cost, applies in (
        (costs.permute, (sizes[:, None] == sizes) | halo),
        (costs.all_to_all, (stay == moved) & ~crossed & ~halo),
        (costs.ring, (stay == 0) & ~crossed & ~halo),
    ):
        sent = np.where(applies, cost.seconds(moved, lacking), sent)
    copied = device.latency + (np.minimum(sizes[:, None], sizes) + sizes) / device.bandwidth
    others, reduces = costs.counts[pending] - 1, (pending > 0) & (opened == 0) & inside & ~halo
    scattered = costs.ring.seconds(pending, sizes * others)
    even = math.prod(layouts[0].shape) * itemsize / costs.counts[split]
    # Only uneven blocks are scattered in stages.
    scattered = np.where(sizes > even, np.minimum(scattered, costs.in_stages.seconds(pending, even)), scattered)
    hops = (
        ((pending | opened == 0) & ~np.eye(count, dtype=bool), np.where(inside, copied * ~halo, sent)),
        # A reduce-scatter, and an all-reduce.
        (reduces & (pending & split == pending), scattered),
        (
            reduces & inside.T & (split[:, None] == split),
            costs.all_reduce.seconds(pending, 2 * sizes * others / (others + 1)),
        ),
        # A split along an axis is already a partial along it, once the gaps are filled.
        ((pending == 0) & (opened > 0) & inside.T & (split == split[:, None] & ~opened) & ~halo, copied),
    )
    # A halo may leave gaps, so nothing else can be made from it.
    return np.select([applies & ~halo[:, None] for applies, _ in hops], [seconds for _, seconds in hops], np.inf)
