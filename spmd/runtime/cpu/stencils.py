"""Joins slices, elementwise ops and writes across statements, and reads halos beside the blocks that they extend."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spmd.graph.ir import Graph, Node, Var
from spmd.mesh.block import Shape
from spmd.planner.program import Compute, Move, Program, Step, slots_read
from spmd.rules.ops.chain import Link
from spmd.rules.ops.shape import broadcast_to, reshape, transpose
from spmd.rules.ops.stencil import Source, Stencil, Tap, apply_in_place, apply_stencil
from spmd.rules.ops.window import set_slice, take_slice
from spmd.runtime.cpu.elements import element
from spmd.runtime.cpu.llvm.numbers import is_native

# A value that is read several times is computed anew for each reader, if that adds at most this many ops.
MOST_REPEATED, MOST_LINKS = 32, 128


class _Along(NamedTuple):
    """Point i of the grid's `dim` reads the index `start + step*i`. With no dim, every point reads `start`."""

    dim: int | None
    start: int = 0
    step: int = 1


Access = tuple[_Along, ...]


def with_stencils(graph: Graph) -> Graph:
    """Each write into a slice, and each elementwise op that reads slices, takes in the ops that lead to it."""
    makers = {node.outputs[0]: node for node in graph.nodes if len(node.outputs) == 1}
    inlined, needed, nodes = _inlined(graph), {*graph.outputs.values()}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node := _Joiner(graph, makers, inlined).joined(node))
            needed.update(node.inputs)
    return replace(graph, nodes=tuple(nodes[::-1]))


def _is_elementwise(node: Node) -> bool:
    return node.op.elementwise and len(node.outputs) == 1


def _form(graph: Graph, node: Node) -> Any:
    dtypes = [graph.types[var].dtype for var in node.inputs + node.outputs]
    return element(node.op, dtypes[:-1], node.attrs) if all(map(is_native, dtypes)) else None


def _inlined(graph: Graph) -> set[Var]:
    """The results of elementwise ops that need not be stored."""
    reads, costs = Counter(dict.fromkeys(graph.outputs.values(), MOST_LINKS)), Counter[Var]()
    for node in reversed(graph.nodes):
        count = sum(reads[var] for var in node.outputs) if node.op.view else 1
        reads.update(dict.fromkeys(node.inputs, count))
    found = set()
    for node in graph.nodes:
        var, cost = node.outputs[0], sum(costs[var] for var in {*node.inputs})
        if node.op.view:
            costs[var] = cost
        elif _is_elementwise(node) and (form := _form(graph, node)):
            cost += MOST_REPEATED + 1 if isinstance(form, np.ufunc) else 1
            if cost * (reads[var] - 1) <= MOST_REPEATED and cost <= MOST_LINKS:
                found.add(var)
                costs[var] = cost
    return found


class _Joiner:
    """Follows one result back through views and elementwise ops, to the stored arrays that it reads."""

    def __init__(self, graph: Graph, makers: dict[Var, Node], inlined: set[Var]) -> None:
        self.graph, self.makers, self.inlined = graph, makers, inlined
        self.grid: Shape = ()
        self.taps: list[tuple[Var, Access]] = []
        self.links: list[tuple[Node, list[int]]] = []
        # Taps count down from -1, and links up from 0.
        self.numbers: dict[tuple[Var, Access], int] = {}
        self.has_slices = False

    def joined(self, node: Node) -> Node:
        result, region = self.graph.types[node.outputs[0]], dict(node.attrs).get("region", ())
        lands = node.op is set_slice and all(x.step == 1 or x.length == 1 for x in region)
        if not lands and not (_is_elementwise(node) and _form(self.graph, node)):
            return node
        self.grid = tuple(x.length for x in region) if lands else result.shape
        if not self.grid or not all(self.grid):
            return node
        whole = tuple(map(_Along, range(len(self.grid))))
        self._value(node.inputs[1], whole) if lands else self._link(node, whole)
        if not (lands or self.has_slices):
            return node
        sources: dict[tuple[Var, Any, Any], int] = {}
        taps = []
        for var, access in self.taps:
            key = var, tuple(x.dim for x in access), tuple(x.step for x in access)
            taps.append(Tap(sources.setdefault(key, len(sources)), tuple(x.start for x in access)))
        links = (
            Link(x.op, x.attrs, tuple(~n if n < 0 else n + len(taps) for n in reads), self.graph.types[x.outputs[0]])
            for x, reads in self.links
        )
        read = tuple(Source((number + lands,), dims, steps) for (_, dims, steps), number in sources.items())
        corner = tuple(x.start for x in region) if lands else None
        stencil = Stencil(self.grid, result.dtype, read, tuple(taps), tuple(links), corner)
        inputs = (*node.inputs[:lands], *(var for var, _, _ in sources))
        return node._replace(op=apply_stencil, inputs=inputs, attrs=(("stencil", stencil),))

    def _value(self, var: Var, access: Access) -> int:
        if (var, access) not in self.numbers:
            node, size = self.makers.get(var), math.prod(self.graph.types[var].shape)
            if node and var in self.inlined and size >= math.prod(self.grid):
                number = self._link(node, access)
            elif node and (inner := self._through_view(node, access)) is not None:
                number = self._value(node.inputs[0], inner)
            else:
                number = ~len(self.taps)
                self.taps.append((var, access))
            self.numbers[var, access] = number
        return self.numbers[var, access]

    def _link(self, node: Node, access: Access) -> int:
        reads = [self._value(var, self._broadcast(var, node, access)) for var in node.inputs]
        self.links.append((node, reads))
        return len(self.links) - 1

    def _broadcast(self, var: Var, node: Node, access: Access) -> Access:
        shape, wide = self.graph.types[var].shape, self.graph.types[node.outputs[0]].shape
        lead = len(wide) - len(shape)
        return tuple(x if a == b else _Along(None) for x, a, b in zip(access[lead:], shape, wide[lead:]))

    def _through_view(self, node: Node, access: Access) -> Access | None:
        if not node.op.view:
            return None
        attrs, old, new = dict(node.attrs), *(self.graph.types[x[0]].shape for x in (node.inputs, node.outputs))
        if node.op is broadcast_to:
            return self._broadcast(node.inputs[0], node, access)
        if node.op is transpose:
            return tuple(access[attrs["axes"].index(dim)] for dim in range(len(old)))
        if node.op is reshape and [n for n in old if n != 1] == [n for n in new if n != 1]:
            long = (x for x, size in zip(access, new) if size != 1)
            return tuple(_Along(None) if size == 1 else next(long) for size in old)
        if node.op is not take_slice:
            return None
        # A row that is picked from a split dim stays where it is only if it follows a dim of the grid.
        spare = [dim for dim, size in enumerate(self.grid) if size == 1 and all(x.dim != dim for x in access)]
        found = []
        for place, (x, (start, _, step), size) in enumerate(zip(access, attrs["region"], old)):
            if x.dim is None and size > 1 and (place not in spare or len(old) != len(self.grid)):
                return None
            dim = place if x.dim is None and size > 1 else x.dim
            found.append(
                _Along(dim, start + step * x.start, 1 if dim is None or self.grid[dim] == 1 else step * x.step)
            )
        self.has_slices = True
        return tuple(found)


def with_halos_apart(program: Program) -> Program:
    """A stencil reads a rank's own block where it lies, so a halo exchange copies only what it receives."""
    moves = {step.writes[0]: step for step in program.steps if isinstance(step, Move)}

    def stored(slot: int) -> int:
        return stored(moves[slot].reads[0]) if slot in moves and moves[slot].is_view else slot

    steps: list[Step] = []
    # For each slot, whether each of its readers could take its elements from two places.
    readers: defaultdict[int, list[bool]] = defaultdict(list, {x: [False] for x in program.outputs.values()})
    for step in reversed(program.steps):
        if isinstance(step, Move) and step.is_view and not readers[step.writes[0]]:
            continue
        first = _first_source(step)
        if isinstance(step, Compute) and first is not None:
            step = step._replace(reads=(*step.reads[:first], *map(stored, step.reads[first:])))
        for place, slot in enumerate(slots_read(step)):
            readers[slot].append(first is not None and place >= first)
        steps.append(step)
    apart = {slot: move.reads[0] for slot, move in moves.items() if all(readers[slot]) and _is_exchange(move)}

    def rewritten(step: Step) -> Step:
        if isinstance(step, Move) and step.writes[0] in apart:
            return step._replace(hop=replace(step.hop, keeps=False))
        if not isinstance(step, Compute) or (first := _first_source(step)) is None:
            return step
        stencil: Stencil = step.attrs[0][1]
        places = [(apart[slot], slot) if slot in apart else (slot,) for slot in step.reads[first:]]
        reads = tuple(dict.fromkeys([*step.reads[:first], *(slot for own in places for slot in own)]))
        sources = (x._replace(operands=tuple(map(reads.index, own))) for x, own in zip(stencil.sources, places))
        stencil = stencil._replace(sources=tuple(sources))
        # Writing into a new array copies what lies around the grid. Writing in place may have to copy the grid.
        is_most = 2 * math.prod(stencil.grid) > math.prod(program.slots[step.writes[0]].layout.shape)
        op = apply_stencil if not first or (is_most and stencil.reads_what_it_overwrites) else apply_in_place
        return step._replace(op=op, reads=reads, attrs=(("stencil", stencil),))

    return replace(program, steps=tuple(map(rewritten, steps[::-1])))


def _first_source(step: Step) -> int | None:
    """Its place among the operands of a stencil."""
    return int(step.attrs[0][1].corner is not None) if isinstance(step, Compute) and step.op is apply_stencil else None


def _is_exchange(move: Move) -> bool:
    source, target = move.hop.source, move.hop.target
    is_plain = all(len(dim) == 1 for dim in source.dims + target.dims) and not source.partial and not source.has_halo
    return is_plain and target.has_halo and source.mesh == target.mesh and not move.hop.is_local
