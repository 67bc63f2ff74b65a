"""Branch and bound over the labels of a small graph, for the exact answer under a memory cap."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spmd.mesh.block import Array
from spmd.planner.search.budget import Budget
from spmd.planner.search.footprint import Footprint
from spmd.planner.search.messages import Messages
from spmd.planner.search.model import Labels

SWEEPS = 8


@dataclass
class Limits:
    """The caller lowers these as it finds better plans."""

    seconds: float
    bytes: float


def within(limits: Limits, messages: Messages, footprint: Footprint, budget: Budget) -> Iterator[Labels]:
    """All labels that may cost less than the limit in seconds and need no more than that in bytes.

    It stops early if the budget is spent. The graph must not be folded.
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
    holds = footprint.by_label()
    floors = [held.min(0) for held in holds]
    labels = np.zeros(len(order), np.int64)

    def descend(depth: int, beliefs: list[Array], bound: float, held: Array) -> Iterator[Labels]:
        if depth == len(order):
            yield labels.copy()
            return
        own = beliefs[number := order[depth]]
        bounds, needs = bound - own.min() + own, held - floors[number] + holds[number]
        peaks = needs.max(1)
        for label in np.argsort(own if limits.seconds < np.inf else peaks, kind="stable").tolist():
            if budget.is_spent or not (bounds[label] < limits.seconds and peaks[label] <= limits.bytes):
                continue
            budget.spend(branches=1)
            labels[number], total, following = label, bounds[label], list(beliefs)
            for other, costs in ahead[number]:
                before, following[other] = following[other].min(), following[other] + costs[label]
                if (total := total + following[other].min() - before) == np.inf:
                    break
            if total < limits.seconds:
                yield from descend(depth + 1, following, total, needs[label])

    return descend(0, beliefs, sum(belief.min() for belief in beliefs), np.sum(floors, 0))
