"""Branch and bound over the picks of a small graph, for the exact answer under a memory cap."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.process_mesh import Ints
from spmd.planner.search.footprint import Footprint
from spmd.planner.search.messages import Messages
from spmd.planner.search.model import Budget, Edge, Model, Picks

SWEEPS = 8


@dataclass
class Limits:
    """The caller lowers these as it finds better plans. All picks below `reached` seconds have been offered."""

    seconds: float
    bytes: float
    reached: float = 0.0


def within(
    limits: Limits, messages: Messages, footprint: Footprint, budget: Budget, lean_first: bool = False
) -> Iterator[Picks]:
    """All picks that may cost less than the limit in seconds and need no more than that in bytes.

    The fastest come first, or the leanest. It stops early if the budget is spent. The graph must not be folded.
    """
    messages.reprice()
    for _ in range(SWEEPS):
        messages.sweep()
    order, rank = messages.order, np.argsort(messages.order)
    beliefs = [messages.belief(number) for number in range(len(order))]
    ahead: list[list[tuple[int, Array]]] = [[] for _ in order]
    for pair in messages.pairs:
        first, second = sorted(pair, key=lambda end: rank[end.owner])
        costs = second.reduced()[first.spread][:, second.spread]
        if first.owner == second.owner:
            beliefs[first.owner] = beliefs[first.owner] + costs.diagonal()
        else:
            beliefs[first.owner] = beliefs[first.owner] + (least := costs.min(1))
            ahead[first.owner].append((second.owner, costs - least[:, None]))
    holds = footprint.by_pick()
    leanest = [held.min(0) for held in holds]
    is_wasteful, numbers = _waste_test(messages.model, rank), itertools.count()
    root = beliefs, sum(belief.min() for belief in beliefs), np.sum(leanest, 0), np.zeros(len(order), np.int64)
    heap = [(0.0, 0, 0, root)]
    while heap and not budget.is_spent:
        _, height, _, (beliefs, bound, held, picks) = heapq.heappop(heap)
        if not (bound < limits.seconds and held.max() <= limits.bytes):
            continue
        if not lean_first:
            limits.reached = bound
        if -height == len(order):
            yield picks
            continue
        own = beliefs[number := order[-height]]
        bounds, needs = bound - own.min() + own, held - leanest[number] + holds[number]
        peaks = needs.max(1)
        for pick in np.flatnonzero((bounds < limits.seconds) & (peaks <= limits.bytes)).tolist():
            budget.spend(branches=1)
            taken, total, following = picks.copy(), bounds[pick], list(beliefs)
            taken[number] = pick
            for other, costs in ahead[number]:
                before, following[other] = following[other].min(), following[other] + costs[pick]
                if (total := total + following[other].min() - before) == np.inf:
                    break
            if total < limits.seconds and not is_wasteful(number, taken):
                # Rounded, so that of equally good branches the deepest is followed to its end.
                key = peaks[pick] if lean_first else float(f"{total:.11e}")
                heapq.heappush(heap, (key, height - 1, next(numbers), (following, total, needs[pick].copy(), taken)))
    if not (lean_first or budget.is_spent):
        limits.reached = limits.seconds


def _waste_test(model: Model, rank: Ints) -> Callable[[int, Picks], bool]:
    """Whether a class's pick settles that some value is kept, or made again, for no reader."""
    decided: dict[int, list[tuple[int, list[Edge]]]] = {}
    for number, (decision, *_) in enumerate(model.folding.members):
        if model.network.decisions[decision].optional:
            edges = [edge for edge in model.edges if edge.ends[0] == number and edge.rounds]
            last = max([number, *(edge.ends[1] for edge in edges)], key=rank.__getitem__)
            decided.setdefault(last, []).append((number, edges))

    def is_wasteful(last: int, picks: Picks) -> bool:
        return any(
            picks[number] < len(model.variables[number].ports[0].layouts) - 1
            and all(edge.entry(picks)[1] == edge.ports[1].table.absent for edge in edges)
            for number, edges in decided.get(last, ())
        )

    return is_wasteful
