"""Chooses a plan by propagation or by search, and refuses one that does not fit."""

from __future__ import annotations

import gc
import math
import numbers
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from spmd.errors import Error, suggest
from spmd.mesh.cluster import Cluster
from spmd.mesh.dialects import DIALECTS, Dialect
from spmd.mesh.profiles import find_cluster, parse_bytes
from spmd.planner.chosen import Chosen, Finish
from spmd.planner.lower import lower
from spmd.planner.problem import Problem
from spmd.planner.propagate import propagate
from spmd.report.figures import memory_text
from spmd.report.text import size_text
from spmd.rules.op import OPS

DEFAULT_TIME_LIMIT = 30.0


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


def choose(problem: Problem, goal: Goal, donated: Collection[str], finish: Finish) -> Chosen:
    if goal.auto and problem.choices:
        from spmd.planner.search.solve import search

        cap = goal.memory or goal.cluster.memory
        chosen = search(problem, goal.cluster, cap, donated, goal.time_limit, finish, goal.dialect)
    else:
        lowered = lower(propagate(problem), goal.cluster, donated)
        chosen = Chosen(lowered, finish(lowered), cap=goal.memory)
    refuse_excess(chosen, goal)
    return chosen


def refuse_excess(chosen: Chosen, goal: Goal) -> None:
    if chosen.cap and (peak := chosen.memory.peak_bytes) > chosen.cap:
        cause = "No plan was found that fits in {}: the leanest needs" if goal.auto else "The plan exceeds {}: it needs"
        remedy = "use more ranks or a smaller batch" if goal.auto else "search with auto=True or --auto"
        raise Error(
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
