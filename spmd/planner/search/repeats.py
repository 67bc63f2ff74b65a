"""Finds the repeated layers of a graph, as runs in which its sequence of ops repeats itself."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import lru_cache

import numpy as np

from spmd.mesh.process_mesh import Ints
from spmd.planner.problem import Problem
from spmd.rules.strategies import Call

# Smaller graphs are searched as they are. A repeat must have this many rounds, and save this many ops.
LARGE, FEWEST_ROUNDS, FEWEST_SAVED = 100, 3, 16
LONGEST_PERIOD = 1024


def numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


@lru_cache(maxsize=1 << 12)
def _likeness(call: Call) -> Hashable:
    """All that strategies and their costs depend on. Attributes such as a random key are not part of it."""
    return call.op, call.types, call.results, call.flops_per_point, repr([x.rule for x in call.signatures])


def _repeats(tokens: Ints) -> Ints:
    """For each position, the first one that it repeats. Runs that save the most are taken first."""
    firsts, runs = np.arange(len(tokens)), []
    for period in range(1, min(LONGEST_PERIOD, len(tokens) // FEWEST_ROUNDS) + 1):
        equal, least = tokens[period:] == tokens[:-period], max((FEWEST_ROUNDS - 1) * period, FEWEST_SAVED)
        if np.count_nonzero(equal) >= least:
            edges = np.flatnonzero(np.diff(equal, prepend=False, append=False)).reshape(-1, 2)
            runs += [(a - b, period, a, b + period) for a, b in edges[edges[:, 1] - edges[:, 0] >= least].tolist()]
    taken = np.zeros(len(tokens), bool)
    for _, period, start, stop in sorted(runs):
        free = start + np.flatnonzero(~taken[start:stop])
        if len(free) >= max(FEWEST_ROUNDS * period, FEWEST_SAVED + period) and free[-1] - free[0] < len(free):
            free = free[: len(free) - len(free) % period]
            firsts[free], taken[free] = free[0] + (free - free[0]) % period, True
    return firsts


def roles_of(problem: Problem) -> list[int]:
    """A number for each choice, the same for those that are alike and in the same place in their layers."""
    choices = problem.choices
    if len(problem.graph.nodes) < LARGE or problem.graph.layered:
        return list(range(len(choices)))
    likenesses = {call: _likeness(call) for call in {choice.call for choice in choices}}
    numbers = dict(zip(likenesses, numbered(likenesses.values())))
    tokens = numbered(
        (numbers[x.call], x.fixed, *((x.node.source, x.node.backward, x.node.loops) if x.node else (x.reads, x.writes)))
        for x in choices
    )
    roles: list[Hashable] = list(_repeats(np.array(tokens)).tolist())
    for index, choice in enumerate(choices):
        if choice.node is None:
            ends = problem.readers[choice.writes[0]] if choice.writes else [problem.makers[choice.reads[0]]]
            around = tuple((roles[other] if choices[other].node else None, slot) for other, slot in ends)
            roles[index] = numbers[choice.call], choice.fixed, bool(choice.writes), around
    return numbered(roles)
