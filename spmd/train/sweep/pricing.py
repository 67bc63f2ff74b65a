"""The costs of a layout with a loop over micro-batches, put together from those of its blocks."""

from __future__ import annotations

from functools import cached_property, lru_cache

import numpy as np

from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import dtype_named
from spmd.planner.costs import hop_seconds
from spmd.planner.pipeline.balance import Floats, Load, balanced
from spmd.planner.pipeline.stages import relocated, transfer
from spmd.planner.schedules import Order
from spmd.train.sweep.layouts import Layout, Sizes
from spmd.train.sweep.samples import Costs, Samples

MOST_TASKS = 1 << 14


@lru_cache(maxsize=64)
def stage_mesh(shape: Sizes, order: tuple[str, ...], stage: int = 0, replicas: bool = True) -> ProcessMesh:
    """The ranks of a stage, or of its first replica, with the axes in the order that the samples have."""
    strides = dict(zip(order[::-1], np.cumprod([1, *(getattr(shape, axis) for axis in order[::-1])])))
    sizes = {"dp": shape.dp if replicas else 1, "cp": shape.cp, "tp": shape.tp}
    ranks = sum(index * strides[axis] for axis, index in zip(sizes, np.indices([*sizes.values()], sparse=True)))
    return ProcessMesh(np.ravel(ranks + stage * strides["pp"]).tolist(), **sizes)


class Looped:
    """A layout's chain of blocks. Only its `interleave` is left open."""

    def __init__(self, samples: Samples, layout: Layout) -> None:
        asked, stage = samples.question, stage_mesh(layout.sizes, layout.order)
        replica, following = (stage_mesh(layout.sizes, layout.order, number, replicas=False) for number in (0, 1))
        self.layout, self.batch, self.cap, self.stages = layout, asked.batch, asked.memory, layout.sizes.pp
        kinds = ("full", "none") if layout.recompute == "alternate" else (layout.recompute,)
        tied = asked.model.tied and self.stages == 1
        profiles = [samples.profile(replica, layout.rows(asked.batch), kind, tied) for kind in kinds]
        layers = (block for n in range(asked.model.layers) for block in profiles[n % len(kinds)].layer)
        self.blocks, self.temporaries = [*profiles[0].first, *layers, *profiles[0].last], profiles[0].temporaries
        self.update = samples.update(stage)
        columns = np.array([(x.forward, x.backward, x.working, x.saved, x.load.resident) for x in self.blocks])
        self.sums = np.vstack([np.zeros(5), columns.cumsum(0)])
        self.working, self.saved = self.sums[-1, 2:4].tolist()
        # At most this much of a micro-batch's time is the same whatever its size: starts, and reading the weights.
        cluster, device = asked.cluster, asked.cluster.device
        starts = sum(x.steps for x in self.blocks) * max(device.latency, cluster.within_node.latency)
        self.fixed = starts + 2 * self.sums[-1, -1] / device.bandwidth
        self.send = self.tying = 0.0
        if self.stages > 1:
            itemsize, stream = dtype_named(asked.dtype).itemsize, relocated(profiles[0].stream, replica)
            hops = transfer(stream, following, "pp", itemsize, cluster)
            self.send = sum(hop_seconds(hop, itemsize, cluster) for hop in hops)
            # A tied table goes to the last stage, and its gradient comes back.
            link = cluster.between_nodes if asked.gpus > cluster.ranks_per_node else cluster.within_node
            self.tying = asked.model.tied * self.blocks[0].load.resident / link.bandwidth

    def _order(self, interleave: int) -> Order:
        return Order(self.stages, interleave, self.layout.micro_batches)

    def bound(self, interleave: int, rounds: int = 0) -> float:
        """The seconds with perfectly even stages, and with fewer but larger micro-batches if `rounds` are given."""
        forward, backward, _, _, resident = self.sums[-1] / self.stages
        rounds, once = rounds or self.layout.micro_batches, self.fixed / self.stages
        growth = max(self.layout._replace(micro_batches=rounds).rows(self.batch) / self.layout.rows(self.batch), 1)
        each = once + growth * (forward + backward - once) + 2 * (interleave - 1) * self.send
        turns = max(rounds + (self.stages - 1) / interleave, self.stages + (rounds - 1) / interleave)
        return float(turns * each + resident * self.update.seconds)

    def least_memory(self, interleave: int) -> float:
        """The bytes of a stage if they could be shared out perfectly."""
        *_, saved, resident = self.sums[-1] / self.stages
        in_flight = np.minimum(np.arange(1, self.stages + 1), self.layout.micro_batches).mean()
        if interleave > 1:
            # Each stage holds about as many as there are stages; uneven chunks may hold a little less.
            in_flight = min(self.stages, self.layout.micro_batches) * (1 - 1 / (4 * interleave))
        return float(resident * (1 + self.update.state) + saved * in_flight)

    @cached_property
    def _loads(self) -> list[Load]:
        return [x.load._replace(resident=x.load.resident * (1 + self.update.state)) for x in self.blocks]

    def costs(self, interleave: int) -> Costs:
        order, stages = self._order(interleave), self.stages
        cuts = balanced(self._loads, order, self.cap and max(self.cap - self.temporaries, 1))
        forward, backward, working, saved, resident = np.diff(self.sums[cuts], axis=0).T
        forward[:-1] += self.send
        backward[1:] += self.send
        ends, _ = order.finish([*forward.tolist(), *backward[::-1].tolist()], [0.0] * stages, MOST_TASKS)
        resident, working, busy = (x.reshape(-1, stages).sum(0) for x in (resident, working, forward + backward))
        seconds = float(np.max(ends + resident * self.update.seconds) + self.tying)
        peak = np.max(resident * (1 + self.update.state) + self._passing(order, cuts, saved))
        working = working * order.rounds + resident * self.update.working
        bubble = max(ends) - order.rounds * float(busy[working.argmax()])
        return Costs(seconds, int(peak), max(bubble, 0.0), max(seconds - bubble - float(working.max()), 0.0))

    def _passing(self, order: Order, cuts: list[int], saved: Floats) -> list[float]:
        """For each stage: what its micro-batches have saved, and the most that one of them needs on top of that."""
        extra, later = [0] * self.stages, [0] * self.stages
        for chunk, stage in reversed([(n, n % self.stages) for n in range(len(saved))]):
            for block in reversed(self.blocks[cuts[chunk] : cuts[chunk + 1]]):
                extra[stage] = max(extra[stage], block.transient - later[stage])
                later[stage] += block.saved
        laps = enumerate(saved.reshape(-1, self.stages).T)
        return [extra[stage] + np.dot(sizes, order.in_flight(stage, sizes.tolist())) for stage, sizes in laps]
