"""Chooses a plan by propagation or by search, and refuses one that does not fit."""

from __future__ import annotations

import gc
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from spmd.errors import Error, suggest
from spmd.mesh.cluster import Cluster
from spmd.mesh.dialects import DIALECTS, Dialect
from spmd.mesh.profiles import find_cluster, parse_bytes
from spmd.planner.chosen import Chosen, Finish
from spmd.planner.problem import Assignment, Problem
from spmd.planner.propagate import propagate
from spmd.report.figures import memory_text
from spmd.report.text import size_text
from spmd.rules.op import OPS
from spmd.sim.timeline import timeline_of

DEFAULT_TIME_LIMIT = 30.0
# A lower objective is worth a step this much slower, and no more.
SLOWER_STEP = 1.01
# From a cap and a seed.
Search = Callable[[int | None, Assignment | None], Chosen]


class DoesNotFit(Error):
    """A plan needs more memory than was allowed."""


class Goal(NamedTuple):
    auto: bool
    memory: int | None
    cluster: Cluster
    time_limit: float
    dialect: Dialect | None = None


def goal_of(auto: Any, memory: Any, cluster: Any, time_limit: Any) -> Goal:
    if auto not in (True, False, *DIALECTS):
        raise Error(f"auto is {auto!r}. Give True or False, or a framework to search for: {', '.join(DIALECTS)}.")
    if time_limit is not None and not (isinstance(time_limit, numbers.Real) and 0 < float(time_limit) < math.inf):
        raise Error(f"The time limit is {time_limit!r}. Give a positive number of seconds.")
    machines = find_cluster(cluster)
    if unknown := [name for name, _ in machines.slowdowns if name not in OPS]:
        raise Error(
            f"The cluster {machines.name} has a slowdown for {unknown[0]!r}, which is no op. {suggest(unknown[0], OPS)}"
        )
    cap = None if memory is None else parse_bytes(memory)
    return Goal(bool(auto), cap, machines, float(time_limit or DEFAULT_TIME_LIMIT), DIALECTS.get(auto))


def choose(problem: Problem, goal: Goal, finish: Callable[[Assignment], Chosen], search: Search) -> Chosen:
    """`finish` lowers what propagation gives. That is also the seed of a search, which must not do worse."""
    given, cap = problem.given, goal.memory or (goal.cluster.memory if goal.auto else None)
    is_searched = goal.auto and problem.choices
    is_seeded = not goal.dialect and (given.inputs or given.outputs or given.marks)
    seed = propagate(problem) if is_seeded or not is_searched else None
    found = [search(cap, seed)] if is_searched else []
    found += [finish(seed)] if seed else []
    found[0].cap = cap
    refuse_excess(chosen := found[best_of(found)], goal)
    return chosen


def choose_whole(problem: Problem, goal: Goal, finish: Finish) -> Chosen:
    def searched(cap: int | None, seed: Assignment | None) -> Chosen:
        from spmd.planner.search.solve import search

        return search(problem, goal.cluster, cap, goal.time_limit, finish, goal.dialect, seed)

    return choose(problem, goal, lambda assignment: Chosen.of(assignment, goal.cluster, finish), searched)


def best_of(found: Sequence[Chosen]) -> int:
    """Which to take of a searched plan and the baselines after it. That one gets the cap and the bound.

    The search minimises a sum, in which overlap and fusion have no part, so a baseline can have the faster step.
    """
    searched, cap = found[0], found[0].cap
    fitting = [n for n, x in enumerate(found) if found[1:] and (not cap or x.memory.peak_bytes <= cap)]
    if not any(fitting):
        return 0
    steps = {n: timeline_of(found[n].program).seconds for n in fitting}
    least = min(found[n].objective for n in fitting if n)
    best = min((n for n in fitting if found[n].objective <= least * (1 + 1e-9)), key=steps.__getitem__)
    if steps[best] > SLOWER_STEP * min(steps[n] for n in fitting if n):
        best = min(fitting, key=steps.__getitem__)
    found[best].cap, found[best].lower_bound = cap, min(searched.lower_bound or 0.0, least)
    return best


def refuse_excess(chosen: Chosen, goal: Goal) -> None:
    if chosen.cap and (peak := chosen.memory.peak_bytes) > chosen.cap:
        cause = "No plan was found that fits in {}: the leanest needs" if goal.auto else "The plan exceeds {}: it needs"
        remedy = "use more ranks or a smaller batch" if goal.auto else "search with auto=True or --auto"
        raise DoesNotFit(
            f"{cause.format(size_text(chosen.cap))} {size_text(peak)} ({peak} bytes) on a rank, for "
            f"{memory_text(chosen.memory)}. {_largest(chosen)} Allow that much memory, or {remedy}."
        )


def _largest(chosen: Chosen) -> str:
    held = (x for x in chosen.memory.buffers if x.first <= chosen.memory.peak_step <= x.last)
    largest = max(held, key=lambda buffer: buffer.nbytes)
    return f"The largest array is {chosen.program.slots[largest.slot].name}, {size_text(largest.nbytes)}."


@contextmanager
def no_collection() -> Iterator[None]:
    """Planning makes many small objects and drops few, so the collector's passes would only take time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
