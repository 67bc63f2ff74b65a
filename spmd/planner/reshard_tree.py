"""How a value that was made in one layout reaches all the layouts in which it is read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, axes_of, chunk_spans
from spmd.mesh.overlap import contains
from spmd.mesh.reshard import plan_reshard

# Costs are in bytes received. These two only break ties: towards fewer collectives, then less local work.
PER_COLLECTIVE = 8.0
PER_LOCAL_BYTE = 1e-4
MANY_HALOS = 16


class ReshardTree(NamedTuple):
    """`sources` tells, for each layout, the one that it is resharded from."""

    sources: Mapping[DistAttr, DistAttr]
    cost: float
    communicates: bool


@lru_cache(maxsize=1 << 16)
def reshard_cost(source: DistAttr, target: DistAttr, itemsize: float) -> float:
    if source == target:
        return 0.0
    reshard = plan_reshard(source, target, itemsize)
    collectives = sum(not hop.is_local for hop in reshard.hops)
    return (reshard.received + PER_LOCAL_BYTE * target.largest_block) * itemsize + PER_COLLECTIVE * collectives


@lru_cache(maxsize=1 << 16)
def reshard_tree(made: DistAttr, needs: frozenset[DistAttr], itemsize: float) -> ReshardTree:
    """The largest blocks are fetched first, since smaller ones can often be cut from them."""
    options, covers = [], hulls(needs)
    # Holding each halo against every other would take time that grows with their square.
    are_many = sum(need.has_halo for need in needs) > MANY_HALOS
    for extra in [covers] if are_many or not covers else [(), covers]:
        sources: dict[DistAttr, DistAttr] = {}
        cost, held = 0.0, [made]
        for need in sorted({*needs, *extra} - {made}, key=lambda x: (-x.largest_block, str(x), repr(x.mesh))):
            copies = (x for x in held if not x.has_halo or _holds(x, need))
            sources[need] = min(copies, key=lambda copy: reshard_cost(copy, need, itemsize))
            cost += reshard_cost(sources[need], need, itemsize)
            if not (are_many and need.has_halo) or need in covers:
                held.append(need)
        moves = any(plan_reshard(source, need, itemsize).received for need, source in sources.items())
        options.append(ReshardTree(sources, cost, moves))
    return min(options, key=lambda option: option.cost)


def _holds(outer: DistAttr, inner: DistAttr) -> bool:
    return (outer.partial, outer.reduction) == (inner.partial, inner.reduction) and contains(outer, inner)


def hulls(needs: Iterable[DistAttr]) -> tuple[DistAttr, ...]:
    """For halos that differ only in their ranges, the one that covers them, so that each row travels once."""
    groups: dict[object, list[DistAttr]] = {}
    for need in sorted(needs, key=str):
        if need.has_halo:
            key = tuple(axes_of(dim) if len(dim) == 1 else dim for dim in need.dims)
            groups.setdefault((need.mesh, key, need.partial, need.reduction), []).append(need)

    def covering(dims: tuple[DimLayout, ...], like: DistAttr) -> DimLayout:
        if len(dims[0]) > 1:
            return dims[0]
        by_position = zip(*(chunk_spans(dim[0], like.mesh) for dim in dims))
        filled = ([span for span in spans if span[0] < span[1]] or [(0, 0)] for spans in by_position)
        hull = tuple((min(spans)[0], max(stop for _, stop in spans)) for spans in filled)
        return (Factor(dims[0][0].size, dims[0][0].axes, hull),)

    return tuple(
        DistAttr(x.mesh, tuple(covering(dims, x) for dims in zip(*(n.dims for n in group))), x.partial, x.reduction)
        for group in groups.values()
        if len(group) > 1
        for x in group[:1]
    )
