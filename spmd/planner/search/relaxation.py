"""Rounds of message passing with a price on memory, and the plans and the lower bound that they yield.

At any price, the least of time plus the price of memory, less the price of the cap, is a lower bound for the plans
that fit. The best price is that at which a plan that fits and one that does not cost the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from spmd.planner.search.elimination import WIDE, Elimination
from spmd.planner.search.footprint import Footprint
from spmd.planner.search.messages import Messages
from spmd.planner.search.model import Budget, Model, Picks

FIRST_SWEEPS, SWEEPS_PER_ROUND = 14, 4


class Proposal(NamedTuple):
    """Picks by class, their objective less the `excused` seconds, and their footprint: its peak, and by moment."""

    picks: Picks
    seconds: float
    peak: float
    excused: float
    held: dict[int, float]


class Relaxation:
    def __init__(self, model: Model, footprint: Footprint, elimination: Elimination, budget: Budget) -> None:
        self.model, self.footprint, self.elimination, self.budget = model, footprint, elimination, budget
        self.messages, self._at = Messages(model), cache(footprint.at)
        self.moments: Sequence[int] = ()
        self.known: set[int] = set()
        self._exact, self._ranked, self.is_wide = 0.0, list[Picks](), False
        is_folded = any(variable.copies > 1 for variable in model.variables)
        self.is_exact = elimination.is_exact and not is_folded
        self.bounding = None if is_folded else Elimination(model, heavy_only=True)
        # An exact minimum is also the bound, so nothing may be excused in it.
        self.excusing = not self.is_exact
        # Each decision's first pick has it present and whole, which is always a plan.
        self.proposals = [self._proposal(np.zeros(len(model.variables), np.int64))]

    def _proposal(self, picks: Picks) -> Proposal:
        self.model.settle(picks)
        peak, excused = (
            self.footprint.over_time(picks[self.model.classes]).max(),
            self.model.excused(picks) * self.excusing,
        )
        return Proposal(picks, self.model.seconds(picks) - excused, peak, excused, {})

    def held(self, proposal: Proposal, moments: Sequence[int] | None = None) -> float:
        """The bytes that are priced: the mean over the moments that are watched."""
        moments = self.moments if moments is None else moments
        for moment in (moment for moment in moments if moment not in proposal.held):
            proposal.held[moment] = self.messages.held(self._at(moment), proposal.picks)
        return sum(proposal.held[moment] for moment in moments) / max(len(moments), 1)

    def watch(self, *proposals: Proposal, room: float = 0.0) -> None:
        """Prices memory at those of the fullest moments so far at which the proposals are furthest from fitting."""
        self.known |= {self.footprint.fullest_moment(x.picks[self.model.classes]) for x in proposals}

        def least(moments: Sequence[int]) -> tuple[float, float]:
            """The seconds of the best mixture that fits then, and the least that any proposal holds."""
            points = [x._replace(peak=self.held(x, moments)) for x in self.proposals]
            fast, lean = _bracket(points, room)
            return (mixed_seconds(fast, lean, room), 0) if lean else (math.inf, min(x.peak for x in points))

        known = sorted(self.known)
        self.moments = max([*itertools.combinations(known, 1), *itertools.combinations(known, 2), (*known,)], key=least)

    def round(self, price: float) -> Proposal:
        """A good proposal at this many seconds per byte."""
        messages, penalties = self.messages, [(price / len(self.moments), self._at(x)) for x in self.moments if price]
        messages.reprice(penalties)
        best = min(self.proposals, key=lambda x: x.seconds + price * self.held(x)).picks
        if self.is_exact:
            while (
                self.model.settle(best := self._improved([best], [best] * len(best))) > 0 and not self.budget.is_spent
            ):
                messages.reprice(penalties)
            self._exact = messages.cost(best)
        else:
            sweeps = SWEEPS_PER_ROUND if self._ranked and not self.is_wide else FIRST_SWEEPS
            for number in range(sweeps):
                messages.sweep(heavy_only=number < sweeps - 1)
            self.budget.spend((sweeps + 2) * len(messages.pairs), (sweeps + 2) * messages.entries)
            self._ranked = [*map(messages.ranked, range(len(best)))]
            best = self._improved([best, messages.decode()], self._ranked)
        self.proposals.append(self._proposal(best))
        return self.proposals[-1]

    def bound(self) -> float:
        """On any plan's cost at the price of the last round."""
        if self.is_exact:
            return self._exact
        # Folded layers may differ from each other, which only message passing allows for.
        return self.bounding.bound(self.messages, self._ranked) if self.bounding else self.messages.bound()

    def widen(self) -> bool:
        """From now on, rounds take longer and choose among more picks. False if they already did."""
        if self.is_wide or self.is_exact:
            return False
        self.elimination, self.is_wide = Elimination(self.model, WIDE), True
        return True

    def glance(self) -> tuple[Proposal, float]:
        """A rough proposal with no price on memory, whose prices are not settled, and a bound."""
        for _ in range(2):
            self.messages.sweep(heavy_only=True)
        picks = self.messages.decode()
        peak = self.footprint.over_time(picks[self.model.classes]).max()
        return Proposal(picks, self.model.seconds(picks), peak, 0.0, {}), self.messages.bound()

    def _improved(self, starts: list[Picks], ranked: list[Picks]) -> Picks:
        self.budget.spend(3 * len(self.messages.pairs), self.elimination.entries + self.messages.entries)
        return self.elimination.improve(self.messages, ranked, starts, self.excusing)

    def bracket(self, room: float) -> tuple[Proposal, Proposal | None]:
        return _bracket(self.proposals, room)


def _bracket(proposals: Sequence[Proposal], room: float) -> tuple[Proposal, Proposal | None]:
    """The proposals on either side of `room` whose mixture is cheapest. If the fastest fits, it is both."""
    fastest = min(proposals, key=lambda x: (x.seconds, x.peak))
    fitting = [x for x in proposals if x.peak <= room]
    if fastest.peak <= room or not fitting:
        return fastest, fastest if fitting else None
    pairs = ((fast, lean) for fast in proposals if fast.peak > room for lean in fitting)
    return min(pairs, key=lambda pair: mixed_seconds(pair[0], pair[1], room))


def mixed_seconds(fast: Proposal, lean: Proposal, room: float) -> float:
    if fast is lean:
        return fast.seconds
    return lean.seconds - max(lean.seconds - fast.seconds, 0) * (room - lean.peak) / (fast.peak - lean.peak)
