"""The machines that a mesh runs on, and the time that an op or a collective takes there.

A step takes these seconds:

- an op: its slowdown * (latency + the longer of bytes / bandwidth and FLOPs / rate + `serial` * the shorter)
- a gather or a reduction: latency * log2(ranks) + bytes / bandwidth, between nodes and within them. A byte enters a
  node once. With `overlap` both links work at once.
- an all-reduce within a node: that, or its bytes / `switch_rate` if the switch adds faster
- an all-to-all or an exchange: latency * log2(ranks) + bytes / bandwidth, on the slower of the links that it uses
- a send between stages: latency + bytes / bandwidth

With `overlap`, a collective runs beside ops: a weight's gather starts up to a layer early, and a loop's gradients are
reduced during its last micro-batch.

Ranks fill nodes in order, so the last axis of a mesh is the one within a node. The simulator times each step once, for
its slowest rank, and each pass of a pipeline once. It then plays the schedule for one rank of each stage, for up to
131,072 passes, and extends a longer one at its steady rate.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.process_mesh import MAX_RANKS, Axes, ProcessMesh


@dataclass(frozen=True)
class Link:
    """Seconds per message, and bytes per second for each rank in each direction."""

    latency: float
    bandwidth: float


class Peaks(NamedTuple):
    """The maker's FLOP/s of products, and bytes per second of memory and to the rest of a node. 0 is not known."""

    flops_16bit: float = 0.0
    flops_8bit: float = 0.0
    bandwidth: float = 0.0
    link: float = 0.0


@dataclass(frozen=True)
class Device:
    """What one rank sustains: seconds to start an op, bytes per second of memory, and FLOP/s by precision.

    An op takes the longer of its arithmetic and its memory traffic, and the `serial` share of the shorter.
    """

    latency: float = 2e-6
    bandwidth: float = 2e10
    flops_16bit: float = 9e10
    flops_32bit: float = 9e10
    flops_64bit: float = 4.5e10
    serial: float = 1.0
    # Without 8-bit products it is 0, and they run at the 16-bit rate.
    flops_8bit: float = 0.0
    # The host learns how many rows each expert has and starts its product, one after another, while the device idles.
    expert_latency: float = 0.0

    @property
    def favours_half(self) -> bool:
        """Whether it is a GPU. Some CPUs multiply half precision faster too, but none this fast."""
        return self.flops_16bit > max(self.flops_32bit, 5e12)

    def rate(self, itemsize: int) -> float:
        if itemsize == 1 and self.flops_8bit:
            return self.flops_8bit
        return self.flops_16bit if itemsize <= 2 else self.flops_32bit if itemsize <= 4 else self.flops_64bit

    def seconds(self, touched: float, flops: float = 0, itemsize: int = 4) -> float:
        moving, computing = touched / self.bandwidth, flops / self.rate(itemsize)
        return self.latency + max(moving, computing) + self.serial * min(moving, computing)


@dataclass(frozen=True)
class Cluster:
    """Ranks fill nodes in order. The defaults describe one ordinary CPU host.

    memory: the bytes that one rank may hold, if there is a limit.
    overlap: collectives can run while ops do.
    slowdowns: by op name, how many times longer its kernel takes than the device's figures say.
    peaks: what no rate may exceed, and what utilisation is reckoned against.
    reduction_starts: how many times an all-reduce pays the latency: once for each of its two phases, or for the call.
    switch_rate: the bytes of its operand that an all-reduce within a node sums in a second, if the switch can.
    is_switched: a rank has its whole bandwidth to any other of its node, and not one link to each.
    is_segmented: a job takes equally many ranks of each node, and may leave some unused.
    imbalance: how many times the mean the rank with the most rows for its experts has.
    """

    within_node: Link = Link(1.2e-5, 3e9)
    between_nodes: Link = Link(2e-5, 1e9)
    ranks_per_node: int = MAX_RANKS
    device: Device = field(default_factory=Device)
    memory: int | None = None
    overlap: bool = False
    slowdowns: tuple[tuple[str, float], ...] = ()
    name: str = "cpu"
    peaks: Peaks = field(default=Peaks(), compare=False)
    reduction_starts: int = 2
    switch_rate: float = 0.0
    is_switched: bool = True
    is_segmented: bool = False
    imbalance: float = 1.0

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, entry.name) for entry in fields(self) if entry.compare))

    def slowdown(self, op: str) -> float:
        return dict(self.slowdowns).get(op, 1.0)

    def for_job(self, ranks: int) -> Cluster:
        if not self.is_segmented or ranks <= self.ranks_per_node:
            return self
        return replace(self, ranks_per_node=max(n for n in range(1, self.ranks_per_node + 1) if not ranks % n))

    def node(self, rank: Any) -> Any:
        """Of one rank, or of an array of them."""
        return rank // self.ranks_per_node

    def neighbours(self, mesh: ProcessMesh, axes: Axes) -> int:
        """The fewest members of a group along `axes` that share a node with its first or last rank."""
        return _neighbours(self.ranks_per_node, mesh, axes)

    def _near_bandwidth(self, peers: int) -> float:
        share = 1 if self.is_switched else min(max(peers, 1) / max(self.ranks_per_node - 1, 1), 1)
        return self.within_node.bandwidth * share

    def ring_seconds(self, mesh: ProcessMesh, axes: Axes, received: float, is_all_reduce: bool = False) -> float:
        """A byte enters a node once, and is passed around within it. With `overlap`, both links work at once."""
        count, near = mesh.count(axes), self.neighbours(mesh, axes)
        latency = self.within_node.latency * math.log2(near) + self.between_nodes.latency * math.log2(count / near)
        far, inside = (count / near - 1) / max(count - 1, 1), 1 / self._near_bandwidth(near - 1)
        outside = far / self.between_nodes.bandwidth
        per_byte = max(outside, inside * (near > 1)) if self.overlap else outside + (1 - far) * inside
        if is_all_reduce and self.switch_rate and near == count > 1:
            per_byte = min(per_byte, count / (2 * count - 2) / self.switch_rate)
        return (self.reduction_starts if is_all_reduce else 1) * latency + received * per_byte

    def direct_seconds(self, received: float, senders: int, far: float) -> float:
        """Messages straight from `senders` ranks, with the fraction `far` coming from other nodes."""
        link = self.between_nodes if far else self.within_node
        slowest = max(far / self.between_nodes.bandwidth, (1 - far) / self._near_bandwidth(senders))
        return link.latency * math.log2(senders + 1) + received * slowest


@lru_cache(maxsize=1 << 10)
def _neighbours(ranks_per_node: int, mesh: ProcessMesh, axes: Axes) -> int:
    fewest = mesh.count(axes)
    for corner in (0, -1):
        group = np.ravel(mesh.grid[tuple(slice(None) if name in axes else corner for name in mesh.names)])
        nodes = group // ranks_per_node
        fewest = min(fewest, int(np.count_nonzero(nodes == nodes[corner])))
    return fewest


ONE_HOST = Cluster()
