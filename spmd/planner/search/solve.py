"""The search from end to end: price memory until a plan fits, lower it, and check its true peak."""

from __future__ import annotations

import math

from spmd.graph.ir import Layers
from spmd.mesh.cluster import Cluster
from spmd.mesh.dialects import Dialect
from spmd.planner.chosen import Chosen, Finish
from spmd.planner.layers import split
from spmd.planner.problem import Assignment, Problem
from spmd.planner.search.assigning import assignment_of
from spmd.planner.search.blending import Blend, blend
from spmd.planner.search.branching import Limits, within
from spmd.planner.search.elimination import Elimination
from spmd.planner.search.footprint import Footprint
from spmd.planner.search.model import Budget, Model, Picks
from spmd.planner.search.options import groupings
from spmd.planner.search.relaxation import Relaxation, mixed_seconds

# The search ends at this gap, or when so many rounds have narrowed it by less than this share of it.
GAP, PATIENCE, PROGRESS = 0.009, 3, 0.1
# Above this gap it has twice the patience.
POOR_GAP = 0.01
# While rounds have taken less than so many seconds, it goes on to this gap, as named strategies often lie within GAP.
CHEAP_SECONDS, FINE_GAP = 0.25, 2e-4
# The first price makes all memory worth this share of the time. It grows until something fits.
FIRST_SHARE, GROWTH, LAST_SHARE = 0.1, 3.0, 1e3
# The round without a price is left out if a rough plan holds this many times the cap.
OVERFULL = 1.5
# What a plan whose layers are slow to lower is first taken to hold beyond its footprint, as a share of the cap.
MARGIN = 0.01
MOST_CHECKS = 6
# Graphs with no more decisions than this are searched exhaustively, for at most so many seconds.
SMALL, EXHAUSTIVE_SECONDS = 40, 3.0
ROUNDING = 1e-9


def search(
    problem: Problem,
    cluster: Cluster,
    cap: int | None,
    time_limit: float,
    finish: Finish,
    dialect: Dialect | None = None,
    seed: Assignment | None = None,
) -> Chosen:
    """The fastest plan found that fits the cap, or if there is none, the leanest."""
    ways, found, bound = groupings(problem, cluster), list[Chosen](), math.inf
    for groups in ways:
        state = _Search(Model(problem, cluster, groups, dialect, seed), cap or math.inf, time_limit / len(ways), finish)
        state.best = min((x.objective for x in found), default=math.inf)
        found += filter(None, [state.run()])
        bound = min(bound, state.bound)
    chosen = min(found, key=lambda x: x.objective) if found else state.leanest()
    chosen.cap, chosen.lower_bound = cap, max(0.0, min(bound, chosen.objective))
    return chosen


class _Search:
    def __init__(self, model: Model, cap: float, time_limit: float, finish: Finish) -> None:
        self.model, self.cap, self.time_limit, self.finish = model, cap, time_limit, finish
        self.footprint, self.elimination, self.budget = Footprint(model), Elimination(model), Budget(time_limit)
        self.relaxation = Relaxation(model, self.footprint, self.elimination, self.budget)
        self.is_small = len(model.network.decisions) <= SMALL
        # `best` is the objective of a plan that was found with other groups of axes.
        self.bound, self.price, self.price_of_bound, self.best = 0.0, 0.0, 0.0, math.inf

    def run(self) -> Chosen | None:
        chosen = self._fitting()
        if self.is_small and not (chosen and self.bound >= chosen.objective * (1 - ROUNDING)):
            chosen = self._exhaust(chosen)
        return chosen

    def _lowered(self, picks: Picks, lean: Picks | None = None, count: int = 0) -> Chosen:
        """The first `count` layers of the scans follow the `lean` picks."""
        model = self.model
        self.budget.spend(decisions=len(picks) + 10)
        assignment = fast = assignment_of(model, picks)
        if lean is not None:
            slim = assignment_of(model, lean)
            assignment = split(fast, lambda x: [(Layers(x.start, count), slim), (Layers(count, x.stop), fast)])
        return Chosen.of(assignment, model.cluster, self.finish)

    def _fits(self, chosen: Chosen) -> bool:
        return self.cap == math.inf or chosen.memory.peak_bytes <= self.cap

    def _fitting(self) -> Chosen | None:
        """The footprint misses some copies, so if a plan's true peak is too high, it is given less room."""
        room, measured = self.cap, False
        for _ in range(MOST_CHECKS):
            aim = room if measured or self.model.problem.graph.layered else room * (1 - MARGIN)
            if (found := self._converge(room, aim)) is None:
                return None
            mixed = found.picks, found.lean, found.layers
            if self._fits(chosen := self._lowered(*mixed)):
                return chosen
            excess = chosen.memory.peak_bytes - self.cap
            room, measured = self.footprint.over_time(*mixed).max() - excess * (1 + measured), True
        return None

    def _converge(self, room: float, aim: float) -> Blend | None:
        """A mixture of proposals is made to hold at most `aim`."""
        relaxation, gaps = self.relaxation, list[float]()
        if not (self.is_small or relaxation.moments) and room < math.inf:
            rough, least = relaxation.glance()
            if rough.peak > OVERFULL * room:
                relaxation.watch(rough, room=room)
                self.price = FIRST_SHARE * least / room
        while True:
            latest = relaxation.round(self.price)
            fast, lean = relaxation.bracket(room)
            if latest.peak < OVERFULL * room or lean is not None or self.best < math.inf:
                bound = relaxation.bound() - (self.price * self.cap if self.price else 0)
                self.bound, self.price_of_bound = max((self.bound, self.price_of_bound), (bound, self.price))
            is_beaten = self.bound >= self.best * (1 - GAP)
            if lean is None:
                if is_beaten or not fast.peak or self.price * fast.peak >= LAST_SHARE * fast.seconds:
                    return None
                relaxation.watch(latest, room=room)
                # A first proposal that nearly fits needs only a small step.
                growth = OVERFULL if len(relaxation.proposals) == 2 and latest.peak < OVERFULL * room else GROWTH
                self.price = max(self.price * growth, FIRST_SHARE * fast.seconds / fast.peak)
                continue
            mixed = Blend(fast.picks[self.model.classes])
            if fast is not lean:
                mixed = blend(self.model, self.footprint, fast.picks, lean.picks, aim)
            seconds = min(fast.seconds + mixed.extra, mixed_seconds(fast, lean, room)) + max(fast.excused, lean.excused)
            gaps.append(1 - self.bound / seconds if seconds else 0)
            patience = PATIENCE * (2 if relaxation.is_wide and gaps[-1] > POOR_GAP else 1)
            is_stuck = len(gaps) > patience and gaps[-1] > gaps[-1 - patience] * (1 - PROGRESS)
            is_cheap = self.time_limit - self.budget.seconds < CHEAP_SECONDS
            goal = ROUNDING if self.is_small else FINE_GAP if is_cheap else GAP
            if is_stuck and gaps[-1] > GAP and relaxation.widen():
                gaps, is_stuck = gaps[-1:], False
            if gaps[-1] <= goal or is_stuck or is_beaten or self.budget.is_spent:
                return mixed
            if fast is not lean:
                relaxation.watch(fast, lean, room=room)
            saved = relaxation.held(fast) - relaxation.held(lean)
            self.price = max(lean.seconds - fast.seconds, 0) / saved if saved > 0 else 0.0
            if relaxation.is_wide and len(gaps) % 2:
                # Poor proposals suggest a poor price, at which no better ones are found.
                self.price = self.price_of_bound

    def leanest(self) -> Chosen:
        """It starts afresh and ignores the cap, so the memory that it names is sure to be accepted as one."""
        self.model.forget()
        self.budget = Budget(self.time_limit)
        relaxation = self.relaxation = Relaxation(self.model, self.footprint, self.elimination, self.budget)
        latest = relaxation.round(0.0)
        share = FIRST_SHARE
        while share < LAST_SHARE and latest.peak:
            relaxation.watch(latest)
            latest = relaxation.round(share * relaxation.proposals[1].seconds / latest.peak)
            share *= GROWTH
        distinct = {x.picks.tobytes(): x for x in sorted(relaxation.proposals, key=lambda x: (x.peak, x.seconds))}
        best = None
        for proposal in list(distinct.values())[:MOST_CHECKS]:
            if best is None or proposal.peak < best.memory.peak_bytes:
                chosen = self._lowered(proposal.picks[self.model.classes])
                best = chosen if best is None or chosen.memory.peak_bytes < best.memory.peak_bytes else best
        assert best is not None
        if self.is_small:
            self.budget = Budget(min(self.time_limit, EXHAUSTIVE_SECONDS))
            limits = Limits(math.inf, best.memory.peak_bytes - 1)
            leaner = within(limits, relaxation.messages, self.footprint, self.budget, lean_first=True)
            for picks in () if self._fits(best) else leaner:
                if (chosen := self._lowered(picks[self.model.classes])).memory.peak_bytes <= limits.bytes:
                    best, limits.bytes = chosen, chosen.memory.peak_bytes - 1
                    if self._fits(best):
                        break
        return best

    def _exhaust(self, best: Chosen | None) -> Chosen | None:
        """Tries the plans that may beat `best`, the fastest first."""
        self.budget = Budget(min(self.time_limit, EXHAUSTIVE_SECONDS))
        limits = Limits(best.objective * (1 - ROUNDING) if best else math.inf, self.cap)
        for picks in within(limits, self.relaxation.messages, self.footprint, self.budget):
            self.model.settle(picks)
            is_faster = self.model.seconds(picks) < limits.seconds
            if is_faster and self._fits(chosen := self._lowered(picks[self.model.classes])):
                best, limits.seconds = chosen, self.model.seconds(picks) * (1 - ROUNDING)
        self.bound = max(self.bound, min(limits.reached, limits.seconds))
        return best
