"""The exact minimum over a few picks for each class, by eliminating the classes one by one.

Message passing tells which picks are promising, but where several are equally so it may take some that do not go
together. This finds the best combination. A small graph keeps all its picks, and is solved outright.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from spmd.mesh.block import Array
from spmd.planner.search.messages import End, Messages
from spmd.planner.search.model import Model, Picks

# The most entries of a table: as a rule, and once the search is stuck.
NARROW, WIDE = 1 << 16, 1 << 19
# For each class, the terms of which it is the first to be eliminated: their classes, and a table over those.
Buckets = list[list[tuple[Sequence[int], Array]]]


class Elimination:
    """`scopes` has, for each class in the order of elimination, itself and the later ones that it is joined to."""

    def __init__(self, model: Model, largest: int = NARROW, heavy_only: bool = False) -> None:
        self.domains = [len(variable.ports[0].layouts) for variable in model.variables]
        self.counted = [is_heavy or not heavy_only for is_heavy in model.heavy]
        self.scopes = _scopes(self.domains, [edge.ends for edge in itertools.compress(model.edges, self.counted)])
        self.rank = {scope[0]: position for position, scope in enumerate(self.scopes)}
        self.widths = self._widths(largest)
        self.is_exact = self.widths == self.domains
        self.entries = sum(math.prod(self.widths[number] for number in scope) for scope in self.scopes)

    def _widths(self, largest: int) -> list[int]:
        """How many picks each class can keep."""
        widths = list(self.domains)
        for scope in sorted(self.scopes, key=len, reverse=True):
            while math.prod(widths[number] for number in scope) > largest:
                widest = max(scope, key=widths.__getitem__)
                widths[widest] = widths[widest] * 7 // 8
        return widths

    def _ordered(self, pair: tuple[End, End]) -> tuple[End, End]:
        return pair if self.rank[pair[0].owner] <= self.rank[pair[1].owner] else pair[::-1]

    def improve(self, messages: Messages, ranked: Sequence[Picks], starts: Sequence[Picks], excusing: bool) -> Picks:
        """No worse than the first start, nor, unless the graph is very dense, than the second."""
        kept = [
            np.arange(width) if width == domain else np.array([*dict.fromkeys((*own, *order[:width].tolist()))][:width])
            for width, domain, order, own in zip(self.widths, self.domains, ranked, zip(*starts))
        ]
        buckets: Buckets = [[((n,), own[kept[n]])] for n, own in enumerate(messages.own)]
        for first, second in map(self._ordered, messages.pairs):
            rows, columns = first.spread[kept[first.owner]], second.spread[kept[second.owner]]
            share = 1 - first.edge.hidden * excusing
            if first.owner == second.owner:
                buckets[first.owner].append(((first.owner,), share * second.costs[rows, columns]))
            else:
                buckets[first.owner].append(((first.owner, second.owner), share * second.costs[rows[:, None], columns]))
        self._eliminate(buckets)
        picks: dict[int, int] = {}
        for number, *_ in reversed(self.scopes):
            terms = (table.T[tuple([picks[n] for n in members[:0:-1]])] for members, table in buckets[number])
            picks[number] = int(sum(terms).argmin())  # type: ignore[union-attr]
        return np.array([own[picks[number]] for number, own in enumerate(kept)], np.int64)

    def bound(self, messages: Messages, ranked: Sequence[Picks]) -> float:
        """On the cost of any picks. Each class's last pick stands for all the rest, at the least of their costs.

        Message passing alone lets a class be half one pick and half another, and this mostly does not.
        """
        groups, total = [np.arange(width) for width in self.widths], 0.0
        buckets: Buckets = [
            [((n,), np.minimum.reduceat(messages.belief(n)[order], groups[n]))] for n, order in enumerate(ranked)
        ]

        def merged(costs: Array, end: End) -> Array:
            """From a row for each layout, one for each pick that is kept and one for the rest."""
            kept, own = self.widths[end.owner] - 1, end.spread[ranked[end.owner]]
            rows = costs[own[: kept + 1]]
            if len(own) > kept + 1:
                rows[kept] = np.minimum.reduce(costs[np.bincount(own[kept:]).nonzero()[0]])
            return rows

        for pair, is_counted in zip(messages.pairs, self.counted):
            (first, second), a, b = (ends := self._ordered(pair)), ends[0].owner, ends[1].owner
            if a == b or not is_counted:
                total += second.reduced().min()
                continue
            buckets[a].append(((a, b), merged(merged(second.reduced(), first).T, second).T))
        return total + self._eliminate(buckets)

    def _eliminate(self, buckets: Buckets) -> float:
        least = 0.0
        for first, *others in self.scopes:
            # A class with one pick gets no dim, since a dense graph would need more than NumPy has.
            joined = {n for members, _ in buckets[first] for n in members if self.widths[n] > 1}
            scope, total = [first, *(n for n in others if n in joined)], np.zeros(())
            for members, table in sorted(buckets[first], key=lambda term: term[1].size):
                total = total + table.reshape([self.widths[n] if n in members else 1 for n in scope])
            if scope[1:]:
                buckets[scope[1]].append((scope[1:], np.minimum.reduce(total)))
            else:
                least += total.min()
        return least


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
