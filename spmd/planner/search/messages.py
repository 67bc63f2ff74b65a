"""Tree-reweighted message passing (TRW-S): good labels, and a lower bound on the cost of any labels.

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
from spmd.planner.search.model import Edge, Labels, Model

_minimum, _minima = np.minimum.reduce, np.minimum.reduceat


class End:
    """An edge as one of its classes sees it. `costs[theirs, ours]` and `message` are over the layouts in use."""

    __slots__ = (
        "by_layout",
        "costs",
        "edge",
        "layouts",
        "message",
        "other",
        "owner",
        "place",
        "share",
        "side",
        "spread",
        "starts",
    )
    other: End
    costs: Array

    def __init__(self, edge: Edge, side: int, groupings: dict[int, tuple[Ints, ...]]) -> None:
        self.edge, self.owner, layouts = edge, edge.ends[side], edge.sockets[side].layouts
        if id(layouts) not in groupings:
            order = np.argsort(layouts, kind="stable")
            used, starts = np.unique(layouts[order], return_index=True)
            groupings[id(layouts)] = used, np.searchsorted(used, layouts), order, starts
        self.layouts, self.spread, self.by_layout, self.starts = groupings[id(layouts)]
        self.side, self.place = side, edge.places[side]
        self.message, self.share = np.zeros(len(self.layouts)), 0.0

    def offer(self) -> Array:
        """The least that the edge costs for each of our layouts."""
        return _minimum(self.costs - self.other.message[:, None])

    def reduced(self) -> Array:
        return self.costs - self.other.message[:, None] - self.message


class Messages:
    """The bound holds for plans in which repeated layers differ from each other, too.

    The first layer's input comes by another edge than the other layers' do. Such edges are `shared`: they carry
    the same message per link. So all the stations of a class have one belief, whose least cost bounds each of them.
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

    def reprice(self, penalties: Sequence[Array] = ()) -> None:
        """Takes up the model's present prices, with extra costs for each class's labels."""
        self.own = [variable.copies * variable.seconds() for variable in self.model.variables]
        for own, extra in zip(self.own, penalties):
            own += extra
        made: dict[tuple[int, bytes, bytes, int], tuple[Array, Array]] = {}
        for source, target in self.pairs:
            table, scale = source.edge.sockets[0].table, source.edge.copies * source.edge.rounds
            if (key := (id(table), source.layouts.tobytes(), target.layouts.tobytes(), scale)) not in made:
                costs = scale * table.seconds[source.layouts][:, target.layouts]
                made[key] = np.ascontiguousarray(costs), np.ascontiguousarray(costs.T)
            target.costs, source.costs = made[key]

    def belief(self, number: int) -> Array:
        belief = self.own[number]
        for end in self.ends[number]:
            belief = belief + end.message[end.spread]
        return belief

    def outlook(self, number: int) -> Array:
        """How promising each label is: its belief, with all that the edges around it still hold."""
        outlook = self.own[number]
        for end in self.ends[number]:
            outlook = outlook + end.offer()[end.spread]
        return outlook

    def sweep(self) -> None:
        """Forwards, then backwards: each class draws on the edges behind it, and passes shares to those ahead."""
        for order, behind, ahead in (
            (self.order, self.earlier, self.later),
            (self.order[::-1], self.later, self.earlier),
        ):
            for number in order:
                for end in behind[number]:
                    end.message = _minimum(end.costs - end.other.message[:, None])
                if self.shared[number]:
                    self._draw_together(number)
                if ahead[number]:
                    belief = self.belief(number)
                    belief = belief - _minimum(belief)
                    for end in ahead[number]:
                        end.message = end.message - end.share * _minima(belief[end.by_layout], end.starts)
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
        """On the cost of any labels, with the penalties."""
        classes = (_minimum(self.belief(number)) for number in self.order)
        return math.fsum((*classes, *(_minimum(source.offer() - source.message) for source, _ in self.pairs)))

    def cost(self, labels: Labels) -> float:
        """With the penalties, at the prices that were last taken up."""
        edges = (b.costs[a.spread[labels[a.owner]], b.spread[labels[b.owner]]] for a, b in self.pairs)
        return math.fsum((*(own[label] for own, label in zip(self.own, labels)), *edges))

    def decode(self) -> Labels:
        """Each class in turn takes its best label, given those already taken and the messages from the others."""
        labels = np.full(len(self.order), -1, np.int64)
        for number in self.order:
            costs = self.own[number]
            for end in self.ends[number]:
                if end.other.owner == number:
                    costs = costs + end.costs[end.other.spread, end.spread] / 2
                elif (theirs := labels[end.other.owner]) >= 0:
                    costs = costs + end.costs[end.other.spread[theirs]][end.spread]
                else:
                    costs = costs + end.message[end.spread]
            labels[number] = costs.argmin()
        return labels


def _closing_order(model: Model) -> list[int]:
    """Next is always the class with the most bytes joined to those before it, so that cycles close early."""
    around: list[list[tuple[int, float]]] = [[] for _ in model.variables]
    for edge in model.edges:
        for a, b in (edge.ends, edge.ends[::-1]):
            around[a].append((b, edge.copies * edge.rounds * float(edge.sockets[0].table.sizes.max())))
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
