"""The quickest way from each layout of a tensor to each other, as a chain of single hops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np

from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.hops import Hop, all_reduce, move, reduce_scatter
from spmd.mesh.reshard import Hops, plan_reshard
from spmd.planner.costs import hop_seconds
from spmd.planner.search import floors

# Each hop is dearer by this share of the slowest, so that of two equally quick chains the shorter wins.
TIE_BREAK = 1e-14


class Reshards:
    """`seconds[source, target]` is a lower bound until it is settled. The last index, `absent`, is no value at all."""

    def __init__(self, layouts: Iterable[DistAttr], itemsize: int, cluster: Cluster) -> None:
        self.layouts, self.itemsize, self.cluster = list(layouts), itemsize, cluster
        self.index = {layout: number for number, layout in enumerate(self.layouts)}
        self.absent = count = len(self.layouts)
        self.sizes = np.array([*(layout.largest_block * itemsize for layout in self.layouts), 0], float)
        self._kinds, self._floors = np.full((count, count), floors.NONE), np.zeros((count, count))
        for mesh in dict.fromkeys(layout.mesh for layout in self.layouts):
            here = [number for number, layout in enumerate(self.layouts) if layout.mesh == mesh]
            found = floors.hop_floors([self.layouts[number] for number in here], itemsize, cluster)
            self._kinds[np.ix_(here, here)], self._floors[np.ix_(here, here)] = found
        self._floors[[layout.has_halo for layout in self.layouts]] = np.inf
        self._known: dict[tuple[int, int], Hops] = {}
        self._extra = TIE_BREAK * max(self._floors[np.isfinite(self._floors)].max(initial=0), 1e-9)
        self.forget()

    def forget(self) -> None:
        self._steps, self.is_stale = self._floors + self._extra, True
        self._chains: dict[tuple[int, int], list[int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Finds the shortest chains again, if a hop has turned out slower than its bound."""
        if self.is_stale:
            self._solved, least = self._steps.copy(), self._steps.copy()
            np.fill_diagonal(least, 0)
            for middle in range(self.absent):
                np.minimum(least, least[:, middle, None] + least[middle], out=least)
            self.seconds = np.zeros((self.absent + 1,) * 2)
            self.seconds[:-1, :-1], self.seconds[-1, :-1] = least, np.inf
            self.is_stale, self._chains = False, {}

    def settle(self, source: int, target: int) -> None:
        """Works out the hops of a chain. Its time is exact if the table is not stale afterwards."""
        if source == target or self.absent in (source, target) or (source, target) in self._chains:
            return
        if self.seconds[source, target] == np.inf:
            return
        chain = [source]
        while chain[-1] != target:
            chain.append(int(np.argmin(self._solved[chain[-1]] + self.seconds[:-1, target])))
        for pair in itertools.pairwise(chain):
            seconds = sum(hop_seconds(hop, self.itemsize, self.cluster) for hop in self._hops(*pair)) + self._extra
            if seconds > self._steps[pair] * (1 + 1e-12):
                self._steps[pair], self.is_stale = seconds, True
        self._chains[source, target] = chain

    def hops(self, source: int, target: int) -> Hops:
        while (source, target) not in self._chains or self.is_stale:
            self.refresh()
            self.settle(source, target)
        return tuple(hop for pair in itertools.pairwise(self._chains[source, target]) for hop in self._hops(*pair))

    def _hops(self, source: int, target: int) -> Hops:
        if (source, target) not in self._known:
            self._known[source, target] = self._work_out(self._kinds[source, target], source, target)
        return self._known[source, target]

    def _work_out(self, kind: int, *ends: int) -> Hops:
        source, target = (self.layouts[end] for end in ends)
        if kind == floors.MOVE:
            return (move(source, target, self.cluster),)
        if kind == floors.REDUCE_SCATTER:
            return (reduce_scatter(source, target),)
        if kind == floors.TO_PARTIAL:
            return (Hop("to_partial", source, target),)
        if kind == floors.ALL_REDUCE and source.dims == target.dims:
            return (all_reduce(source, tuple(axis for axis in source.partial if axis not in target.partial)),)
        return plan_reshard(source, target, self.itemsize, self.cluster).hops
