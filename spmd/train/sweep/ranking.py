"""For each shape of the mesh, the fastest settings that fit; and the shapes in order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.mesh.reductions import dtype_named
from spmd.planner.pipeline.balance import Floats
from spmd.report.text import size_text
from spmd.train.model import RECOMPUTATIONS
from spmd.train.sweep.layouts import Layout, Question, Sizes, all_sizes, orders
from spmd.train.sweep.pricing import Looped
from spmd.train.sweep.samples import Costs, Samples, model_flops

INTERLEAVES = (1, 2, 3, 4, 6, 8, 12, 16)
# Larger micro-batches are tried while they may save at least this share of the time.
WORTHWHILE = 0.005
HSDP_NODES = (1, 4)


class Row(NamedTuple):
    layout: Layout
    costs: Costs


class Ranking(NamedTuple):
    """`shapes` counts those that were tried, whether they fit or not, and `flops` are the model's in one step."""

    rows: list[Row]
    shapes: int
    flops: float


def ranked(question: Question, top: int, report: Callable[[int, int, Row | None], None]) -> Ranking:
    """The `top` fastest. `report` is told how many shapes are done, of how many, and the best row so far."""
    samples, shapes, rows, leanest = Samples(question), all_sizes(question), list[Row](), math.inf
    for done, sizes in enumerate(shapes, 1):
        search = _Shape(samples, sizes, rows[-1].costs.step_s if len(rows) == top else math.inf)
        search.run()
        rows = sorted([*rows, *filter(None, [search.best])], key=lambda row: row.costs.step_s)[:top]
        leanest = min(leanest, search.leanest)
        report(done, len(shapes), rows[0] if rows else None)
    if not rows:
        raise Error(
            f"No layout fits in {size_text(question.memory or 0)}: a GPU would need {size_text(leanest)} or more. "
            "Use more --gpus or a shorter --seq, or allow more --memory."
        )
    step = question.step
    return Ranking(rows, len(shapes), model_flops(step.model, step.batch, step.seq, step.dtype, samples.rows_for(1)))


class _Shape:
    """Settings are tried from the least recomputation on, and passed over if a bound shows that they take `seconds`."""

    def __init__(self, samples: Samples, sizes: Sizes, seconds: float) -> None:
        self.samples, self.sizes, self.asked, self.seconds = samples, sizes, samples.question, seconds
        self.best: Row | None = None
        self.leanest = math.inf
        self.orders, step = [*orders(sizes, self.asked.cluster.ranks_per_node)], self.asked.step
        self.laps = [n for n in INTERLEAVES if n == 1 or 1 < sizes.pp <= (step.model.layers + 2) / n]
        # The parameters that a rank uses, and the trained ones among them: of the other weights, and of the experts.
        parts = np.array([sizes.tp, sizes.ep * (1 if "tp" in sizes.borrowed else sizes.tp)]) * sizes.pp
        (self.used, self.trained), self.sharers = _counts(samples) / parts, self.asked.gpus / parts

    def _sharers(self, layout: Layout) -> Floats:
        return self.sharers / (layout.mesh["dp"] if layout.sharding == "hsdp" else 1)

    def _resident(self, layout: Layout, is_looped: bool) -> float:
        """What a rank holds besides activations."""
        step, itemsize = self.asked.step, dtype_named(self.asked.step.dtype).itemsize
        wide = step.master_dtype.itemsize
        sharers = self._sharers(layout)
        params = self.used * itemsize / (1 if layout.sharding == "zero" else sharers)
        grads = self.trained * (wide if is_looped and step.wide_sums else itemsize)
        grads = grads if is_looped and not layout.scatters else grads / sharers
        return float(np.sum(params + grads + self.trained * wide * (2 + (wide > itemsize)) / sharers))

    def _shardings(self) -> list[Layout]:
        """From the least sharding on. hsdp shards over a node's ranks, or a few nodes'."""
        sizes, plain = self.sizes, Layout(self.sizes, self.orders[0], "zero", 1, 1, "none")
        if sizes.pp > 1 or sizes.dp * sizes.cp == 1:
            return [plain]
        outer, inner = sizes.dp // sizes.ep_of_dp, sizes.ep_of_dp * sizes.cp * sizes.tp
        groups = (nodes * self.asked.cluster.ranks_per_node // inner for nodes in HSDP_NODES)
        hybrids = [plain._replace(sharding="hsdp", shards=n) for n in groups if 1 < n < outer and not outer % n]
        return [plain, *hybrids, plain._replace(sharding="fsdp")]

    def run(self) -> None:
        share = -(-self.asked.step.batch // self.sizes.dp)
        counts = dict.fromkeys(-(-share // 2**power) for power in range(share.bit_length() + 1))
        useful = [count for count in counts if not self._is_outdone(-(-share // count))]
        is_whole, (plain, *sharded) = self.sizes.pp == 1 and self.samples.is_uniform, self._shardings()
        looped = [count for count in useful if count > 1 or not is_whole]
        if looped and self._fits(self._resident(plain, True)):
            self._with_loops(plain, looped)
        # Sharded weights are gathered for every micro-batch, which pays only if it spares recomputation.
        if not (self.best and self.best.layout.recompute in RECOMPUTATIONS[:2]):
            for layout, recompute in itertools.product(sharded, RECOMPUTATIONS):
                self._sharded(layout._replace(recompute=recompute, scatters=True), looped)
        if is_whole and 1 in useful:
            self._without_loop()

    def _is_outdone(self, rows: int) -> bool:
        """With fewer ranks along cp and more along dp, a rank would have as many tokens, and gather no keys."""
        return math.gcd(rows, self.sizes.cp) > 1 and not self.asked.pinned.keys() & {"dp", "cp"}

    def _fits(self, size: float) -> bool:
        if self.asked.memory and size > self.asked.memory:
            self.leanest = min(self.leanest, size)
            return False
        return True

    def _offer(self, layout: Layout, costs: Costs) -> bool:
        if (fits := self._fits(costs.peak_bytes)) and costs.step_s < self.seconds:
            self.best, self.seconds = Row(layout, costs), costs.step_s
        return fits

    def _with_loops(self, first: Layout, counts: list[int]) -> None:
        layouts = (first._replace(order=order, micro_batches=counts[0]) for order in self.orders)
        chain = min((Looped(self.samples, x) for x in layouts), key=lambda chain: min(map(chain.bound, self.laps)))
        for number, count in enumerate(counts):
            if min(chain.bound(n, x) for n in self.laps for x in counts[number:]) >= self.seconds * (1 - WORTHWHILE):
                return
            chain = Looped(self.samples, chain.layout._replace(micro_batches=count))
            if not self._with_loop(chain.layout):
                return

    def _with_loop(self, layout: Layout) -> bool:
        """Whether larger micro-batches may still be of use: they are not where these had to give way to memory."""
        laps = self.laps
        for recompute in RECOMPUTATIONS:
            chain, too_large = Looped(self.samples, layout._replace(recompute=recompute)), []
            for interleave in (n for n in sorted(laps, key=chain.bound) if chain.bound(n) < self.seconds):
                tried = chain.layout._replace(interleave=interleave)
                if not (self._fits(chain.least_memory(interleave)) and self._offer(tried, chain.costs(interleave))):
                    too_large.append(interleave)
            if not (laps := [n for n in too_large if chain.bound(n) < self.seconds]):
                return recompute in RECOMPUTATIONS[:2]
        return False

    def _sharded(self, layout: Layout, counts: list[int]) -> None:
        """With the largest micro-batches that fit. As in a plan, gradients stay whole if they fit so."""
        for count in reversed(counts):
            if self._gathering(tried := layout._replace(micro_batches=count)) >= self.seconds:
                return
            if self._may_fit_and_win(tried, self._resident(tried, True)):
                whole = tried._replace(scatters=False)
                options = [whole] * (count > 1 and self._may_fit_and_win(whole, self._resident(whole, True)))
                if any(self._offer(x, Looped(self.samples, x).costs(1)) for x in (*options, tried)):
                    return

    def _gathering(self, layout: Layout) -> float:
        """The seconds that it takes at least to gather the weights, for both passes of each micro-batch."""
        cluster, sharers = self.asked.cluster, self._sharers(layout)
        sizes = self.used * dtype_named(self.asked.step.dtype).itemsize * (1 - 1 / sharers) / (1 + self.asked.step.fp8)
        # Of a node's ranks, only those with the same weights can share what comes in.
        near = np.clip(cluster.ranks_per_node * self.sharers / self.asked.gpus, 1, sharers)
        outside = (sharers / near - 1) / np.maximum(sharers - 1, 1) / cluster.between_nodes.bandwidth
        return float(2 * layout.micro_batches * np.sum(sizes * outside))

    def _may_fit_and_win(self, layout: Layout, resident: float) -> bool:
        """Judged by a replica with one sequence."""
        if not self._fits(resident):
            return False
        share, rows = -(-self.asked.step.batch // self.sizes.dp), layout.rows(self.asked.step.batch)
        chain = Looped(self.samples, Layout(self.sizes, self.orders[0], "zero", share, 1, layout.recompute))
        return share * (chain.working - chain.fixed) < self.seconds and self._fits(resident + rows * chain.saved)

    def _without_loop(self) -> None:
        for recompute in RECOMPUTATIONS:
            layouts = (x._replace(recompute=recompute) for x in self._shardings())
            options = [x for x in layouts if self._may_fit_and_win(x, self._resident(x, False))]
            layouts = (x._replace(order=order) for x in options for order in self.orders[: 1 if x.shards > 1 else None])
            if [x for x in layouts if self._offer(x, self.samples.without_loop(x))]:
                return


@lru_cache(maxsize=1)
def _counts(samples: Samples) -> Floats:
    counts = np.zeros((2, 2))
    for name, weight in samples.weights.items():
        counts[: 1 + (name in samples.trained), int(weight.experts > 0)] += math.prod(weight.shape)
    return counts
