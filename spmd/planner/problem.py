"""What there is to choose: a strategy for each op, argument and result of a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from spmd.graph.ir import Graph, Layers, Node, Var, mark_of
from spmd.graph.names import names_of
from spmd.graph.partials import calls_of
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.ops.elementwise import identity
from spmd.rules.strategies import Call, Strategy


@dataclass(frozen=True)
class Given:
    """The layouts that must be kept.

    `marks` is keyed by a mark's result. `ties` names, for a result or an argument, the argument whose layout it shares.
    """

    inputs: Mapping[str, DistAttr] = field(default_factory=dict)
    outputs: Mapping[str, DistAttr] = field(default_factory=dict)
    marks: Mapping[Var, DistAttr] = field(default_factory=dict)
    ties: Mapping[str, str] = field(default_factory=dict)
    donated: frozenset[str] = frozenset()
    # Whether the trace had weights, even if their marks took no layouts.
    is_model: bool = False
    allow_partial_results: bool = False


@dataclass(frozen=True)
class Choice:
    """One op, or an argument (which reads nothing) or a result (which writes nothing), seen as an identity."""

    call: Call
    reads: tuple[Var, ...]
    writes: tuple[Var, ...]
    rounds: int = 1
    fixed: Strategy | None = None
    node: Node | None = None
    name: str = ""
    # The scans that it lies in. A result that each layer has is made in one.
    loops: tuple[int, ...] = ()


def keeping(layout: DistAttr) -> Strategy:
    """The strategy of an identity in this layout."""
    return Strategy((layout,), (layout,))


class Problem:
    """`calls` are those of the graph's nodes, if they are known."""

    def __init__(self, graph: Graph, mesh: ProcessMesh, given: Given, calls: Sequence[Call] | None = None) -> None:
        self.graph, self.mesh, self.given, self._calls = graph, mesh, given, calls

    @cached_property
    def names(self) -> dict[Var, str]:
        return names_of(self.graph)

    @cached_property
    def last_scans(self) -> dict[Layers | None, int]:
        return {scan.layers: number for number, scan in enumerate(self.graph.scans)}

    @cached_property
    def choices(self) -> tuple[Choice, ...]:
        """Arguments, ops, then results."""
        graph, given = self.graph, self.given

        def fixed(layout: DistAttr | None) -> Strategy | None:
            return None if layout is None else keeping(layout)

        def end(name: str, var: Var, is_input: bool) -> Choice:
            layout = (given.inputs if is_input else given.outputs).get(name)
            reads, writes = ((), (var,)) if is_input else ((var,), ())
            layers, call = graph.layered.get(var), Call(identity, (graph.types[var],))
            loops = (self.last_scans[layers],) if layers and not is_input else ()
            return Choice(call, reads, writes, layers.rounds if layers else 1, fixed(layout), None, name, loops)

        ops = []
        for node, call in zip(graph.nodes, self._calls or calls_of(graph)):
            pinned = fixed(given.marks.get(node.outputs[0]))
            rounds = math.prod([graph.scans[number].rounds for number in node.loops])
            ops.append(Choice(call, node.inputs, node.outputs, rounds, pinned, node, "", node.loops))
        inputs = (end(name, var, True) for name, var in graph.inputs.items())
        return (*inputs, *ops, *(end(name, var, False) for name, var in graph.outputs.items()))

    @cached_property
    def makers(self) -> dict[Var, tuple[int, int]]:
        """For each variable, the choice that writes it and the number of that result."""
        return {var: (i, slot) for i, choice in enumerate(self.choices) for slot, var in enumerate(choice.writes)}

    @cached_property
    def readers(self) -> dict[Var, list[tuple[int, int]]]:
        found: dict[Var, list[tuple[int, int]]] = {var: [] for var in self.makers}
        for index, choice in enumerate(self.choices):
            for slot, var in enumerate(choice.reads):
                found[var].append((index, slot))
        return found

    @cached_property
    def aliases(self) -> list[tuple[int, ...]]:
        """For each choice, all that must have the same strategy: tied ends, and a loop's carried value."""
        groups: list[tuple[int, ...]] = [(index,) for index in range(len(self.choices))]
        ends = {choice.name: i for i, choice in enumerate(self.choices) if not choice.node}
        tied = [(self.makers[self.graph.inputs[arg]][0], ends[out]) for out, arg in self.given.ties.items()]
        carried = [
            tuple(self.makers[var][0] for var in carry if var in self.makers)
            for loop in self.graph.scans
            for carry in loop.carries
        ]
        for members in (*tied, *carried):
            merged = tuple(sorted({alias for member in members for alias in groups[member]}))
            for member in merged:
                groups[member] = merged
        return groups

    @cached_property
    def weights(self) -> frozenset[Var]:
        """The variables marked as weights, and their views."""
        found: set[Var] = set()
        for node in self.graph.nodes:
            mark = mark_of(node)
            if (mark and mark.weight) or (node.op.view and node.inputs[0] in found):
                found.update(node.outputs)
        return frozenset(found)


class Assignment(NamedTuple):
    """A strategy for each of a problem's choices, whoever chose them. It is all that lowering needs."""

    problem: Problem
    strategies: Sequence[Strategy]
