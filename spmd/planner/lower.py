"""Turns an `Assignment` into a `Program`: ops in order, and between them the reshards, each with its reason."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

from spmd.graph.ir import Node, Var, mark_of, resharded
from spmd.mesh.cluster import ONE_HOST, Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.reshard import plan_reshard
from spmd.planner.half_precision import with_wide_parts
from spmd.planner.problem import Assignment
from spmd.planner.program import Compute, Move, Program, Repeat, Slot, Step
from spmd.planner.propagate import stages_of
from spmd.planner.reshard_tree import reshard_tree
from spmd.rules.ops.elementwise import copy
from spmd.rules.strategies import Strategy


def lower(assignment: Assignment, cluster: Cluster = ONE_HOST, owned: bool = True) -> Program:
    """Results own their memory, so that a later call cannot change them, unless they need not be `owned`."""
    problem, builder = assignment.problem, Builder(cluster)
    lowering, graph = Lowering(assignment, builder), problem.graph
    inputs = {
        name: builder.slot(Slot(name, graph.types[var].dtype, lowering.made(var), var, graph.layered.get(var)))
        for name, var in graph.inputs.items()
    }
    # A donated argument can hand over its memory.
    taken = {slot for name, slot in inputs.items() if name not in problem.given.donated}

    def own(slot: int) -> int:
        taken.add(slot := builder.as_result(slot, taken))
        return slot

    outputs = dict(zip(graph.outputs, lowering.run([*inputs.values()], own if owned else int)))
    parts = tuple(builder.slots), inputs, outputs, tuple(builder.open[0]), problem.given.donated
    return with_wide_parts(Program(problem.mesh, cluster, *parts), problem.given.is_model)


class Builder:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.slots: list[Slot] = []
        self.views: set[int] = set()
        # The steps of the plan, then those of each loop that is being lowered.
        self.open: list[list[Step]] = [[]]

    def slot(self, slot: Slot) -> int:
        self.slots.append(slot)
        return len(self.slots) - 1

    def emit(self, step: Compute | Move, depth: int = -1) -> None:
        self.open[depth].append(step)
        if step.is_view:
            self.views.update(step.writes)

    def as_result(self, original: int, taken: Collection[int]) -> int:
        """A result owns its memory, and is written out in full."""
        if not (original in taken or original in self.views or self.slots[original].is_routed):
            return original
        slot = self.slot(self.slots[original]._replace(density=1))
        self.emit(Compute(copy, (), (original,), (slot,)))
        return slot


class Lowering:
    """Lowers one graph: the user's, or, `within` one of its nodes, that op's decomposition."""

    def __init__(self, assignment: Assignment, builder: Builder, within: Node | None = None, name: str = "") -> None:
        self.problem, self.strategies, self.builder = assignment.problem, assignment.strategies, builder
        self.graph, self.within, self.name = assignment.problem.graph, within, name
        self.copies: dict[Var, dict[DistAttr, int]] = {}
        self.depths: dict[Var, int] = {}
        self.loops: tuple[int, ...] = ()
        self.shrunk: set[Var] = set()

    def made(self, var: Var) -> DistAttr:
        index, result = self.problem.makers[var]
        return self.strategies[index].outputs[result]

    def run(self, inputs: Sequence[int], result: Callable[[int], int] = int) -> list[int]:
        for var, slot in zip(self.graph.inputs.values(), inputs):
            self.define(var, slot)
            self.depths[var] += var in self.graph.layered
        outputs = []
        for index, choice in enumerate(self.problem.choices):
            self.enter(choice.loops)
            if choice.node:
                self._lower(index, choice.node)
            elif choice.reads:
                outputs.append(result(self._obtain(choice.reads[0], self.strategies[index].inputs[0], index)))
        self.enter(())
        return outputs

    def define(self, var: Var, slot: int) -> None:
        self.copies[var], self.depths[var] = {self.made(var): slot}, len(self.builder.open) - 1

    def enter(self, loops: tuple[int, ...]) -> None:
        while self.loops != loops[: len(self.loops)]:
            scan, self.loops = self.graph.scans[self.loops[-1]], self.loops[:-1]
            carried = tuple((self.own(carry.start), self.own(carry.next)) for carry in scan.carries)
            if steps := tuple(self.builder.open.pop()):
                self.builder.open[-1].append(Repeat(scan.rounds, steps, carried, None, scan.layers, scan.reverse))
            for carry in () if scan.layers else scan.carries:
                self.define(carry.next, self.own(carry.start))
        for _ in loops[len(self.loops) :]:
            self.builder.open.append([])
        self.loops = loops

    def own(self, var: Var) -> int:
        return self.copies[var][self.made(var)]

    def _lower(self, index: int, node: Node) -> None:
        strategy, mark = self.strategies[index], mark_of(node)
        if mark and mark.weight:
            # Its gathered copy is not shared, so that it is dropped after use.
            var = node.inputs[0]
            reads = [self._reshard(self.own(var), (self.made(var), *strategy.inputs), var, index)]
        else:
            if node.backward and self.builder.cluster.overlap:
                self._forget_gathered(node.inputs)
            reads = [self._obtain(var, layout, index) for var, layout in zip(node.inputs, strategy.inputs)]
        for var, slot in zip(node.outputs, self.apply(index, node, strategy, reads)):
            self.define(var, slot)
            self._reduce_early(var)

    def _forget_gathered(self, variables: Sequence[Var]) -> None:
        """Where a gather can hide behind ops, the backward pass repeats it, so that only a shard has to be kept."""
        for var in variables:
            maker, made = self.problem.choices[self.problem.makers[var][0]].node, self.made(var)
            is_activation = maker and not maker.backward and not made.partial
            is_activation = is_activation and (var in self.graph.layered or (maker and maker.loops == self.loops))
            if is_activation and var not in self.shrunk:
                self.shrunk.add(var)
                copies = self.copies[var].items()
                self.copies[var] = {x: slot for x, slot in copies if x.largest_block <= made.largest_block}

    def apply(self, index: int, node: Node, strategy: Strategy, reads: list[int]) -> list[int]:
        """Emits an op, or its decomposition, and returns the slots of its results."""
        names = [self._name(var, node) for var in node.outputs]
        origin, layers = self.within or node, self.graph.layered.get(node.outputs[0])
        variables = [None if self.within else self.graph.originals.get(var, var) for var in node.outputs]
        if mark_of(node):
            writes = reads
        elif node.op is resharded:
            stops = (*strategy.inputs, *dict(node.attrs)["via"], *strategy.outputs)
            writes = [self._reshard(reads[0], stops, node.inputs[0], index, backward=node.backward)]
        elif strategy.staged:
            stages = stages_of(self.problem.choices[index].call, strategy)
            writes = Lowering(stages, self.builder, origin, names[0]).run(reads)
            for slot, name, var in zip(writes, names, variables):
                if slot not in reads:
                    self.builder.slots[slot] = self.builder.slots[slot]._replace(name=name, var=var, layers=layers)
        else:
            kinds = zip(names, (self.graph.types[var] for var in node.outputs), strategy.outputs, variables)
            writes = [self.builder.slot(Slot(n, t.dtype, x, var, layers, t.density)) for n, t, x, var in kinds]
            where = origin.source, origin.backward, origin.place
            self.builder.emit(Compute(node.op, node.attrs, tuple(reads), tuple(writes), *where))
        return writes

    def _name(self, var: Var, node: Node) -> str:
        return f"{self.name}.{node.op}" if self.within else self.problem.names[var]

    def _reduce_early(self, var: Var) -> None:
        """If nothing reads a partial value as it is, it is reduced at once and its parts are freed."""
        made, needs = self.made(var), self._needs(var)
        if made.partial and made not in needs:
            for need, index in needs.items():
                if need.largest_block <= made.largest_block:
                    self._obtain(var, need, index)

    def _needs(self, var: Var) -> dict[DistAttr, int]:
        """The layouts in which a value is read, each with its first reader."""
        needs: dict[DistAttr, int] = {}
        for index, operand in self.problem.readers[var]:
            needs.setdefault(self.strategies[index].inputs[operand], index)
        return needs

    def _obtain(self, var: Var, layout: DistAttr, reader: int) -> int:
        if layout not in self.copies[var]:
            needs = self._needs(var)
            source = reshard_tree(self.made(var), frozenset(needs), self.graph.types[var].itemsize).sources[layout]
            start = self._obtain(var, source, needs.get(source, reader))
            # It goes where the value was made, so a loop does not repeat it for a value from outside.
            self.copies[var][layout] = self._reshard(start, (source, layout), var, reader, self.depths[var])
        return self.copies[var][layout]

    def _reshard(
        self, slot: int, stops: Sequence[DistAttr], var: Var, reader: int, depth: int = -1, backward: bool | None = None
    ) -> int:
        start, layout = self.builder.slots[slot], stops[-1]
        if stops[0] == layout:
            return slot
        legs = (plan_reshard(*pair, start.itemsize, self.builder.cluster) for pair in itertools.pairwise(stops))
        start, (var, reader) = start._replace(layers=self.graph.layered.get(var, start.layers)), self._ends(var, reader)
        maker, user = (self.problem.choices[i].node for i in (self.problem.makers[var][0], reader))
        # A reduction belongs to the op that left the parts; anything else to the op that asks for it.
        origin = self.within or (maker if start.layout.partial and maker else user) or maker
        where = (origin.source, origin.backward) if origin else (None, False)
        where = where if backward is None else (where[0], backward)
        why = self._why(start, layout, var, reader)
        for hop in (hop for leg in legs for hop in leg.hops):
            before, slot = slot, self.builder.slot(start._replace(layout=hop.target))
            self.builder.emit(Move(hop, (before,), (slot,), why, *where), depth)
        return slot

    def _ends(self, var: Var, reader: int) -> tuple[Var, int]:
        """The value and its reader as the user knows them, past the nodes that only reshard."""
        choices, readers = self.problem.choices, self.problem.readers
        while choices[reader].call.op is resharded and (later := readers[choices[reader].writes[0]]):
            reader = later[0][0]
        while (maker := choices[self.problem.makers[var][0]]).call.op is resharded:
            var = maker.reads[0]
        return var, reader

    def _why(self, start: Slot, layout: DistAttr, var: Var, reader: int) -> str:
        def at(node: Node) -> str:
            mark = mark_of(node)
            what = str(node.op) if not mark else f"the layout given for {mark.name}" if mark.name else "constrain"
            return f"{what} at {node.source}" if node.source and not self.within else what

        def described(x: DistAttr) -> str:
            elsewhere = f" on ranks {list(x.mesh.ranks)}" if start.layout.mesh != layout.mesh else ""
            return f"[{x}]{elsewhere}"

        maker, user = self.problem.choices[self.problem.makers[var][0]], self.problem.choices[reader]
        made = self.made(var)
        has = f"{at(maker.node)} leaves" if maker.node else "the caller holds"
        parts = f", a partial {made.reduction} over {'+'.join(made.partial)}" if made.partial else ""
        needs = f"{at(user.node)} needs" if user.node else "the result needs"
        meanwhile = f", by then held as {described(start.layout)}" if start.layout != made else ""
        reason = f"{has} {start.name} as {described(made)}{parts}{meanwhile}; {needs} {described(layout)}"
        if not self.within:
            return reason
        line = f" at {self.within.source}" if self.within.source else ""
        return f"within {self.within.op}{line} over a split dim, {reason}"
