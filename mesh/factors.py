"""How one dim is laid out: a product of factors, each split over some mesh axes or not."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.process_mesh import Axes, ProcessMesh

Span = tuple[int, int]


class Factor(NamedTuple):
    """`size` indices, cut by each of `axes` in turn into chunks of ceil size.

    `spans` replaces those chunks with one range per position along `axes`. Ranges may overlap and
    leave gaps, which is how an op asks for a halo.
    """

    size: int
    axes: Axes = ()
    spans: tuple[Span, ...] = ()


DimLayout = tuple[Factor, ...]


def size_of(dim: DimLayout) -> int:
    return math.prod(factor.size for factor in dim)


def axes_of(dim: DimLayout) -> Axes:
    return dim[0].axes if len(dim) == 1 else tuple(axis for factor in dim for axis in factor.axes)


def is_whole(dim: DimLayout) -> bool:
    return not (dim[0].axes or dim[0].spans if len(dim) == 1 else any(x.axes or x.spans for x in dim))


def bounds(factor: Factor, mesh: ProcessMesh, coords: Mapping[str, Any]) -> tuple[Any, Any]:
    """The range held at `coords`: integers for one rank, arrays for `mesh.all_coords`."""
    if factor.spans:
        spans = np.asarray(factor.spans)[mesh.position(coords, factor.axes)]
        return spans[..., 0], spans[..., 1]
    start, length = 0, factor.size
    for axis in factor.axes:
        chunk = -(-length // mesh[axis])
        offset = np.minimum(coords[axis] * chunk, length)
        start, length = start + offset, np.minimum(chunk, length - offset)
    return start, start + length


def chunk_spans(factor: Factor, mesh: ProcessMesh) -> tuple[Span, ...]:
    """The range of each position along the factor's axes."""
    grids = np.indices([mesh[axis] for axis in factor.axes])
    start, stop = bounds(factor, mesh, dict(zip(factor.axes, grids)))
    return tuple(zip(np.ravel(start).tolist(), np.ravel(stop).tolist()))


def longest(dim: DimLayout, mesh: ProcessMesh) -> int:
    """The length of the largest block."""
    total = 1
    for size, axes, spans in dim:
        for axis in axes:
            size = -(-size // mesh[axis])
        total *= max(stop - start for start, stop in spans) if spans else size
    return total


def latest_centre(dim: DimLayout, mesh: ProcessMesh) -> float:
    """The mean position, as a share of the dim, of a largest block that ends where the dim does."""
    centre = 0.5
    for factor in reversed(dim):
        centre = (factor.size - (longest((factor,), mesh) + 1) / 2 + centre) / max(factor.size, 1)
    return centre


def _merged(major: Factor, minor: Factor, mesh: ProcessMesh) -> Factor | None:
    """One factor that gives every rank the same indices as these two, if there is one."""
    if major.spans or minor.spans:
        return None
    lengths = {major.size}
    for axis in major.axes:
        count = mesh[axis]
        if any(-(-n * minor.size // count) != -(-n // count) * minor.size for n in lengths):
            return None
        lengths = {part for n in lengths if n for part in (-(-n // count), n % -(-n // count))}
    if minor.axes and max(lengths, default=0) > 1:
        return None
    return Factor(major.size * minor.size, major.axes + minor.axes)


@lru_cache(maxsize=1 << 16)
def canonical(dim: DimLayout, mesh: ProcessMesh) -> DimLayout:
    """The form with the fewest factors and no axis of size 1, so that equal layouts compare equal."""
    if size_of(dim) == 0:
        return (Factor(0, tuple(axis for axis in axes_of(dim) if mesh[axis] > 1)),)
    result: list[Factor] = []
    for size, axes, spans in dim:
        factor = Factor(size, tuple(axis for axis in axes if mesh[axis] > 1))
        if spans and spans != chunk_spans(factor, mesh):
            factor = factor._replace(spans=spans)
        if factor == Factor(1):
            continue
        while result and (merged := _merged(result[-1], factor, mesh)):
            factor = merged
            result.pop()
        result.append(factor)
    return tuple(result) or (Factor(1),)


def without(dim: DimLayout, axes: Iterable[str], mesh: ProcessMesh) -> DimLayout:
    gone = set(axes)
    kept = (Factor(f.size, tuple(a for a in f.axes if a not in gone)) if gone & {*f.axes} else f for f in dim)
    return canonical(tuple(kept), mesh)


def subdivided(dim: DimLayout, axes: Axes, mesh: ProcessMesh) -> DimLayout:
    """Cuts each block again, along the factor of which a rank holds the most."""
    index = max(range(len(dim)), key=lambda i: longest(dim[i : i + 1], mesh))
    factor = Factor(dim[index].size, dim[index].axes + axes)
    return canonical((*dim[:index], factor, *dim[index + 1 :]), mesh)


def _split(factor: Factor, major: int, mesh: ProcessMesh) -> tuple[Factor, Factor]:
    """`factor` as two, the first of size `major`. Trailing axes that straddle the cut are dropped."""
    minor = factor.size // major
    for kept in range(len(factor.axes), 0, -1):
        axes = factor.axes[:kept]
        for first in range(kept, -1, -1):
            pair = Factor(major, axes[:first]), Factor(minor, axes[first:])
            if _merged(*pair, mesh):
                return pair
    return Factor(major), Factor(minor)


@lru_cache(maxsize=1 << 16)
def cut(dim: DimLayout, sizes: Sequence[int], mesh: ProcessMesh) -> tuple[DimLayout, ...]:
    """The layout of each part when the dim is seen as a product of `sizes`.

    Axes whose blocks do not line up with the parts are left out.
    """
    if len(sizes) == 1:
        return (dim,)
    if not sizes or 0 in sizes or any(factor.spans for factor in dim):
        return tuple((Factor(size),) for size in sizes)
    pending, parts = list(dim), []
    for remaining in sizes[:-1]:
        part: list[Factor] = []
        while remaining > 1:
            factor = pending.pop(0)
            common = math.gcd(factor.size, remaining)
            if common == factor.size:
                part.append(factor)
                remaining //= common
            elif common > 1:
                pending[:0] = _split(factor, common, mesh)
            else:
                pending[0] = Factor(factor.size * pending[0].size)
        parts.append(canonical(tuple(part), mesh))
    return (*parts, canonical(tuple(pending), mesh))
