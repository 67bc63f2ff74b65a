"""The times of an op's strategies, as an array that holds lower bounds until an entry is needed exactly."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from spmd.mesh.cluster import Cluster
from spmd.planner.costs import op_seconds, total_seconds, work
from spmd.planner.lower import lower
from spmd.planner.propagate import stages_of
from spmd.rules.strategies import Call, Strategy


class Strategies:
    """The times of one op's strategies. A staged one is exact only once its decomposition has been planned."""

    def __init__(self, call: Call, options: Sequence[Strategy], cluster: Cluster) -> None:
        self.call, self.options, self.cluster = call, options, cluster
        fastest = min([1.0, *(slowdown for _, slowdown in cluster.slowdowns)])

        def floor(x: Strategy) -> float:
            if not x.staged:
                return op_seconds(call, x.flops, x.bytes or work(call, x.inputs + x.outputs)[1], cluster)
            touched = max(layout.largest_block * t.dtype.itemsize for layout, t in zip(x.outputs, call.results))
            return fastest * cluster.device.seconds(touched)

        self.floors = np.array([floor(option) for option in options])
        self.forget()

    def forget(self) -> None:
        self.seconds, self.exact = self.floors.copy(), np.array([not option.staged for option in self.options])

    def settle(self, number: int) -> None:
        if not self.exact[number]:
            self.seconds[number] = _staged_seconds(self.call, self.options[number], self.cluster)
            self.exact[number] = True


@lru_cache(maxsize=1 << 10)
def _staged_seconds(call: Call, strategy: Strategy, cluster: Cluster) -> float:
    return total_seconds(lower(stages_of(call, strategy), cluster))
