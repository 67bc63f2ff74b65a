"""How the backward pass gets the values of the forward pass: as they were kept, or computed again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

from spmd.graph.builder import Builder
from spmd.graph.ir import Carry, Node, Scan, Var, mark_of
from spmd.graph.scans import apply, stacked
from spmd.rules.ops.elementwise import copy
from spmd.rules.ops.indexing import take_row
from spmd.rules.recorder import Tensor


class ForwardValues:
    """A dropped value is recorded again when it is first read. One that a loop keeps is stacked, round by round."""

    def __init__(self, builder: Builder, nodes: Sequence[Node]) -> None:
        self.builder, self.nodes, self.depth = builder, nodes, len(builder.loops)
        self.makers = {var: node for node in nodes for var in node.outputs}
        numbers = dict.fromkeys(number for node in nodes for number in node.loops[self.depth :])
        carries = [(number, carry) for number in numbers for carry in builder.scans[number].carries]
        self.currents, self.finals = {x.current for _, x in carries}, {x.final: number for number, x in carries}
        # How deep in `recompute` each scan lies as a whole.
        self.levels = {number: self.makers[x.current].dropped for number, x in carries if x.current in self.makers}
        self.copies: dict[Var, Var] = {}
        self.reruns: dict[int, dict[Var, Var]] = {}
        # By depth, the round's number in each backward scan that is open.
        self.indices: dict[int, Var] = {}
        self.same_in_all_rounds: set[Var] = set()
        for node in nodes:
            if node.outputs[0] not in self.currents and all(self._is_outer(var, node) for var in node.inputs):
                self.same_in_all_rounds.update(node.outputs)

    def _is_outer(self, var: Var, node: Node) -> bool:
        scope = self.builder.scopes[var]
        return len(scope) < len(node.loops) or (var in self.same_in_all_rounds and scope == node.loops)

    def enter(self, scan: Scan, index: Tensor) -> None:
        """Starts the backward scan of this one."""
        if index is not None:
            self.copies[scan.carries[0].current] = self.indices[len(self.builder.loops)] = index.variable

    def operand(self, var: Var) -> Var:
        """A weight's mark is made again for each reader, so that its gathered copy is not kept."""
        if (node := self.makers.get(var)) and (mark := mark_of(node)) and mark.weight and not node.dropped:
            return self.builder.record(node.op, (self.read(node.inputs[0]),), dict(node.attrs))[0].variable
        return self.read(var)

    def read(self, wanted: Var) -> Var:
        copies = self.copies
        pending = [wanted] if wanted in self.makers else []
        while pending:
            if (var := pending.pop()) in copies:
                continue
            if not self._is_replayed(node := self.makers[var]):
                copies[var] = self._visible(self._in_rerun(var))
            elif missing := [operand for operand in node.inputs if operand in self.makers and operand not in copies]:
                pending += [var, *reversed(missing)]
            else:
                with self._at_depth(len(node.loops)):
                    copies |= self._again(node, copies)
        return copies.get(wanted, wanted)

    def _again(self, node: Node, copies: dict[Var, Var]) -> dict[Var, Var]:
        results = self.builder.record(node.op, tuple(copies.get(x, x) for x in node.inputs), dict(node.attrs))
        self.builder.nodes[-1] = self.builder.nodes[-1]._replace(source=node.source, rewrite=node.rewrite)
        return {old: new.variable for old, new in zip(node.outputs, results)}

    def _level(self, loops: Sequence[int]) -> int:
        return self.levels.get(loops[-1], 0) if loops else 0

    def _is_replayed(self, node: Node) -> bool:
        if (var := node.outputs[0]) in self.currents or var in self.finals:
            return False
        if node.dropped > self._level(node.loops):
            return True
        if len(node.loops) == self.depth or self.builder.scans[node.loops[-1]].layers:
            return False
        # These cost less to make again than to stack.
        is_row = node.op is take_row and self._is_outer(node.inputs[0], node)
        return node.op.view or is_row or var in self.same_in_all_rounds

    def _at_depth(self, depth: int) -> AbstractContextManager[None]:
        """Records outside the backward scans that are nested deeper, so that they do not repeat it."""
        builder = self.builder
        inner = builder.loops[depth : depth + 1]
        has_nodes = inner and any(inner[0] in node.loops for node in builder.nodes[-1:])
        position = builder.extent(inner[0]).start if has_nodes else len(builder.nodes)
        return builder.inserting(position, builder.loops[:depth])

    def _visible(self, var: Var) -> Var:
        builder = self.builder
        if builder.can_see(var):
            return var
        scope = builder.scopes[var]
        stack = self._visible(stacked(builder, scope[-1], var))
        with self._at_depth(len(scope)):
            return apply(builder, take_row, stack, self.indices[len(scope)])

    def _in_rerun(self, var: Var) -> Var:
        """A scan that is dropped as a whole runs a second time, and the values of that run are read."""
        loops = (*self.makers[var].loops, *([self.finals[var]] if var in self.finals else []))
        for depth in reversed(range(self.depth, len(loops))):
            if self.levels.get(number := loops[depth], 0) > self._level(loops[:depth]):
                if number not in self.reruns:
                    self.reruns[number] = self._rerun(number, depth)
                return self.reruns[number][var]
        return var

    def _rerun(self, number: int, depth: int) -> dict[Var, Var]:
        builder, carries = self.builder, [x for x in self.builder.scans[number].carries if x.final in self.makers]
        nodes = [x for x in self.nodes if number in x.loops or self.finals.get(x.outputs[0]) == number]
        made = {var for node in nodes for var in node.outputs}.union(carry.start for carry in carries)
        new = {var: self.read(var) for node in nodes for var in node.inputs if var not in made}
        # The first run has overwritten its starts.
        firsts = {carry.start: self.read(self.makers[carry.start].inputs[0]) for carry in carries}
        numbers = {old: len(builder.scans) + n for n, old in enumerate({x: 0 for y in nodes for x in y.loops[depth:]})}
        builder.scans += [builder.scans[old] for old in numbers]
        with self._at_depth(depth):
            outer = builder.loops
            new |= {start: apply(builder, copy, first) for start, first in firsts.items()}
            for node in nodes:
                builder.loops = (*outer, *(numbers[old] for old in node.loops[depth:]))
                new |= self._again(node, new)
                builder.constants -= {new[var] for var in node.outputs}
        for old, fresh in numbers.items():
            own = (Carry(*map(new.__getitem__, x)) for x in builder.scans[old].carries if x.final in new)
            builder.scans[fresh] = builder.scans[old]._replace(carries=tuple(own))
        return new
