"""For each shape of the mesh, the fastest settings that fit; and the shapes in order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spmd.errors import Error
from spmd.mesh.reductions import accumulator, dtype_named
from spmd.report.text import size_text
from spmd.train.model import RECOMPUTATIONS
from spmd.train.sweep.layouts import Layout, Question, Sizes, all_sizes, orders
from spmd.train.sweep.pricing import Looped, stage_mesh
from spmd.train.sweep.samples import Costs, Samples, model_flops

INTERLEAVES = (1, 2, 3, 4, 6, 8, 12, 16)
# Larger micro-batches are tried while they may save at least this share of the time.
WORTHWHILE = 0.005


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
    return Ranking(rows, len(shapes), model_flops(question.model, question.batch, question.seq))


class _Shape:
    """Settings are tried from the least recomputation on, and passed over if a bound shows that they take `seconds`."""

    def __init__(self, samples: Samples, sizes: Sizes, seconds: float) -> None:
        self.samples, self.sizes, self.asked, self.seconds = samples, sizes, samples.question, seconds
        self.best: Row | None = None
        self.leanest = math.inf
        self.orders = [*orders(sizes, self.asked.cluster.ranks_per_node)]
        self.laps = [n for n in INTERLEAVES if n == 1 or 1 < sizes.pp <= (self.asked.model.layers + 2) / n]
        dtype = dtype_named(self.asked.dtype)
        count = sum(math.prod(weight.shape) for weight in self.asked.model.weights().values()) / sizes.tp / sizes.pp
        wide, sharers = accumulator(dtype).itemsize, sizes.dp * sizes.cp
        state = count * wide * (2 + (wide > dtype.itemsize)) / sharers
        # What a rank holds besides activations: with a loop's totals, and under each strategy without them.
        self.looped = state + count * (dtype.itemsize + wide)
        self.resident = {"zero": state + count * dtype.itemsize * (1 + 1 / sharers)}
        if sharers > 1:
            self.resident["fsdp"] = state + count * dtype.itemsize * 2 / sharers

    def run(self) -> None:
        share = -(-self.asked.batch // self.sizes.dp)
        counts = dict.fromkeys(-(-share // 2**power) for power in range(share.bit_length() + 1))
        useful = [count for count in counts if not self._is_outdone(-(-share // count))]
        if (looped := [count for count in useful if count > 1 or self.sizes.pp > 1]) and self._fits(self.looped):
            self._with_loops(looped)
        if self.sizes.pp == 1 and 1 in useful:
            self._without_loop(share)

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

    def _with_loops(self, counts: list[int]) -> None:
        layouts = (Layout(self.sizes, order, "zero", counts[0], 1, "none") for order in self.orders)
        chain = min((Looped(self.samples, x) for x in layouts), key=lambda chain: min(map(chain.bound, self.laps)))
        for count in counts:
            if min(chain.bound(laps, count) for laps in self.laps) >= self.seconds * (1 - WORTHWHILE):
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

    def _without_loop(self, rows: int) -> None:
        for recompute, options in itertools.groupby(self._plausible(rows), lambda option: option[0]):
            layouts = (Layout(self.sizes, order, x, 1, 1, recompute) for _, x in options for order in self.orders)
            fitting = [x for x in layouts if self._offer(x, self.samples.without_loop(x, stage_mesh(x.sizes, x.order)))]
            if fitting:
                return

    def _plausible(self, rows: int) -> Iterator[tuple[str, str]]:
        """The recomputations and strategies that may fit and may win, judged by a replica with one sequence."""
        for recompute, (sharding, resident) in itertools.product(RECOMPUTATIONS, self.resident.items()):
            if self._fits(resident):
                share = Layout(self.sizes, self.orders[0], sharding, rows, 1, recompute)
                chain = Looped(self.samples, share)
                if rows * (chain.working - chain.fixed) >= self.seconds:
                    return
                if self._fits(resident + rows * chain.saved):
                    yield recompute, sharding
