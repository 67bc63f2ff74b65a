"""For each shape of the mesh, the fastest settings that fit; and the shapes in order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spmd.errors import Error
from spmd.mesh.reductions import accumulator, dtype_named
from spmd.report.text import size_text
from spmd.train.style import RECOMPUTATIONS
from spmd.train.sweep.layouts import Layout, Question, Sizes, all_sizes, orders
from spmd.train.sweep.pricing import Looped, stage_mesh
from spmd.train.sweep.samples import Costs, Samples, model_flops

INTERLEAVES = (1, 2, 3, 4, 6, 8, 12, 16)
# Larger micro-batches are tried while they save at least this share of the time.
WORTHWHILE = 0.005


class Row(NamedTuple):
    layout: Layout
    costs: Costs


class Ranking(NamedTuple):
    """`shapes` counts those that were tried, whether they fit or not, and `flops` are the model's in one step."""

    rows: list[Row]
    shapes: int
    flops: float


def ranked(question: Question, report: Callable[[int, int, Row | None], None]) -> Ranking:
    """`report` is told how many shapes are done, of how many, and the best row so far."""
    samples, shapes, rows, leanest = Samples(question), all_sizes(question), list[Row](), math.inf
    for done, sizes in enumerate(shapes, 1):
        search = _Shape(samples, sizes)
        search.run()
        rows += [search.best] if search.best else []
        rows.sort(key=lambda row: row.costs.step_s)
        leanest = min(leanest, search.leanest)
        report(done, len(shapes), rows[0] if rows else None)
    if not rows:
        raise Error(
            f"No layout fits in {size_text(question.memory or 0)}: a GPU would need {size_text(leanest)} or more. "
            "Use more --gpus or a shorter --seq, or allow more --memory."
        )
    return Ranking(rows, len(shapes), model_flops(question.model, question.batch, question.seq))


class _Shape:
    """Settings are tried from the least recomputation on, and passed over where a bound shows that they cannot win."""

    def __init__(self, samples: Samples, sizes: Sizes) -> None:
        self.samples, self.sizes, self.asked = samples, sizes, samples.question
        self.best: Row | None = None
        self.leanest = math.inf
        self.orders = [*orders(sizes, self.asked.cluster.ranks_per_node)]
        self.laps = [n for n in INTERLEAVES if n == 1 or 1 < sizes.pp <= (self.asked.model.layers + 2) / n]
        dtype = dtype_named(self.asked.dtype)
        count = sum(math.prod(weight.shape) for weight in self.asked.model.weights().values()) / sizes.tp / sizes.pp
        wide, sharers = accumulator(dtype).itemsize, sizes.dp * sizes.cp
        state = count * wide * (2 + (wide > dtype.itemsize)) / sharers
        # What a rank holds before any activations, with the loop's totals and with each way to do without them.
        self.resident = {
            "": state + count * (dtype.itemsize + wide),
            "zero": state + count * dtype.itemsize * (1 + 1 / sharers),
            "fsdp": state + count * dtype.itemsize * 2 / sharers,
        }

    @property
    def seconds(self) -> float:
        return self.best.costs.step_s if self.best else math.inf

    def _fits(self, size: float) -> bool:
        if fits := not self.asked.memory or size <= self.asked.memory:
            return fits
        self.leanest = min(self.leanest, size)
        return False

    def _offer(self, layout: Layout, costs: Costs) -> bool:
        if (fits := self._fits(costs.peak_bytes)) and costs.step_s < self.seconds:
            self.best = Row(layout, costs)
        return fits

    def run(self) -> None:
        sizes, share = self.sizes, -(-self.asked.batch // self.sizes.dp)
        halved = dict.fromkeys(-(-share // 2**power) for power in range(share.bit_length() + 1))
        counts = [count for count in halved if count > 1 or sizes.pp > 1]
        if counts and self._fits(self.resident[""]):
            chains = (Looped(self.samples, Layout(sizes, order, "zero", counts[0], 1, "none")) for order in self.orders)
            chain = min(chains, key=lambda chain: min(map(chain.bound, self.laps)))
            for count in counts:
                if min(chain.bound(laps, count) for laps in self.laps) >= self.seconds * (1 - WORTHWHILE):
                    break
                before, chain = self.seconds, Looped(self.samples, chain.layout._replace(micro_batches=count))
                self._with_loop(chain)
                if self.seconds == before:
                    break
        if sizes.pp == 1:
            self._without_loop(share)

    def _with_loop(self, plain: Looped) -> None:
        laps = self.laps
        for recompute in RECOMPUTATIONS:
            chain, too_large = Looped(self.samples, plain.layout._replace(recompute=recompute)), []
            for n in itertools.takewhile(lambda n: chain.bound(n) < self.seconds, sorted(laps, key=chain.bound)):  # noqa: B023
                layout = chain.layout._replace(interleave=n)
                if not (self._fits(chain.least_memory(n)) and self._offer(layout, chain.costs(n))):
                    too_large.append(n)
            if not (laps := [n for n in too_large if chain.bound(n) < self.seconds]):
                return

    def _without_loop(self, rows: int) -> None:
        for sharding, recompute in self._plausible(rows):
            layouts = [Layout(self.sizes, order, sharding, 1, 1, recompute) for order in self.orders]
            if any([self._offer(x, self.samples.without_loop(x, stage_mesh(self.sizes, x.order))) for x in layouts]):
                return

    def _plausible(self, rows: int) -> Iterator[tuple[str, str]]:
        """The settings that may fit and may win, judged by a replica with one sequence."""
        replica = stage_mesh(self.sizes, self.orders[0], replicas=False)
        shardings = ("zero", "fsdp")[: 1 + (self.sizes.dp * self.sizes.cp > 1)]
        for recompute, sharding in itertools.product(RECOMPUTATIONS, shardings):
            if not self._fits(self.resident[sharding]):
                continue
            kinds = ("full", "none") if recompute == "alternate" else (recompute,)
            profiles = [self.samples.profile(replica, 1, kind, False) for kind in kinds]
            saved = sum(x.saved for profile in profiles for x in profile.layer) * self.asked.model.layers / len(kinds)
            if self._fits(self.resident[sharding] + rows * (saved + sum(x.saved for x in profiles[0].last))):
                yield sharding, recompute
