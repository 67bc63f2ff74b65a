"""The times of reshards and ops, as arrays that hold lower bounds until an entry is needed exactly."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.reshard import plan_reshard
from spmd.planner.costs import hop_seconds, op_seconds, total_seconds, work
from spmd.planner.lower import lower
from spmd.planner.propagate import decomposed, stages_of
from spmd.planner.search import bounds
from spmd.rules.strategies import Call, Strategy

# Each hop is dearer by this share of the slowest, so that of two equally quick chains the shorter wins.
TIE_BREAK = 1e-14


class Reshards:
    """`seconds[source, target]` is a lower bound until it is settled. The last index, `absent`, is no value at all."""

    def __init__(self, layouts: Iterable[DistAttr], itemsize: float, cluster: Cluster) -> None:
        self.layouts, self.itemsize, self.cluster = list(layouts), itemsize, cluster
        self.index = {layout: number for number, layout in enumerate(self.layouts)}
        self.absent = count = len(self.layouts)
        self.sizes = np.array([*(layout.largest_block * itemsize for layout in self.layouts), 0], float)
        # For each layout: its bytes, whether it is partial, and its number.
        self.facts = np.array([self.sizes, [*(bool(x.partial) for x in self.layouts), 0], range(count + 1)], float)
        self.largest = float(self.sizes.max())
        self._bounds = np.zeros((count, count))
        for mesh in dict.fromkeys(layout.mesh for layout in self.layouts):
            here = [number for number, layout in enumerate(self.layouts) if layout.mesh == mesh]
            found = bounds.hop_bounds([self.layouts[number] for number in here], itemsize, cluster)
            self._bounds[np.ix_(here, here)] = found
        self._bounds[[layout.has_halo for layout in self.layouts]] = np.inf
        self._extra = TIE_BREAK * max(self._bounds[np.isfinite(self._bounds)].max(initial=0), 1e-9)
        self._middles = [number for number, layout in enumerate(self.layouts) if not layout.has_halo]
        self.forget()

    def forget(self) -> None:
        self._steps = self._bounds + self._extra
        least = self._steps.copy()
        np.fill_diagonal(least, 0)
        around = np.empty_like(least)
        for middle in self._middles:
            np.minimum(least, np.add(least[:, middle, None], least[middle], out=around), out=least)
        self.seconds = np.zeros((self.absent + 1,) * 2)
        self.seconds[:-1, :-1], self.seconds[-1, :-1] = least, np.inf
        self._chains: dict[tuple[int, int], list[int]] = {}

    def settle(self, source: int, target: int) -> bool:
        """Works out the hops of the quickest chain. Returns whether any price has changed."""
        if source == target or self.absent in (source, target) or self.seconds[source, target] == np.inf:
            return False
        has_changed = False
        while (source, target) not in self._chains:
            chain = [source]
            while chain[-1] != target:
                chain.append(int(np.argmin(self._steps[chain[-1]] + self.seconds[:-1, target])))
            self._chains[source, target] = chain
            for old, new in itertools.pairwise(chain):
                hops = plan_reshard(self.layouts[old], self.layouts[new], self.itemsize, self.cluster).hops
                seconds = sum(hop_seconds(hop, self.itemsize, self.cluster) for hop in hops) + self._extra
                if not math.isclose(seconds, self._steps[old, new], rel_tol=1e-12):
                    self._reprice(old, new, seconds)
                    has_changed = True
        return has_changed

    def _reprice(self, old: int, new: int, seconds: float) -> None:
        """Finds again the chains that took this hop, or that now may."""
        least, before = self.seconds[:-1, :-1], self._steps[old, new]
        self._steps[old, new], self._chains = seconds, {}
        if self.layouts[new].has_halo:
            # No chain goes on from a halo.
            least[:, new] = (least[:, self._middles] + self._steps[self._middles, new]).min(1)
            least[new, new] = 0
            return
        around = least[:, old, None] + least[new]
        if seconds < before:
            np.minimum(least, around + seconds, out=least)
            return
        rows, columns = np.nonzero((around + before <= least * (1 + 1e-12)) & (least > 0) & (least < np.inf))
        least[rows, columns], last_hops = np.inf, self._steps.T[columns]
        while ((found := (least[rows] + last_hops).min(1, initial=np.inf)) < least[rows, columns]).any():
            least[rows, columns] = found

    def stops(self, source: int, target: int) -> list[DistAttr]:
        """The layouts of the quickest chain, with its ends."""
        self.settle(source, target)
        return [self.layouts[number] for number in self._chains[source, target]]


class Strategies:
    """The times of one op's strategies. A staged one is exact only once its decomposition has been planned."""

    def __init__(self, call: Call, options: Sequence[Strategy], cluster: Cluster) -> None:
        self.call, self.options, self.cluster = call, options, cluster
        fastest = min([1.0, *(slowdown for _, slowdown in cluster.slowdowns)])

        inner = next((_decomposed_bytes(call, x) for x in options if x.staged), 0)

        def bound(x: Strategy) -> float:
            if not x.staged:
                layouts = x.inputs + x.outputs
                return op_seconds(call, x.flops, x.bytes or work(call, layouts)[1], layouts, cluster)
            touched = max(layout.largest_block * t.itemsize for layout, t in zip(x.outputs, call.results))
            return fastest * cluster.device.seconds(max(touched, inner / x.outputs[0].mesh.size))

        self.bounds = np.array([bound(option) for option in options])
        self.forget()

    def forget(self) -> None:
        self.seconds, self.exact = self.bounds.copy(), np.array([not option.staged for option in self.options])

    def settle(self, number: int) -> None:
        if not self.exact[number]:
            self.seconds[number] = _staged_seconds(self.call, self.options[number], self.cluster)
            self.exact[number] = True


@lru_cache(maxsize=1 << 10)
def _decomposed_bytes(call: Call, strategy: Strategy) -> int:
    """What the ops of its decomposition read and write on all ranks, or 0 if that depends on the layouts."""
    if call.op.stages and "layouts" in inspect.signature(call.op.stages).parameters:
        return 0
    graph = decomposed(call, strategy).graph
    kinds = (graph.types[var] for node in graph.nodes if not node.op.view for var in node.inputs + node.outputs)
    return sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in kinds)


@lru_cache(maxsize=1 << 10)
def _staged_seconds(call: Call, strategy: Strategy, cluster: Cluster) -> float:
    return total_seconds(lower(stages_of(call, strategy), cluster, owned=False))
