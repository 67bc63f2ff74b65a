"""The exact minimum over a few labels for each class, by eliminating the classes one by one.

Message passing tells which labels are promising, but where several are equally so it may pick some that do not go
together. This finds the best combination. A small graph keeps all its labels, and is solved outright.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import numpy as np

from spmd.mesh.block import Array
from spmd.planner.search.messages import Messages
from spmd.planner.search.model import Labels, Model

LARGEST_TABLE = 1 << 16


class Elimination:
    """`scopes` has, for each class in the order of elimination, itself and the later ones that it is joined to."""

    def __init__(self, model: Model) -> None:
        self.domains = [len(variable.sockets[0].layouts) for variable in model.variables]
        self.scopes = _scopes(self.domains, [edge.ends for edge in model.edges])
        self.rank = {scope[0]: position for position, scope in enumerate(self.scopes)}
        self.widths = self._widths()
        self.is_exact = self.widths == self.domains
        self.entries = sum(math.prod(self.widths[number] for number in scope) for scope in self.scopes)

    def _widths(self) -> list[int]:
        """How many labels each class can keep."""
        widths = list(self.domains)
        for scope in sorted(self.scopes, key=len, reverse=True):
            while math.prod(widths[number] for number in scope) > LARGEST_TABLE:
                widest = max(scope, key=widths.__getitem__)
                widths[widest] = widths[widest] * 7 // 8
        return widths

    def improve(self, messages: Messages, proposals: Sequence[Labels], excusing: bool) -> Labels:
        """No worse than the first proposal, nor, unless the graph is very dense, than the second."""
        kept = []
        for number, (width, proposed) in enumerate(zip(self.widths, zip(*proposals))):
            if width == self.domains[number]:
                kept.append(np.arange(width))
                continue
            ranked = np.argsort(messages.outlook(number), kind="stable")[:width].tolist()
            kept.append(np.array([*dict.fromkeys((*proposed, *ranked))][:width]))
        buckets: list[list[tuple[Sequence[int], Array]]] = [
            [((n,), own[kept[n]])] for n, own in enumerate(messages.own)
        ]
        for pair in messages.pairs:
            first, second = sorted(pair, key=lambda end: self.rank[end.owner])
            rows, columns = (end.spread[kept[end.owner]] for end in (first, second))
            share = 1 - first.edge.hidden * excusing
            if first.owner == second.owner:
                buckets[first.owner].append(((first.owner,), share * second.costs[rows, columns]))
            else:
                buckets[first.owner].append(((first.owner, second.owner), share * second.costs[rows][:, columns]))
        for number, *rest in self.scopes:
            total: Array = np.zeros(())
            for members, table in sorted(buckets[number], key=lambda term: term[1].size):
                total = total + table.reshape([self.widths[n] if n in members else 1 for n in (number, *rest)])
            if rest:
                buckets[rest[0]].append((rest, total.min(0)))
        picks: dict[int, int] = {}
        for number, *_ in reversed(self.scopes):
            terms = (table.T[tuple(picks[n] for n in members[:0:-1])] for members, table in buckets[number])
            picks[number] = int(np.argmin(sum(terms)))
        return np.array([labels[picks[number]] for number, labels in enumerate(kept)], np.int64)


def _scopes(domains: Sequence[int], edges: Sequence[tuple[int, int]]) -> list[tuple[int, ...]]:
    """Next is always the class whose elimination joins the fewest that were apart."""
    around: list[set[int]] = [set() for _ in domains]
    for a, b in edges:
        if a != b:
            around[a].add(b)
            around[b].add(a)

    def score(number: int) -> tuple[int, int, int]:
        others = around[number]
        return sum(len(others - around[other]) - 1 for other in others), len(others), number

    scores = [score(number) for number in range(len(domains))]
    heap, ranks = sorted(scores), dict[int, int]()
    while heap:
        if (number := (top := heapq.heappop(heap))[-1]) in ranks or top != scores[number]:
            continue
        ranks[number] = len(ranks)
        for other in around[number]:
            around[other] |= around[number]
            around[other] -= {other, number}
        for other in sorted(around[number]):
            scores[other] = score(other)
            heapq.heappush(heap, scores[other])
    return [(number, *sorted(around[number], key=ranks.__getitem__)) for number in ranks]
