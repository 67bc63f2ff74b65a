"""What there is to choose: a strategy for each op, argument and result of a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from spmd.graph.ir import Graph, Node, Var, mark_of
from spmd.graph.partials import calls_of
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.ops.elementwise import identity
from spmd.rules.strategies import Call, Strategy


@dataclass(frozen=True)
class Given:
    """The layouts that must be kept.

    `marks` is keyed by a mark's result. `ties` names, for a result, the argument whose layout it must share.
    """

    inputs: Mapping[str, DistAttr] = field(default_factory=dict)
    outputs: Mapping[str, DistAttr] = field(default_factory=dict)
    marks: Mapping[Var, DistAttr] = field(default_factory=dict)
    ties: Mapping[str, str] = field(default_factory=dict)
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


def keeping(layout: DistAttr) -> Strategy:
    """The strategy of an identity in this layout."""
    return Strategy((layout,), (layout,))


@dataclass(frozen=True, eq=False)
class Problem:
    graph: Graph
    mesh: ProcessMesh
    given: Given

    @cached_property
    def choices(self) -> tuple[Choice, ...]:
        """Arguments, ops, then results."""
        graph, given = self.graph, self.given

        def fixed(layout: DistAttr | None) -> Strategy | None:
            return None if layout is None else keeping(layout)

        def end(name: str, var: Var, is_input: bool) -> Choice:
            layout = (given.inputs if is_input else given.outputs).get(name)
            reads, writes = ((), (var,)) if is_input else ((var,), ())
            return Choice(Call(identity, (graph.types[var],)), reads, writes, 1, fixed(layout), name=name)

        ops = []
        for node, call in zip(graph.nodes, calls_of(graph)):
            pinned = fixed(given.marks.get(node.outputs[0]))
            ops.append(Choice(call, node.inputs, node.outputs, graph.rounds(node), pinned, node))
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
        results = {choice.name: i for i, choice in enumerate(self.choices) if not choice.writes}
        tied = [(self.makers[self.graph.inputs[arg]][0], results[out]) for out, arg in self.given.ties.items()]
        carried = [
            tuple(self.makers[var][0] for var in carry if var in self.makers)
            for loop in self.graph.loops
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
