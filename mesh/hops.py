"""The single steps that a reshard is made of: what each is called, moves and costs."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import axes_of, longest, without
from spmd.mesh.overlap import Counts, contains, held, missing
from spmd.mesh.process_mesh import Axes

LOCAL_KINDS = ("slice", "to_partial")
SEND, BROADCAST = "send", "broadcast"


@dataclass(frozen=True)
class Hop:
    """One collective, or one local copy.

    `received` counts elements for each rank of the target's mesh. Where several ranks hold a box,
    receivers spread their requests along the `spread` axes. Unless it `keeps` them, the elements that a rank already
    has are left out of its target block.
    """

    kind: str
    source: DistAttr
    target: DistAttr
    axes: Axes = ()
    spread: Axes = ()
    received: Counts = field(default=0, compare=False, repr=False)
    keeps: bool = True

    @property
    def is_local(self) -> bool:
        return self.kind in LOCAL_KINDS

    def seconds(self, itemsize: float, cluster: Cluster) -> float:
        if self.is_local:
            return 0.0
        mesh, received = self.source.mesh, int(np.max(self.received)) * itemsize
        if self.kind in ("all_gather", "reduce_scatter", "all_reduce"):
            return cluster.ring_seconds(mesh, self.axes, received, self.kind == "all_reduce")
        if self.kind in (SEND, BROADCAST):
            old, new = (m.grid // cluster.ranks_per_node for m in (mesh, self.target.mesh))
            is_far = (old != new).any() if self.kind == SEND else new.min() != new.max()
            return cluster.direct_seconds(received, max(1, self.target.mesh.size // mesh.size - 1), float(is_far))
        count = mesh.count(self.axes)
        senders = max(1, count - 1) if self.kind != "permute" else 1
        if mesh != self.target.mesh:
            old, new = (m.grid // cluster.ranks_per_node for m in (mesh, self.target.mesh))
            return cluster.direct_seconds(received, senders, float(not np.isin(new, old).all()))
        far = (count - cluster.neighbours(mesh, self.axes)) / max(1, count - 1)
        return cluster.direct_seconds(received, senders, far if self.kind == "all_to_all" else float(far > 0))


def all_reduce(layout: DistAttr, axes: Axes) -> Hop:
    """Counted as a ring: each rank receives all but one chunk, twice."""
    size, count = held(layout), layout.mesh.count(axes)
    target = layout.with_partial(axis for axis in layout.partial if axis not in axes)
    return Hop("all_reduce", layout, target, axes, received=2 * size - 2 * size // count)


def reduce_scatter(source: DistAttr, target: DistAttr) -> Hop:
    """Each target block lies within the source block. Only target blocks travel, so it slices first."""
    axes = tuple(axis for axis in source.partial if axis not in target.partial)
    return Hop("reduce_scatter", source, target, axes, received=held(target) * (source.mesh.count(axes) - 1))


def send(source: DistAttr, target: DistAttr, axis: str) -> Hop:
    """Each rank's block, partial or not, goes to its peer along `axis`: in one other stage, or in all of them."""
    kind = SEND if source.mesh.size == target.mesh.size else BROADCAST
    return Hop(kind, source, target, (axis,), received=held(target))


def move(source: DistAttr, target: DistAttr, cluster: Cluster) -> Hop:
    """Sends each rank just what it lacks, under the name of the collective that does the same."""
    received = missing(source, target)
    if not np.any(received):
        return Hop("slice", source, target)
    mesh = source.mesh
    if mesh != target.mesh:
        return Hop("exchange", source, target, source.split_axes, received=received)
    kind, axes = _name(source, target)
    spread = tuple(axis for axis in target.split_axes if axis not in source.split_axes)
    if kind in ("all_gather", "all_to_all"):
        spread = ()
    elif cluster.neighbours(mesh, axes) > 1:
        # Some senders share the receiver's node, and spreading must not lead away from it.
        spread = tuple(axis for axis in spread if cluster.neighbours(mesh, (axis,)) == mesh[axis])
    return Hop(kind, source, target, mesh.ordered(axes + spread), spread, received)


def _name(source: DistAttr, target: DistAttr) -> tuple[str, Axes]:
    """The kind of move, and the source's axes along which data travels."""
    mesh = source.mesh
    changed = [(old, new) for old, new in zip(source.dims, target.dims) if old != new]
    axes = mesh.ordered(axis for old, _ in changed for axis in axes_of(old))
    if target.has_halo or source.has_halo:
        return "exchange", axes
    # The axes that a gathered dim keeps, and the leading ones of any, take no part if their blocks stay the same.
    kept: set[str] = set()
    for old, new in changed:
        if without(old, {*axes_of(old)} - {*axes_of(new)}, mesh) == new:
            kept.update(axes_of(new))
        for before, after in zip(axes_of(old), axes_of(new)):
            if before != after:
                break
            kept.add(before)
    moved = tuple(axis for axis in axes if axis not in kept)
    union = source.gathered(moved)
    if contains(union, source) and contains(union, target):
        axes = moved
        stay = [axis for axis in axes if axis in target.split_axes]
        # A dim that both loses and gains axes has senders with nothing for some receivers.
        crossed = any({*axes_of(old)} - kept and {*axes_of(new)} - kept for old, new in changed)
        if not stay and not crossed:
            return "all_gather", axes
        if len(stay) == len(axes) and not crossed:
            return "all_to_all", axes
    alike = all(
        [(f.size, mesh.count(f.axes)) for f in old] == [(f.size, mesh.count(f.axes)) for f in new]
        and longest(old, mesh) == longest(new, mesh)
        for old, new in changed
    )
    return "permute" if alike else "exchange", axes
