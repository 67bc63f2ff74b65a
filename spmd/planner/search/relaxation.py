"""Rounds of message passing with a price on memory, and the plans and the lower bound that they yield.

At any price, the least of time plus the price of memory, less the price of the cap, is a lower bound for the plans
that fit. The best price is that at which a plan that fits and one that does not cost the same.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from spmd.planner.search.budget import Budget
from spmd.planner.search.elimination import Elimination
from spmd.planner.search.footprint import Footprint
from spmd.planner.search.messages import Messages
from spmd.planner.search.model import Labels, Model

SWEEPS_PER_ROUND = 5


class Candidate(NamedTuple):
    """Labels by class, their objective less the seconds that are `excused`, and the peak of their footprint."""

    labels: Labels
    seconds: float
    peak: float
    excused: float


class Relaxation:
    def __init__(self, model: Model, footprint: Footprint, elimination: Elimination, budget: Budget) -> None:
        self.model, self.footprint, self.elimination, self.budget = model, footprint, elimination, budget
        self.messages, self.moments = Messages(model), list[int]()
        self.bytes = footprint.mean_at([])
        self.is_exact = elimination.is_exact and all(variable.copies == 1 for variable in model.variables)
        # An exact minimum is also the bound, so nothing may be excused in it.
        self.excusing = not self.is_exact
        # Each station's first label has it present and whole, which is always a plan.
        self.candidates = [self._candidate(np.zeros(len(model.variables), np.int64))]

    def _candidate(self, labels: Labels) -> Candidate:
        self.model.settle(labels)
        peak, excused = (
            self.footprint.over_time(labels[self.model.classes]).max(),
            self.model.excused(labels) * self.excusing,
        )
        return Candidate(labels, self.model.seconds(labels) - excused, peak, excused)

    def held(self, candidate: Candidate) -> float:
        """The bytes that are priced: the mean over the moments that are watched."""
        return math.fsum(sizes[label] for sizes, label in zip(self.bytes, candidate.labels.tolist()))

    def watch(self, candidate: Candidate) -> bool:
        """Prices memory at the candidate's fullest moment too. Returns whether that is a new one."""
        if (moment := self.footprint.fullest_moment(candidate.labels[self.model.classes])) in self.moments:
            return False
        self.moments.append(moment)
        self.bytes = self.footprint.mean_at(self.moments)
        return True

    def round(self, price: float) -> tuple[Candidate, float]:
        """A good candidate at this many seconds per byte, and a lower bound on any plan's cost at that price."""
        messages, penalties = self.messages, [price * sizes for sizes in self.bytes]
        messages.reprice(penalties)
        best = min(self.candidates, key=lambda x: x.seconds + price * self.held(x)).labels
        if self.is_exact:
            while self.model.settle(best := self._improved([best])) > 0 and not self.budget.is_spent:
                messages.reprice(penalties)
            bound = messages.cost(best)
        else:
            for _ in range(SWEEPS_PER_ROUND):
                messages.sweep()
            self.budget.spend((SWEEPS_PER_ROUND + 2) * len(messages.pairs), (SWEEPS_PER_ROUND + 2) * messages.entries)
            bound, best = messages.bound(), self._improved([best, messages.decode()])
        self.candidates.append(self._candidate(best))
        return self.candidates[-1], bound

    def _improved(self, proposals: list[Labels]) -> Labels:
        self.budget.spend(3 * len(self.messages.pairs), self.elimination.entries + self.messages.entries)
        return self.elimination.improve(self.messages, proposals, self.excusing)

    def bracket(self, room: float) -> tuple[Candidate, Candidate | None]:
        """The candidates on either side of `room` whose mixture is cheapest. If the fastest fits, it is both."""
        fastest = min(self.candidates, key=lambda x: (x.seconds, x.peak))
        fitting = [x for x in self.candidates if x.peak <= room]
        if fastest.peak <= room or not fitting:
            return fastest, fastest if fitting else None
        pairs = ((fast, lean) for fast in self.candidates if fast.peak > room for lean in fitting)
        return min(pairs, key=lambda pair: mixed_seconds(pair[0], pair[1], room))


def mixed_seconds(fast: Candidate, lean: Candidate, room: float) -> float:
    if fast is lean:
        return fast.seconds
    return lean.seconds - max(lean.seconds - fast.seconds, 0) * (room - lean.peak) / (fast.peak - lean.peak)
