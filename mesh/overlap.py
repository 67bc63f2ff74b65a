"""How much of its target block each rank already holds, for all ranks at once."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, bounds, canonical, cut, is_whole, longest, size_of
from spmd.mesh.process_mesh import Ints, ProcessMesh

# Counts are integers, or arrays that broadcast to the mesh's shape.
Counts = Any


@lru_cache(maxsize=1 << 10)
def _bounds(factor: Factor, mesh: ProcessMesh) -> tuple[Counts, Counts]:
    return bounds(factor, mesh, mesh.all_coords)


def _length(dim: DimLayout, mesh: ProcessMesh) -> Counts:
    """One integer where all blocks are alike, which keeps later products small."""
    if not any(f.spans or f.size % mesh.count(f.axes) for f in dim):
        return longest(dim, mesh)
    return math.prod(stop - start for start, stop in (_bounds(factor, mesh) for factor in dim))


def held(layout: DistAttr) -> Counts:
    """The size of each rank's block."""
    return math.prod(_length(dim, layout.mesh) for dim in layout.dims)


def _count_below(limit: Ints, dim: DimLayout, mesh: ProcessMesh) -> Ints:
    """How many of a rank's indices are less than `limit`."""
    start, stop = _bounds(dim[0], mesh)
    if len(dim) == 1:
        return np.minimum(np.maximum(limit, start), stop) - start
    digit, rest = np.divmod(limit, size_of(dim[1:]))
    before = (np.minimum(np.maximum(digit, start), stop) - start) * _length(dim[1:], mesh)
    return before + ((digit >= start) & (digit < stop)) * _count_below(rest, dim[1:], mesh)


def _outer(dim: DimLayout) -> DimLayout:
    """The factors before the last split one: each index of theirs starts a run."""
    return dim[: max(i for i, factor in enumerate(dim) if not is_whole((factor,)))]


def _common_by_runs(first: DimLayout, second: DimLayout, mesh: ProcessMesh) -> Counts:
    outer = _outer(first)
    starts = np.zeros((1,) * (len(mesh.shape) + 1), np.int64)
    # Uneven blocks have fewer runs than the longest; `real` marks those that exist.
    real: Counts = True
    for factor in outer:
        start, stop = _bounds(factor, mesh)
        digit = start + np.arange(longest((factor,), mesh)).reshape(-1, *[1] * len(mesh.shape))
        starts, real = np.broadcast_arrays(starts[:, None] * factor.size + digit, real & (digit < stop))
        starts, real = starts.reshape(-1, *starts.shape[2:]), real.reshape(-1, 1, *real.shape[2:])
    last, inner = first[len(outer)], size_of(first[len(outer) + 1 :])
    low, high = (_count_below((starts * last.size + x) * inner, second, mesh) for x in _bounds(last, mesh))
    return ((high - low) * (real[:, 0] if outer else 1)).sum(axis=0)


def _common(first: DimLayout, second: DimLayout, mesh: ProcessMesh) -> Counts:
    if first == second or is_whole(second):
        return _length(first, mesh)
    if is_whole(first):
        return _length(second, mesh)
    if len(first) == len(second) == 1:
        (a, b), (c, d) = _bounds(first[0], mesh), _bounds(second[0], mesh)
        return np.maximum(np.minimum(b, d) - np.maximum(a, c), 0)
    for one, other in ((first, second), (second, first)):
        for at in range(1, len(one)):
            major, minor = cut(other, (size_of(one[:at]), size_of(one[at:])), mesh)
            if canonical(major + minor, mesh) == other and size_of(major) > 1 < size_of(minor):
                return _common(one[:at], major, mesh) * _common(one[at:], minor, mesh)
    few, many = sorted((first, second), key=lambda dim: longest(_outer(dim), mesh))
    return _common_by_runs(few, many, mesh)


def common(source: DistAttr, target: DistAttr) -> Counts:
    """The elements that lie in both of a rank's blocks, for each rank of the target's mesh."""
    if source.mesh == target.mesh:
        counts = [_common(a, b, source.mesh) for a, b in zip(source.dims, target.dims)]
        return math.prod(sorted(counts, key=np.size))
    shared = np.zeros(target.mesh.size, np.int64)
    for position in np.flatnonzero(np.isin(target.mesh.grid, source.mesh.grid)).tolist():
        rank = target.mesh.ranks[position]
        old, new = source.block(rank), target.block(rank)
        shared[position] = math.prod(old.locate(d, new.indices(d))[1].sum() for d in range(len(old.dims)))
    return shared.reshape(target.mesh.shape)


def missing(source: DistAttr, target: DistAttr) -> Counts:
    """What each rank must receive. Its maximum is the lower bound of a reshard without partials."""
    return held(target) - common(source, target)


def contains(outer: DistAttr, inner: DistAttr) -> bool:
    """Whether every rank's `inner` block lies within its `outer` block."""
    if outer.mesh != inner.mesh or outer.largest_block < inner.largest_block:
        return False
    return outer.dims == inner.dims or not np.any(missing(outer, inner))
