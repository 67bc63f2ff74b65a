"""The machines that a mesh runs on, and the time that a collective takes there."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from spmd.mesh.process_mesh import MAX_RANKS, Axes, ProcessMesh


@dataclass(frozen=True)
class Link:
    """Seconds per message, and bytes per second for each rank in each direction."""

    latency: float
    bandwidth: float


@dataclass(frozen=True)
class Cluster:
    """Ranks fill nodes in order. The defaults describe one ordinary CPU host."""

    within_node: Link = Link(5e-6, 4e9)
    between_nodes: Link = Link(2e-5, 1e9)
    ranks_per_node: int = MAX_RANKS

    def node(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def neighbours(self, mesh: ProcessMesh, axes: Axes) -> int:
        """The fewest members of a group along `axes` that share a node with its first or last rank."""
        return _neighbours(self.ranks_per_node, mesh, axes)

    def ring_seconds(self, mesh: ProcessMesh, axes: Axes, received: float, phases: int = 1) -> float:
        """A gather or a reduction. A byte enters a node once, through all of its members' links."""
        count, near = mesh.count(axes), self.neighbours(mesh, axes)
        latency, bandwidth = self.within_node.latency * math.log2(near), self.within_node.bandwidth
        if near < count:
            latency += self.between_nodes.latency * math.log2(count / near)
            bandwidth = min(bandwidth, near * self.between_nodes.bandwidth)
        return phases * latency + received / bandwidth

    def direct_seconds(self, received: float, senders: int, far: float) -> float:
        """Messages straight from `senders` ranks, with the fraction `far` coming from other nodes."""
        link = self.between_nodes if far else self.within_node
        slowest = max(far / self.between_nodes.bandwidth, (1 - far) / self.within_node.bandwidth)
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
