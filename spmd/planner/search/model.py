"""A folded network as arrays: the picks that each class of decisions can take, and what they cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.mesh.cluster import Cluster
from spmd.mesh.dialects import Dialect
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import Ints
from spmd.planner.chosen import fits_a_bucket
from spmd.planner.problem import Assignment, Choice, Problem
from spmd.planner.search.folding import fold
from spmd.planner.search.network import AGAIN, CHOICE, FROM_KEPT, FROM_MAKER, Link, Network
from spmd.planner.search.options import Groups, Options, groupings
from spmd.planner.search.prices import Reshards, Strategies
from spmd.rules.ops.elementwise import copy
from spmd.rules.strategies import Call, Strategy
from spmd.rules.value import TensorType

# The number of a candidate strategy or layout for each variable, or for each decision.
Picks = Ints
# Among plans of nearly equal objective, those are preferred whose collectives can hide behind ops: this share of
# such a collective's time is excused. The bound knows nothing of it.
HIDDEN = 0.02
# An edge is light if it carries less than this share of what the heaviest does.
LIGHT = 1e-3
# Of arrays of one shape. There is a price for each pair.
MOST_LAYOUTS = 4096


class PortLayouts(NamedTuple):
    """The layout that each pick gives a port, as an index into `table`."""

    table: Reshards
    layouts: Ints


@dataclass
class Variable:
    """A class of `copies` decisions. `runs` are the ops that each performs, and how often. Absence is the last pick."""

    copies: int
    ports: list[PortLayouts]
    options: tuple[Strategy, ...] = ()
    runs: list[tuple[Strategies, int]] = field(default_factory=list)

    def seconds(self) -> Array:
        """For one decision."""
        seconds = np.zeros(len(self.ports[0].layouts))
        for prices, rounds in self.runs:
            seconds[: len(self.options)] += rounds * prices.seconds
        return seconds


class Edge(NamedTuple):
    """`copies` links that each run `rounds` times, between two classes. A `hidden` share of the time is excused."""

    ends: tuple[int, int]
    ports: tuple[PortLayouts, PortLayouts]
    copies: int
    rounds: int
    places: tuple[int, int]
    hidden: float

    @property
    def weight(self) -> float:
        """The bytes that it carries at most."""
        return self.copies * max(self.rounds, 1) * self.ports[0].table.largest

    def entry(self, picks: Picks) -> tuple[int, int]:
        return self.ports[0].layouts[picks[self.ends[0]]], self.ports[1].layouts[picks[self.ends[1]]]


def copied_results(problem: Problem) -> set[int]:
    """The results that are copied to own their memory: views, borrowed arguments, and values returned twice."""
    found, seen = set(), set()
    for index, choice in enumerate(problem.choices):
        if not choice.writes:
            maker = problem.choices[problem.makers[choice.reads[0]][0]]
            if choice.reads in seen or (maker.node.op.view if maker.node else maker.name not in problem.given.donated):
                found.add(index)
            seen.add(choice.reads)
    return found


class Model:
    def __init__(
        self,
        problem: Problem,
        cluster: Cluster,
        groups: Groups | None = None,
        dialect: Dialect | None = None,
        seed: Assignment | None = None,
    ) -> None:
        """The strategies of a `seed` are among the candidates."""
        self.problem, self.cluster = problem, cluster
        self.network = network = Network(problem)
        self.folding = folding = fold(network)
        self.classes = np.array(folding.classes, np.int64)
        self.copied = copied_results(problem)
        heads = [network.decisions[group[0]] for group in folding.members]
        aliases = {x.choice: problem.aliases[x.choice] for x in heads if x.kind in (CHOICE, AGAIN)}
        groups = groupings(problem, cluster)[0] if groups is None else groups
        offered = Options(
            problem, (problem.choices[alias] for group in aliases.values() for alias in group), groups, dialect
        )
        self._options = {index: offered.of(self._leader(group)) for index, group in aliases.items()}
        if seed:
            self._options = {i: tuple(dict.fromkeys((*x, seed.strategies[i]))) for i, x in self._options.items()}
        self.tables = self._tables(offered)
        self._bucketed: dict[tuple[Shape, float], Reshards] = {}
        self._prices: dict[tuple[Call, int], Strategies] = {}
        self._ports: dict[tuple[tuple[Strategy, ...], tuple[TensorType, ...], bool], list[PortLayouts]] = {}
        self.variables = [self._variable(group) for group in folding.members]
        self.edges = []
        for link, copies, places in folding.bundles:
            (a, out), (b, into) = ((folding.classes[decision], port) for decision, port in (link.source, link.target))
            ports = self.variables[a].ports[out], self.variables[b].ports[into]
            table = self.table_for(link)
            ports = ports[0]._replace(table=table), ports[1]._replace(table=table)
            self.edges.append(
                Edge((a, b), ports, copies, link.rounds, places, HIDDEN * (cluster.overlap and network.can_hide(link)))
            )

    @cached_property
    def heavy(self) -> list[bool]:
        """For each edge, whether it carries enough to matter for the bound."""
        weights = [edge.weight for edge in self.edges]
        least = LIGHT * max(weights, default=0)
        return [weight >= least for weight in weights]

    def table_for(self, link: Link) -> Reshards:
        """What travels in a bucket is priced, in a table of its own, without latency."""
        tensor = self.problem.graph.types[link.var]
        table = self.tables[key := (tensor.shape, tensor.itemsize)]
        if not (self.network.can_wait(link) and fits_a_bucket(*key)):
            return table
        if key not in self._bucketed:
            links = {
                name: replace(getattr(self.cluster, name), latency=0.0) for name in ("within_node", "between_nodes")
            }
            self._bucketed[key] = Reshards(table.layouts, table.itemsize, replace(self.cluster, **links))
        return self._bucketed[key]

    def _leader(self, aliases: tuple[int, ...]) -> Choice:
        members = [self.problem.choices[alias] for alias in aliases]
        return next((choice for choice in members if choice.fixed), members[0])

    def _tables(self, offered: Options) -> dict[tuple[Shape, float], Reshards]:
        found: dict[tuple[Shape, float], dict[DistAttr, None]] = {}
        for call, options in dict.fromkeys((self.problem.choices[i].call, x) for i, x in self._options.items()):
            for kind, layouts in zip(call.types + call.results, zip(*(x.inputs + x.outputs for x in options))):
                found.setdefault((kind.shape, kind.itemsize), {}).update(dict.fromkeys(layouts))
        for shape, _ in (key for key, layouts in found.items() if len(layouts) > MOST_LAYOUTS):
            raise Error(
                f"Arrays of shape {list(shape)} are cut in too many ways to search: over {MOST_LAYOUTS} layouts, as "
                "where a loop in Python takes slice after slice. Give layouts or a --strategy in place of the search."
            )
        return {key: Reshards(offered.waypoints(layouts), key[1], self.cluster) for key, layouts in found.items()}

    def _variable(self, members: list[int]) -> Variable:
        kind, index, var, optional = self.network.decisions[members[0]]
        if kind in (CHOICE, AGAIN):
            options, call = self._options[index], self.problem.choices[index].call
            key = options, call.types + call.results, optional
            if key not in self._ports:
                columns = zip(*(option.inputs + option.outputs for option in options))
                self._ports[key] = [self._port(*pair, optional) for pair in zip(key[1], columns)]
            return Variable(len(members), self._ports[key], options, self._runs(index, options))
        tensor = self.problem.graph.types[var]
        table = self.tables[tensor.shape, tensor.itemsize]
        plain = [number for number, layout in enumerate(table.layouts) if not layout.has_halo]
        nothing, last = [table.absent] * len(plain), [table.absent] * optional
        ports = {0: plain}
        if (members[0], FROM_KEPT) in self.network.feeds:
            ports = {0: plain + plain, FROM_KEPT: plain + nothing, FROM_MAKER: nothing + plain}
        return Variable(len(members), [PortLayouts(table, np.array(layouts + last)) for layouts in ports.values()])

    def _port(self, kind: TensorType, layouts: tuple[DistAttr, ...], optional: bool) -> PortLayouts:
        table = self.tables[kind.shape, kind.itemsize]
        return PortLayouts(table, np.array([*map(table.index.__getitem__, layouts), *[table.absent] * optional]))

    def _runs(self, index: int, options: tuple[Strategy, ...]) -> list[tuple[Strategies, int]]:
        runs = []
        for alias in self.problem.aliases[index]:
            choice = self.problem.choices[alias]
            call = Call(copy, choice.call.types) if alias in self.copied else choice.call
            if not call.op.view:
                if (key := (call, hash(options))) not in self._prices:
                    self._prices[key] = Strategies(call, options, self.cluster)
                runs.append((self._prices[key], choice.rounds))
        return runs

    def seconds(self, picks: Picks) -> float:
        """The objective as far as it is known: exact once the picks are settled, and a lower bound before."""
        ops = (
            x.copies * rounds * prices.seconds[pick]
            for x, pick in zip(self.variables, picks.tolist())
            if pick < len(x.options)
            for prices, rounds in x.runs
        )
        moves = (x.copies * x.rounds * x.ports[0].table.seconds[x.entry(picks)] for x in self.edges if x.rounds)
        return math.fsum((*ops, *moves))

    def excused(self, picks: Picks) -> float:
        edges = (x for x in self.edges if x.hidden and x.rounds)
        return math.fsum(x.hidden * x.copies * x.rounds * x.ports[0].table.seconds[x.entry(picks)] for x in edges)

    def settle(self, picks: Picks) -> float:
        """Makes exact every price that these picks pay, and returns by how much their objective rose."""
        before = self.seconds(picks)
        entries = {(edge.ports[0].table, *edge.entry(picks)): None for edge in self.edges if edge.rounds}
        while any([table.settle(source, target) for table, source, target in entries]):  # noqa: C419
            pass
        for variable, pick in zip(self.variables, picks.tolist()):
            for prices, _ in variable.runs if pick < len(variable.options) else ():
                prices.settle(pick)
        return self.seconds(picks) - before

    def forget(self) -> None:
        """Puts the lower bounds back, so that what follows does not depend on what was tried before."""
        for table in (*self.tables.values(), *self._bucketed.values()):
            table.forget()
        for prices in self._prices.values():
            prices.forget()

    def layout(self, picks: Picks, port: tuple[int, int]) -> DistAttr | None:
        """`picks` are by decision."""
        table, layouts = self.variables[self.folding.classes[port[0]]].ports[port[1]]
        return None if (number := layouts[picks[port[0]]]) == table.absent else table.layouts[number]


# What each unit of work takes on one core of an ordinary server.
PER_EDGE, PER_ENTRY, PER_DECISION, PER_BRANCH = 2e-5, 4e-9, 4e-5, 4e-5


@dataclass
class Budget:
    """A time limit that every rank reaches at the same point, because it counts work and reads no clock."""

    seconds: float

    def spend(self, edges: int = 0, entries: int = 0, decisions: int = 0, branches: int = 0) -> None:
        self.seconds -= edges * PER_EDGE + entries * PER_ENTRY + decisions * PER_DECISION + branches * PER_BRANCH

    @property
    def is_spent(self) -> bool:
        return self.seconds <= 0
