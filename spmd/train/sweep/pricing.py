"""The costs of a layout with a loop over micro-batches, put together from those of its blocks."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from spmd.planner.pipeline.balance import Floats, Load, balanced
from spmd.planner.schedules import Order
from spmd.train.sweep.layouts import Layout
from spmd.train.sweep.samples import Costs, Samples

MOST_TASKS = 1 << 14


class Looped:
    """A layout's chain of blocks. Only its `interleave` is left open."""

    def __init__(self, samples: Samples, layout: Layout) -> None:
        asked, cluster, device = samples.question, samples.question.cluster, samples.question.cluster.device
        self.layout, self.batch, self.cap, self.stages = layout, asked.step.batch, asked.memory, layout.sizes.pp
        kinds = ("full", "none") if layout.recompute == "alternate" else (layout.recompute,)
        profiles = [samples.profile(layout._replace(recompute=kind)) for kind in kinds]
        layers = (x for n, like in enumerate(samples.likes) for x in profiles[n % len(kinds)].layers[like])
        self.blocks, self.temporaries = [*profiles[0].first, *layers, *profiles[0].last], profiles[0].temporaries
        columns = np.array([(x.forward, x.backward, x.working, x.saved, x.load.resident, *x.sums) for x in self.blocks])
        # For each block: the seconds of its update, and of that update's ops, and the bytes of its optimizer's state.
        updates = columns[:, -2:] @ np.array(samples.updates(layout))
        self._resident, self._overlap = columns[:, 4] + updates[:, 2], cluster.overlap
        self.sums = np.vstack(
            [np.zeros(7), np.column_stack([columns[:, :4], self._resident, updates[:, :2]]).cumsum(0)]
        )
        self.working, self.saved = self.sums[-1, 2:4].tolist()
        # At most this much of a micro-batch's time is the same whatever its size: starts, and reading the weights.
        starts = sum(x.steps for x in self.blocks) * max(device.latency, cluster.within_node.latency)
        self.fixed = starts + 2 * columns[:, 4].sum() / device.bandwidth + samples.expert_starts(layout)
        self.send = self.tying = 0.0
        if self.stages > 1:
            is_far = (cluster.node(layout.ranks(0)[0]) != cluster.node(layout.ranks(1)[0])).any()
            self.send = cluster.direct_seconds(profiles[0].stream, 1, float(is_far))
            # A tied table goes to the last stage, and its gradient comes back.
            link = cluster.between_nodes if asked.gpus > cluster.ranks_per_node else cluster.within_node
            self.tying = asked.step.model.tied * self.blocks[0].load.resident / link.bandwidth

    def _order(self, interleave: int) -> Order:
        return Order(self.stages, interleave, self.layout.micro_batches)

    def _after(self, seconds: Floats, working: Floats, once: Floats) -> Floats:
        """What an update adds to a step, if its collectives hide behind a micro-batch that takes `once`."""
        return np.maximum(working, seconds - once * self._overlap)

    def bound(self, interleave: int, rounds: int = 0) -> float:
        """The seconds with perfectly even stages, and with fewer but larger micro-batches if `rounds` are given."""
        forward, backward, *_, updating, working = self.sums[-1] / self.stages
        rounds, once = rounds or self.layout.micro_batches, min(self.fixed / self.stages, forward + backward)
        growth = max(self.layout._replace(micro_batches=rounds).rows(self.batch) / self.layout.rows(self.batch), 1)
        each = once + growth * (forward + backward - once) + 2 * (interleave - 1) * self.send
        turns = max(rounds + (self.stages - 1) / interleave, self.stages + (rounds - 1) / interleave)
        return float(turns * each + self._after(updating, working, each))

    def least_memory(self, interleave: int) -> float:
        """The bytes of a stage if they could be shared out perfectly."""
        saved, resident = self.sums[-1, 3:5] / self.stages
        in_flight = np.minimum(np.arange(1, self.stages + 1), self.layout.micro_batches).mean()
        if interleave > 1:
            # Each stage holds about as many as there are stages; uneven chunks may hold a little less.
            in_flight = min(self.stages, self.layout.micro_batches) * (1 - 1 / (4 * interleave))
        return float(resident + saved * in_flight)

    @cached_property
    def _loads(self) -> list[Load]:
        return [x.load._replace(resident=resident) for x, resident in zip(self.blocks, self._resident.tolist())]

    def costs(self, interleave: int) -> Costs:
        order, stages = self._order(interleave), self.stages
        cuts = balanced(self._loads, order, self.cap and max(self.cap - self.temporaries, 1))
        forward, backward, working, saved, *rest = np.diff(self.sums[cuts], axis=0).T
        forward[:-1] += self.send
        backward[1:] += self.send
        ends, _ = order.finish([*forward.tolist(), *backward[::-1].tolist()], [0.0] * stages, MOST_TASKS)
        working, busy, resident, *update = (x.reshape(-1, stages).sum(0) for x in (working, forward + backward, *rest))
        seconds = float(np.max(ends + self._after(update[0], update[1], busy)) + self.tying)
        peak, working = np.max(resident + self._passing(order, cuts, saved)), working * order.rounds + update[1]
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
