"""Tree-reweighted message passing (TRW-S): good picks, and a lower bound on the cost of any picks.

A message moves cost from an edge to the class at one of its ends, which changes no total. So whatever the
messages are, the least costs of all classes and edges add up to a lower bound. Sweeps raise it.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.process_mesh import Ints
from spmd.planner.search.footprint import Held
from spmd.planner.search.model import Edge, Model, Picks

_minimum, _minima = np.minimum.reduce, np.minimum.reduceat


class End:
    """An edge as one of its classes sees it. `costs[theirs, ours]` and `message` are over the layouts in use."""

    other: End
    message: Array
    costs: Array
    # The costs in float32, for speed. Any messages give a bound, however they were rounded.
    rough: Array

    def __init__(self, edge: Edge, side: int, groupings: dict[int, tuple[Ints, ...]]) -> None:
        self.edge, self.owner, layouts = edge, edge.ends[side], edge.ports[side].layouts
        if id(layouts) not in groupings:
            order = np.argsort(layouts, kind="stable")
            used, starts = np.unique(layouts[order], return_index=True)
            groupings[id(layouts)] = used, np.searchsorted(used, layouts), order, starts
        self.layouts, self.spread, self.by_layout, self.starts = groupings[id(layouts)]
        # Whether each pick has a layout of its own, in order.
        self.is_plain = len(self.layouts) == len(layouts) and bool((self.layouts == layouts).all())
        self.side, self.place = side, edge.places[side]
        self.message, self.share = np.zeros(len(self.layouts), np.float32), 0.0

    def offer(self) -> Array:
        """The least that the edge costs for each of our layouts."""
        return _minimum(self.costs - self.other.message[:, None])

    def reduced(self) -> Array:
        return self.costs - self.other.message[:, None] - self.message


class Messages:
    """The bound holds for plans in which repeated layers differ from each other, too.

    The first layer's input comes by another edge than the other layers' do. Such edges are `shared`: they carry
    the same message per link. So all the decisions of a class have one belief, whose least cost bounds each of them.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.order = model, _closing_order(model)
        self.ends: list[list[End]] = [[] for _ in self.order]
        self.pairs = []
        groupings: dict[int, tuple[Ints, ...]] = {}
        for edge in model.edges:
            source, target = End(edge, 0, groupings), End(edge, 1, groupings)
            source.other, target.other = target, source
            self.ends[source.owner].append(source)
            self.ends[target.owner].append(target)
            self.pairs.append((source, target))
        self.shared: list[list[list[End]]] = [[] for _ in self.order]
        self.earlier: list[list[End]] = [[] for _ in self.order]
        self.later: list[list[End]] = [[] for _ in self.order]
        rank = np.argsort(self.order).tolist()
        for number in self.order:
            self._arrange(number, rank)
        heavy = {id(edge) for edge, is_heavy in zip(model.edges, model.heavy) if is_heavy}
        self.heavy_order = [n for n in self.order if any(id(end.edge) in heavy for end in self.ends[n])]
        self.entries = sum(len(source.layouts) * len(target.layouts) for source, target in self.pairs)
        self.reprice()

    def _arrange(self, number: int, rank: list[int]) -> None:
        """Sorts a class's edges by whether they lead back or on. Of shared ones, that with the most links leads."""
        groups: dict[object, list[End]] = {}
        for end in sorted(self.ends[number], key=lambda end: -end.edge.copies):
            groups.setdefault(end.place if end.place >= 0 else end, []).append(end)
        links = {False: 0, True: 0}
        for group in groups.values():
            is_later = (rank[group[0].other.owner], group[0].other.side) > (rank[number], group[0].side)
            (self.later if is_later else self.earlier)[number].append(group[0])
            links[is_later] += sum(end.edge.copies for end in group)
        self.shared[number] = [group for group in groups.values() if len(group) > 1]
        for end in self.ends[number]:
            end.share = end.edge.copies / max(links.values())

    def reprice(self, penalties: Sequence[tuple[float, Held]] = ()) -> None:
        """Takes up the model's present prices, with so many seconds for each byte that is held at some moments."""
        self.own = [variable.copies * variable.seconds() for variable in self.model.variables]
        made: dict[tuple[int, bytes, bytes, int], tuple[Array, ...]] = {}
        for source, target in self.pairs:
            table, scale = source.edge.ports[0].table, source.edge.copies * source.edge.rounds
            if (key := (id(table), source.layouts.tobytes(), target.layouts.tobytes(), scale)) not in made:
                costs = table.seconds.take(source.layouts, 0).take(target.layouts, 1)
                made[key] = _forms(np.multiply(costs, scale, out=costs) if scale else np.zeros_like(costs))
            target.costs, source.costs, target.rough, source.rough = made[key]
        for price, held in penalties:
            for own, sizes in zip(self.own, held.variables):
                own += price * sizes
            for number, sizes in held.edges.items():
                source, target = self.pairs[number]
                target.costs, source.costs, target.rough, source.rough = _forms(target.costs + price * sizes)

    def belief(self, number: int) -> Array:
        belief = self.own[number].copy()
        for end in self.ends[number]:
            belief += end.message if end.is_plain else end.message.take(end.spread)
        return belief

    def ranked(self, number: int) -> Picks:
        """The most promising picks first: by their belief, with all that the edges around them still hold."""
        outlook = self.own[number]
        for end in self.ends[number]:
            outlook = outlook + _minimum(end.rough - end.other.message[:, None])[end.spread]
        return outlook.argsort(kind="stable")

    def sweep(self, heavy_only: bool = False) -> None:
        """Forwards, then backwards: each class draws on the edges behind it, and passes shares to those ahead."""
        forwards = self.heavy_order if heavy_only else self.order
        for order, behind, ahead in ((forwards, self.earlier, self.later), (forwards[::-1], self.later, self.earlier)):
            for number in order:
                for end in behind[number]:
                    end.message = _minimum(end.rough - end.other.message[:, None])
                if self.shared[number]:
                    self._draw_together(number)
                if ahead[number]:
                    belief = self.belief(number)
                    belief = (belief - _minimum(belief)).astype(np.float32)
                    for end in ahead[number]:
                        least = belief if end.is_plain else _minima(belief.take(end.by_layout), end.starts)
                        end.message = end.message - end.share * least
                    for leader, *followers in self.shared[number]:
                        for end in followers:
                            end.message = leader.message * (end.edge.copies / leader.edge.copies)

    def _draw_together(self, number: int) -> None:
        """The best message that the edges at one place can have in common, per link."""
        for group in self.shared[number]:
            leader = group[0]
            rest = self.belief(number) - np.sum([end.message for end in group], 0)[leader.spread]
            rest = _minima(rest[leader.by_layout], leader.starts) / self.model.variables[number].copies
            offers = [end.offer() / end.edge.copies for end in group]
            common = _minimum([offer - _minimum(offer + rest) for offer in offers])
            for end in group:
                end.message = common * end.edge.copies

    def bound(self) -> float:
        """On the cost of any picks, with the penalties."""
        classes = (_minimum(self.belief(number)) for number in self.order)
        return math.fsum((*classes, *(_minimum(source.offer() - source.message) for source, _ in self.pairs)))

    def held(self, held: Held, picks: Picks) -> float:
        pairs = ((sizes, *self.pairs[number]) for number, sizes in held.edges.items())
        edges = (sizes[a.spread[picks[a.owner]], b.spread[picks[b.owner]]] for sizes, a, b in pairs)
        return math.fsum((*(sizes[pick] for sizes, pick in zip(held.variables, picks.tolist())), *edges))

    def cost(self, picks: Picks) -> float:
        """With the penalties, at the prices that were last taken up."""
        edges = (b.costs[a.spread[picks[a.owner]], b.spread[picks[b.owner]]] for a, b in self.pairs)
        return math.fsum((*(own[pick] for own, pick in zip(self.own, picks)), *edges))

    def decode(self) -> Picks:
        """Each class in turn takes its best pick, given those already taken and the messages from the others."""
        picks = np.full(len(self.order), -1, np.int64)
        for number in self.order:
            costs = self.own[number]
            for end in self.ends[number]:
                if end.other.owner == number:
                    costs = costs + end.costs[end.other.spread, end.spread] / 2
                elif (theirs := picks[end.other.owner]) >= 0:
                    costs = costs + end.costs[end.other.spread[theirs]][end.spread]
                else:
                    costs = costs + end.message[end.spread]
            picks[number] = costs.argmin()
        return picks


def _forms(costs: Array) -> tuple[Array, ...]:
    return costs, costs.T, (rough := costs.astype(np.float32)), rough.T.copy()


def _closing_order(model: Model) -> list[int]:
    """Next is always the class with the most bytes joined to those before it, so that cycles close early."""
    around: list[list[tuple[int, float]]] = [[] for _ in model.variables]
    for edge in model.edges:
        for a, b in (edge.ends, edge.ends[::-1]):
            around[a].append((b, edge.weight))
    totals = [sum(weight for _, weight in edges) for edges in around]
    pulls, done = [0.0] * len(around), dict[int, None]()
    heap = sorted((0.0, -total, number) for number, total in enumerate(totals))
    while heap:
        if (number := heapq.heappop(heap)[-1]) not in done:
            done[number] = None
            for other, weight in around[number]:
                pulls[other] += weight
                heapq.heappush(heap, (-pulls[other], -totals[other], other))
    return list(done)
