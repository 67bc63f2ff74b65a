"""Cuts the scans over layers into parts: into classes with strategies of their own, or into single layers."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from spmd.graph.ir import Carry, Graph, Layers, Mark, Node, Scan, Var, first_layer
from spmd.graph.names import in_layers
from spmd.planner.problem import Assignment, Given, Problem
from spmd.rules.strategies import Call, Strategy

# Each part of some layers, with the assignment that it follows. Outside the scans, all assignments are alike.
Parts = Sequence[tuple[Layers, Assignment]]


def unrolled(assignment: Assignment) -> Assignment:
    return split(assignment, lambda layers: [(layer, assignment) for layer in layers.each()])


def lowerable(assignment: Assignment) -> Assignment:
    """Layers within a loop are written out: a pipeline cuts between them, and the loop carries each one's totals."""
    graph = assignment.problem.graph
    return unrolled(assignment) if graph.layered and any(node.loops[1:] for node in graph.nodes) else assignment


def split(whole: Assignment, parts_of: Callable[[Layers], Parts]) -> Assignment:
    """A part of one layer is written out, with no scan."""
    parts = {layers: parts_of(layers) for layers in dict.fromkeys(whole.problem.graph.layered.values())}
    variants = {x.problem: x for own in parts.values() for _, x in own} | {whole.problem: whole}
    runs = {problem: _runs(problem) for problem in variants}
    new, graph = _Split(whole), whole.problem.graph
    inputs = new.ends(graph.inputs, parts)
    for key in sorted({key for own in runs.values() for key in own}):
        if (number := key[-1]) == len(graph.scans):
            new.add(whole, runs[whole.problem][key], None, None, ())
        elif layers := (scan := graph.scans[number]).layers:
            for part, variant in parts[layers][:: -1 if scan.reverse else 1]:
                new.add_scan(variant, runs[variant.problem].get(key, ()), scan, part)
    for number, scan in enumerate(graph.scans):
        new.carry_by_part(number, scan, parts)
    return new.finished(inputs, new.ends(graph.outputs, parts, len(graph.outputs)))


def _runs(problem: Problem) -> dict[tuple[int, ...], list[int]]:
    """The choices of ops, by how many outside the layers come before, and by their scan. Those outside count as last.

    The arguments are resharded first of all, though in the scan that has the highest number.
    """
    found: dict[tuple[int, ...], list[int]] = {}
    outside, scans = 0, problem.graph.scans
    for index, choice in enumerate(problem.choices):
        if choice.node:
            number = choice.loops[-1] if choice.loops and scans[choice.loops[-1]].layers else len(scans)
            found.setdefault((outside, bool(outside) or number != len(scans) - 1, number), []).append(index)
            outside += number == len(scans)
    return found


class _End(NamedTuple):
    """An input or an output, with the name that it had for all its layers."""

    name: str
    var: Var
    strategy: Strategy
    old_name: str
    part: Layers | None


class _Split:
    def __init__(self, whole: Assignment) -> None:
        self.whole, self.graph = whole, whole.problem.graph
        self.types = [*self.graph.types]
        self.copies: dict[tuple[Var, Layers], Var] = {}
        # What a carried value is after the layers that have been added.
        self.latest: dict[Var, Var] = {}
        self.layered: dict[Var, Layers] = {}
        # For each part, the old places of the forward pass and the new ones, in order.
        self.places: dict[Layers | None, list[tuple[int, int]]] = {}
        self.originals = dict(self.graph.originals)
        self.nodes, self.calls, self.strategies = list[Node](), list[Call](), list[Strategy]()
        # Loops keep their numbers. The old scans over layers are left empty.
        self.scans = [Scan(1) if scan.layers else scan for scan in self.graph.scans]

    def var(self, var: Var, graph: Graph, layers: Layers | None, part: Layers | None) -> Var:
        if not (layers and part and graph.layered.get(var) == layers):
            return self.latest.get(var, var)
        if (new := self.copies.get((var, part))) is None:
            new = self.copies[var, part] = len(self.types)
            self.types.append(graph.types[var])
            if part.rounds > 1:
                self.layered[new] = part
            if var in graph.originals:
                self.originals[new] = self.var(graph.originals[var], graph, layers, part)
        return new

    def ends(self, ends: Mapping[str, Var], parts: Mapping[Layers, Parts], last: int = 0) -> list[_End]:
        """The inputs, or the outputs, which are the `last` choices."""
        found: list[_End] = []
        for index, (name, var) in enumerate(ends.items(), -last):
            if not (layers := self.graph.layered.get(var)):
                found.append(
                    _End(first_layer(name), self.latest.get(var, var), self.whole.strategies[index], name, None)
                )
                continue
            for part, variant in parts[layers]:
                # The search may have moved a result, in one part and not in the other.
                own = self.var(
                    variant.problem.graph.outputs[name] if last else var, variant.problem.graph, layers, part
                )
                found.append(_End(layers.renamed(name, part), own, variant.strategies[index], name, part))
        return found

    def add_scan(self, variant: Assignment, choices: Sequence[int], scan: Scan, part: Layers) -> None:
        graph, layers = variant.problem.graph, scan.layers
        loops = (len(self.scans),) * (part.rounds > 1)
        self.add(variant, choices, layers, part, loops, scan.key_stride)
        carries = []
        for carry in scan.carries:
            start, current, following = (self.var(var, graph, layers, part) for var in carry[:3])
            carries.append(Carry(start, current, following, carry.final))
            self.latest[carry.start] = self.latest[carry.next] = following
        if loops:
            self.scans.append(scan._replace(rounds=part.rounds, carries=tuple(carries), layers=part))

    def carry_by_part(self, number: int, loop: Scan, parts: Mapping[Layers, Parts]) -> None:
        carries = []
        for carry in () if loop.layers else loop.carries:
            layers = self.graph.layered.get(carry.current)
            for part, _ in parts[layers] if layers else [(None, None)]:
                carries.append(Carry(*(self.var(var, self.graph, layers, part) for var in carry)))
        self.scans[number] = self.scans[number]._replace(carries=tuple(carries))

    def add(
        self,
        variant: Assignment,
        choices: Sequence[int],
        layers: Layers | None,
        part: Layers | None,
        loops: tuple[int, ...],
        key_stride: int = 0,
    ) -> None:
        def own(name: str, value: Any) -> Any:
            if layers and part and isinstance(value, Mark):
                return value._replace(name=layers.renamed(value.name, part))
            return value + key_stride * (part.start - layers.start) if layers and part and name == "key" else value

        graph = variant.problem.graph
        for index in choices:
            node, call = (choice := variant.problem.choices[index]).node, choice.call
            assert node
            inputs, outputs = (tuple([self.var(x, graph, layers, part) for x in side]) for side in node[1:3])
            attrs = tuple([(name, own(name, value)) for name, value in node.attrs])
            place = self._place(node, part)
            rewrite = node.rewrite and (node.rewrite[0], outputs[0])
            around = (*node.loops[: -1 if layers else None], *loops)
            self.nodes.append(Node(node.op, inputs, outputs, attrs, node.source, node.backward, around, rewrite, place))
            self.calls.append(call if attrs == node.attrs else Call(call.op, call.types, attrs, call.barred))
            self.strategies.append(variant.strategies[index])

    def _place(self, node: Node, part: Layers | None) -> int:
        """An op of the backward pass takes that of the op it serves, or if that is gone, of the one before."""
        known = self.places.setdefault(part, [])
        if not known or (not node.backward and node.place > known[-1][0]):
            known.append((node.place, len(self.nodes)))
        return known[max(bisect.bisect(known, (node.place, math.inf)) - 1, 0)][1]

    def finished(self, inputs: list[_End], outputs: list[_End]) -> Assignment:
        old, given = self.graph, self.whole.problem.given
        labels, marks = dict(old.labels), dict(given.marks)
        names = dict(known := self.whole.problem.names)
        for (var, part), new in self.copies.items():
            if var in known and var in old.layered:
                names[new] = in_layers(known[var], old.layered[var], part)
            if var in old.labels:
                labels[new] = old.layered[var].renamed(old.labels[var], part)
            if var in given.marks:
                marks[new] = given.marks[var]
        scans = (*self.scans, *(Scan(x.rounds, layers=x) for x in dict.fromkeys(self.layered.values())))
        ends = [{name: var for name, var, *_ in side} for side in (inputs, outputs)]
        graph = Graph(
            tuple(self.types), ends[0], ends[1], tuple(self.nodes), scans, labels, (), {}, self.layered, self.originals
        )
        graph = replace(graph, names=names)
        fixed = [
            {x.name: known[x.old_name] for x in side if x.old_name in known}
            for side, known in ((inputs, given.inputs), (outputs, given.outputs))
        ]
        arguments = {(x.old_name, x.part): x.name for x in inputs}
        ties = {x.name: arguments[given.ties[x.old_name], x.part] for x in outputs if x.old_name in given.ties}
        donated = frozenset(x.name for x in inputs if x.old_name in given.donated)
        problem = Problem(
            graph, self.whole.problem.mesh, Given(fixed[0], fixed[1], marks, ties, donated, given.is_model), self.calls
        )
        return Assignment(problem, [*(x.strategy for x in inputs), *self.strategies, *(x.strategy for x in outputs)])
