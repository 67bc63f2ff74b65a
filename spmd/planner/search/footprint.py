"""The memory that picks are sure to need: over time, and at one moment as a cost for each pick."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from spmd.graph.ir import Var
from spmd.mesh.block import Array
from spmd.planner.problem import Problem
from spmd.planner.search.model import Model, Picks
from spmd.planner.search.network import (
    COPY,
    FROM_KEPT,
    FROM_MAKER,
    KEPT,
    LATE,
    PLAIN,
    SOURCE,
    UNREAD,
    WAITING,
    Network,
    Span,
)


class Held(NamedTuple):
    """The bytes at one moment: by class for each pick, and by edge for each pair of the layouts in use."""

    variables: list[Array]
    edges: dict[int, Array]


class Footprint:
    """In a scan over layers, a moment stands for the fuller of its first round and its last."""

    def __init__(self, model: Model) -> None:
        self.model, self.moments = model, len(model.problem.choices)
        spans, layered = holdings(model.network, bool(model.problem.given.donated)), model.problem.graph.layered
        rows = np.array([(*x.port, x.first, x.last, x.kind) for x in spans], np.int64).reshape(-1, 5)
        self.decisions, ports, self.firsts, self.lasts, self.kinds = rows.T
        links = {link[:2]: number for number, link in enumerate(model.network.links)}
        sources = [x.source or (model.network.feeds[x.port].source if x.kind else x.port) for x in spans]
        self._sources, source_ports = np.array(sources, np.int64).reshape(-1, 2).T
        # Spans that are alike in all layers share a term: a port, or an edge and a kind.
        edges = np.array(
            [model.folding.bundle_of[links[at, x.port]] if x.kind else -1 for at, x in zip(sources, spans)], np.int64
        )
        keys = np.stack([model.classes[self.decisions], ports, edges, self.kinds], 1)
        self.terms, self.term_of = np.unique(keys, axis=0, return_inverse=True)
        every = [port for variable in model.variables for port in variable.ports]
        firsts = np.cumsum([0, *(len(variable.ports) for variable in model.variables)])
        starts = np.cumsum([0, *(len(port.layouts) for port in every)])
        self._facts = np.concatenate([np.zeros((3, 0)), *(x.table.facts[:, x.layouts] for x in every)], 1)
        self._starts = [
            starts[firsts[model.classes[at]] + port]
            for at, port in ((self._sources, source_ports), (self.decisions, ports))
        ]
        self._copies = np.array([variable.copies for variable in model.variables])
        begins, ends = _layer_scans(model.problem)
        self._between_layers = (self._copies[model.classes[: self.moments]] == 1) & (begins < 0)
        # For each span, how many more layers hold the like, and when they do in the first rounds and in the last.
        is_within = (begins[self.firsts] == begins[self.lasts]) & (begins[self.firsts] >= 0) | (
            self.firsts == self.lasts
        )
        self.others = np.array([layered[x.var].rounds - 1 if x.var in layered else 0 for x in spans]) * ~is_within
        made, read = begins[self.firsts] >= 0, begins[self.lasts] >= 0
        self._rounds = (
            (np.where(made, ends[self.firsts], self.firsts), np.where(read, ends[self.lasts], self.lasts + 1)),
            (np.where(made, begins[self.firsts], self.firsts), np.where(read, begins[self.lasts], self.lasts + 1)),
        )

    def span_bytes(self, picks: Picks) -> Array:
        """Here and below, `picks` are by decision."""
        source, target = (self._facts[:, x + picks[at]] for x, at in zip(self._starts, (self._sources, self.decisions)))
        return _held(self.kinds, source, target)

    def over_time(self, picks: Picks, lean: Picks | None = None, count: int = 0) -> Array:
        """`count` of the layers in scans may follow the `lean` picks."""

        def held(sizes: Array, firsts: Array, stops: Array) -> Array:
            taken, freed = (np.bincount(at, sizes, self.moments + 1) for at in (firsts, stops))
            return np.cumsum(taken - freed)[:-1]

        total = held(sizes := self.span_bytes(picks), self.firsts, self.lasts + 1)
        if not self.others.any():
            return total
        others = sizes * self.others + (
            0 if lean is None else (self.span_bytes(lean) - sizes) * count * (self.others > 0)
        )
        return total + np.maximum(*(held(others, *ends) for ends in self._rounds))

    def fullest_moment(self, picks: Picks) -> int:
        """Of the moments outside repeated layers, at which all layers hold the same things."""
        return int(np.argmax(self.over_time(picks) * self._between_layers))

    def live(self, moment: int) -> Array:
        """How many arrays each span stands for then."""
        return ((self.firsts <= moment) & (moment <= self.lasts)) * (1 + self.others)

    def at(self, moment: int) -> Held:
        """A term counts only if it does in every layer."""
        model = self.model
        held = Held([np.zeros(len(variable.ports[0].layouts)) for variable in model.variables], {})
        counts = np.bincount(self.term_of, self.live(moment), len(self.terms))
        for term in np.flatnonzero(counts).tolist():
            (number, port, edge, kind), count = self.terms[term].tolist(), counts[term]
            if kind:
                source, target = (x.table.facts[:, np.unique(x.layouts)] for x in model.edges[edge].ports)
                sizes = (count - count % model.edges[edge].copies) * _held(kind, source[:, :, None], target[:, None])
                held.edges[edge] = held.edges.get(edge, 0) + sizes
            else:
                table, layouts = model.variables[number].ports[port]
                held.variables[number] += (count - count % self._copies[number]) * table.sizes[layouts]
        return held

    def by_pick(self) -> list[Array]:
        """For each class, the bytes that each pick makes it hold at each moment, whatever the others pick."""
        found = [np.zeros((len(variable.ports[0].layouts), self.moments)) for variable in self.model.variables]
        for (number, port, _, kind), first, last in zip(self.terms[self.term_of].tolist(), self.firsts, self.lasts):
            table, layouts = self.model.variables[number].ports[port]
            found[number][:, first : last + 1] += table.sizes[layouts][:, None] * (kind == PLAIN)
        return found


def _held(kind: Any, source: Array, target: Array) -> Array:
    """From the `facts` of the layouts at a link's ends."""
    (before, is_partial, old), (after, _, new) = source, target
    waiting = np.where((is_partial > 0) & (after <= before), after, before)
    cases = [np.equal(kind, x) for x in (SOURCE, UNREAD, WAITING, COPY)]
    return np.select(cases, [before * (after > 0), before * (after == 0), waiting, after * (old != new)], after)


def _layer_scans(problem: Problem) -> tuple[Array, Array]:
    """For each choice, where its scan over layers begins and ends, or -1."""
    begins, ends = np.full((2, len(problem.choices)), -1)
    for loops, group in itertools.groupby(enumerate(problem.choices), lambda pair: pair[1].loops):
        if loops and problem.graph.scans[loops[-1]].layers:
            indices = [index for index, _ in group]
            begins[indices], ends[indices] = indices[0], indices[-1] + 1
    return begins, ends


def holdings(network: Network, has_donations: bool) -> list[Span]:
    """No two spans that overlap in time can share a buffer."""
    problem, choices = network.problem, network.choices
    owned, end = _owned(problem, network.crossing, has_donations), len(choices) - 1
    if len({choice.fixed.outputs[0].mesh for choice in choices if choice.fixed} | {problem.mesh}) > 1:
        # Values on different meshes need not meet on any one rank.
        return []
    arguments = set(problem.graph.inputs.values())
    spans = [
        span
        for span in network.spans
        # An argument that is kept as it is takes no memory, but is then no better than the argument itself.
        if span.var in owned or (span.var in arguments and network.decisions[span.port[0]].kind == KEPT)
    ]
    for span in network.spans:
        if span.var in arguments and not span.kind and network.decisions[late := span.port[0]].kind == LATE:
            # It is a copy of the argument if it was kept as one, or if it has another layout.
            ports = {FROM_KEPT: PLAIN, FROM_MAKER: COPY} if (late, FROM_KEPT) in network.feeds else {0: COPY}
            spans += [Span((late, port), span.var, span.first, span.last + 1, kind) for port, kind in ports.items()]
    others = network.carried | (_heirs(problem) if has_donations else set())
    waiting: dict[Var, list[Span]] = {}
    for span in spans:
        waiting.setdefault(span.var, []).append(span)
    for index, choice in enumerate(choices):
        if not choice.reads and not choice.node:
            spans.append(Span((index, 1), choice.writes[0], 0, end))
            continue
        op, operands = choice.call.op, len(choice.call.types)
        if choice.node and (op.view or any(signature.staged for signature in choice.call.signatures)):
            continue
        for var, slot in {var: slot for slot, var in enumerate(choice.reads)}.items():
            is_waiting = any(span.first <= index <= span.last for span in waiting.get(var, ()))
            if var in owned and not is_waiting:
                spans.append(Span((index, slot), var, index, index if choice.node else end))
            elif choice.node and not any(x.rule.windows for x in choice.call.signatures) and var not in others:
                spans.append(Span((index, slot), var, index, index, COPY))
        reused = {result for result, _ in op.overwrites}
        spans += [
            Span((index, operands + n), var, index, index)
            for n, var in enumerate(choice.writes)
            if n not in reused and var in owned
        ]
    return [span for span in spans if span.first <= span.last]


def _owned(problem: Problem, crossing: set[Var], has_donations: bool) -> set[Var]:
    """The values whose memory is theirs alone: no argument's, and not seen through another value."""
    types, owned = problem.graph.types, set[Var]()
    scans = problem.graph.scans
    carried = {var for scan in scans if not scan.layers for carry in scan.carries for var in carry}
    # Each layer's input is the output of another.
    owned.update(carry.current for scan in scans if scan.layers for carry in scan.carries)
    borrowed = set(problem.graph.inputs.values() if has_donations else ()) | carried
    for node in problem.graph.nodes:
        if node.op.view:
            base = node.inputs[0]
            grows = sum(math.prod(types[var].shape) for var in node.outputs) > math.prod(types[base].shape)
            if base in borrowed:
                borrowed.update(node.outputs)
            elif base in owned and len(problem.readers[base]) == 1 and base not in crossing and not grows:
                owned.update(node.outputs)
            continue
        borrowed.update(node.outputs[new] for new, old in node.op.overwrites if node.inputs[old] in borrowed)
        owned.update(var for var in node.outputs if var not in borrowed)
    return owned - _heirs(problem) if has_donations else owned


def _heirs(problem: Problem) -> set[Var]:
    """The results, and the values that become them in place. Any of them may lie in a donated argument's memory."""
    heirs = set(problem.graph.outputs.values())
    for node in reversed(problem.graph.nodes):
        if node.op.view and not heirs.isdisjoint(node.outputs):
            heirs.add(node.inputs[0])
        heirs.update(node.inputs[old] for new, old in node.op.overwrites if node.outputs[new] in heirs)
    return heirs
