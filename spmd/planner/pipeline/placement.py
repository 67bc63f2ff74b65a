"""Cuts a program for one stage's mesh into a pipeline: each step gets its stage, with sends between the stages."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from spmd.errors import Error, suggest
from spmd.graph.ir import Graph
from spmd.mesh.hops import SEND, Hop, send
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import is_float
from spmd.planner.pipeline.balance import balanced
from spmd.planner.pipeline.body import Body, Turn
from spmd.planner.pipeline.stages import Pipeline, relocated, relocated_hop, stage_meshes, transfer
from spmd.planner.program import Compute, Move, Pass, Program, Repeat, Schedule, Slot, Staging
from spmd.planner.schedules import Order

# Values of this many elements, such as a norm or an optimizer's settings, go to the arrays and not the other way.
FEW = 16


@dataclass(eq=False)
class _Scope:
    """A pass, or one mesh's share of what comes before or after the loop. `has` leads from old slots to new ones."""

    mesh: ProcessMesh
    steps: list[Compute | Move]
    has: dict[int, int] = field(default_factory=dict)
    sends: list[Move] = field(default_factory=list)
    carries: list[int] = field(default_factory=list)


def placed(
    body: Body,
    cuts: Sequence[int],
    mesh: ProcessMesh,
    meshes: Sequence[ProcessMesh],
    axis: str,
    ties: Mapping[str, str],
) -> Program:
    """`cuts` are the places at which chunks begin. `ties` names, for a result, the argument whose stage it keeps."""
    return _Placement(body, cuts, mesh, meshes, axis).program(ties)


class _Placement:
    def __init__(
        self, body: Body, cuts: Sequence[int], mesh: ProcessMesh, meshes: Sequence[ProcessMesh], axis: str
    ) -> None:
        self.body, self.old, self.cuts = body, body.program, cuts
        self.mesh, self.meshes, self.axis = mesh, tuple(meshes), axis
        self.slots: list[Slot] = []
        first, last = list[Compute | Move](), list[Compute | Move]()
        self.before, self.after = ({x: _Scope(x, steps) for x in (*meshes, mesh)} for steps in (first, last))
        stages = [meshes[chunk % len(meshes)] for chunk in range(len(cuts) + 1)]
        self.passes = [_Scope(stage, []) for stage in stages + stages[::-1]]
        self.makers = {slot: step for step in (*body.before, *body.steps, *body.after) for slot in step.writes}
        self.early = {*self.old.inputs.values(), *(slot for step in body.before for slot in step.writes)}
        self.following = dict(body.loop.carried)
        # The one scope that has made each value which cannot be made again elsewhere.
        self.homes: dict[int, _Scope] = {}
        self.arrived: dict[tuple[int, ProcessMesh], int] = {}

    def program(self, ties: Mapping[str, str]) -> Program:
        body, old = self.body, self.old
        # In this order a gradient is added to its total as soon as it is made.
        for index in sorted(body.turns, key=body.turns.__getitem__):
            self._settle(body.steps[index], self.passes[self._number(body.turns[index])])
        for start, following in self.following.items():
            self._obtain(start, home := self.homes.get(following, self.passes[0]))
            self.homes[start] = home
        passes = tuple(map(self._closed, self.passes))
        for step in body.after:
            if mesh := self._stage_after(step):
                self._settle(step, self.after[mesh])
        tied = {name: old.inputs[argument] for name, argument in ties.items()}
        outputs = {name: self._result(slot, tied.get(name)) for name, slot in old.outputs.items()}
        inputs = {name: self._argument(slot, self.meshes[0]).has[slot] for name, slot in old.inputs.items()}
        loop = Repeat.of_passes(body.loop.rounds, Schedule(self.axis, self.meshes, passes))
        steps = (*self.before[self.mesh].steps, loop, *self.after[self.mesh].steps)
        return replace(old, mesh=self.mesh, slots=tuple(self.slots), inputs=inputs, outputs=outputs, steps=steps)

    def _number(self, turn: Turn) -> int:
        chunk = bisect.bisect_right(self.cuts, abs(turn[1]))
        return len(self.passes) - 1 - chunk if turn[0] else chunk

    def _size(self, slot: int) -> int:
        return math.prod(self.old.slots[slot].layout.shape)

    def _closed(self, scope: _Scope) -> Pass:
        """Each pass sees the micro-batches in order, so it is a loop of its own, with its own counter."""
        carried = []
        for start in scope.carries:
            if self.homes.get(self.following[start], scope) is not scope:
                raise Error("One micro-batch reads what another left, so they cannot overlap. Only add them up.")
            carried.append((scope.has[start], self._obtain(self.following[start], scope)))
        return Pass(tuple(scope.steps), tuple(scope.sends), tuple(carried))

    def _stage_after(self, step: Compute | Move) -> ProcessMesh | None:
        """That of its largest operand that has one. None leaves the step to those that read its results."""
        bases = [base for base in map(self.body.base, step.reads) if base in self.homes]
        if step.is_view or all(base in self.early and base not in self.following for base in bases):
            return None
        largest = max((base for base in reversed(bases) if self.homes[base].mesh in self.meshes), key=self._size)
        return None if self._size(largest) <= FEW < self._size(step.writes[0]) else self.homes[largest].mesh

    def _result(self, slot: int, argument: int | None) -> int:
        home = self.homes.get(slot)
        mesh = self.mesh if self._size(slot) <= 1 else home.mesh if home else self.meshes[0]
        return self._obtain(slot, self.after[mesh if argument is None else self._argument(argument, mesh).mesh])

    def _argument(self, slot: int, reader: ProcessMesh) -> _Scope:
        """An argument lives with its first reader. All the stages are given numbers and token ids."""
        if slot not in self.homes:
            is_shared = self._size(slot) <= 1 or not is_float(self.old.slots[slot].dtype)
            home = self.homes[slot] = self.before[self.mesh if is_shared else reader]
            home.has[slot] = self._new(slot, home.mesh)
        return self.homes[slot]

    def _new(self, slot: int, mesh: ProcessMesh) -> int:
        self.slots.append(self.old.slots[slot]._replace(layout=relocated(self.old.slots[slot].layout, mesh)))
        return len(self.slots) - 1

    def _settle(self, step: Compute | Move, scope: _Scope) -> None:
        for slot in step.reads:
            self._obtain(slot, scope)
        scope.has |= zip(step.writes, self._emit(step, scope))
        self.homes |= dict.fromkeys(step.writes, scope)

    def _emit(self, step: Compute | Move, scope: _Scope) -> tuple[int, ...]:
        reads, writes = tuple(scope.has[x] for x in step.reads), tuple(self._new(x, scope.mesh) for x in step.writes)
        if isinstance(step, Move):
            step = step._replace(hop=relocated_hop(step.hop, scope.mesh), reads=(reads[0],), writes=(writes[0],))
        else:
            step = step._replace(reads=reads, writes=writes)
        scope.steps.append(step)
        return writes

    def _obtain(self, wanted: int, reader: _Scope) -> int:
        """The slot in which a scope finds a value. What is not yet there is sent, or made on the spot."""
        pending = [(wanted, reader)]
        while pending:
            slot, scope = pending.pop()
            if slot in scope.has:
                continue
            step, is_start = self.makers.get(slot), slot in self.following and scope is not self.after[scope.mesh]
            if step is None or (slot in self.homes and not is_start):
                scope.has[slot] = self._fetch(slot, scope)
                continue
            # Views are made again by each reader, so that only whole arrays outlive a pass.
            where = self.before[scope.mesh] if slot in self.early and not step.is_view else scope
            if missing := [(operand, where) for operand in step.reads if operand not in where.has]:
                pending += [(slot, scope), *reversed(missing)]
            elif is_start:
                (scope.has[slot],) = self._emit(step, where)
                scope.carries.append(slot)
            else:
                if slot not in where.has:
                    where.has |= zip(step.writes, self._emit(step, where))
                scope.has[slot] = where.has[slot]
        return reader.has[wanted]

    def _fetch(self, slot: int, scope: _Scope) -> int:
        home = self.homes[slot] if slot in self.makers else self._argument(slot, scope.mesh)
        if home.mesh == scope.mesh:
            return home.has[slot]
        if (slot, scope.mesh) not in self.arrived:
            is_last = scope is self.after[scope.mesh]
            if is_last or slot not in self.makers:
                # An argument that the loop reads is sent once, before it.
                sender = receiver = (self.after if is_last else self.before)[scope.mesh]
            else:
                sender, receiver = home, scope
            self.arrived[slot, scope.mesh] = self._carry(home.has[slot], sender, receiver)
        return self.arrived[slot, scope.mesh]

    def _carry(self, slot: int, sender: _Scope, receiver: _Scope) -> int:
        value, mesh = self.slots[slot], receiver.mesh
        layout, target = value.layout, relocated(value.layout, mesh)
        if layout.mesh == self.mesh:
            hops: Sequence[Hop] = [Hop("slice", layout, target)]
        elif mesh == self.mesh:
            hops = [send(layout, target, self.axis)]
        else:
            hops = transfer(layout, mesh, self.axis, value.itemsize, self.old.cluster)
        why = f"{value.name} is on {self._name(layout.mesh)}, and {self._name(mesh)} needs it"
        backward, is_sent = sender in self.passes[len(self.passes) // 2 :], False
        for hop in hops:
            self.slots.append(value._replace(layout=hop.target))
            step, slot = Move(hop, (slot,), (len(self.slots) - 1,), why, backward=backward), len(self.slots) - 1
            if hop.kind == SEND and sender is not receiver:
                sender.sends.append(step)
                is_sent = True
            else:
                (receiver if is_sent else sender).steps.append(step)
        return slot

    def _name(self, mesh: ProcessMesh) -> str:
        return "every stage" if mesh == self.mesh else f"stage {self.meshes.index(mesh)}"


def staged(
    whole: Program, mesh: ProcessMesh, pipeline: Pipeline, ties: Mapping[str, str], cuts: Sequence[int], cap: int | None
) -> Program:
    """`whole` is lowered for the first stage's mesh. Without `cuts`, they are chosen to fit the memory `cap`."""
    body, meshes = Body(whole), stage_meshes(mesh, pipeline.axis)
    order = Order(len(meshes), pipeline.interleave, body.loop.rounds)
    if not cuts:
        places = body.cuts(order.passes // 2)
        loads, temporaries = body.loads(places)
        firsts = balanced(loads, order, cap and max(cap - temporaries, 1))
        cuts = [places[first - 1] for first in firsts[1:-1]]
    return restaged(Staging(whole, pipeline.axis, tuple(cuts), ties), mesh, body)


def restaged(staging: Staging, mesh: ProcessMesh, body: Body | None = None) -> Program:
    """The pipeline that `staging` describes."""
    whole, axis, cuts, ties = staging
    meshes = stage_meshes(mesh, axis)
    if whole.mesh != meshes[0] or (len(cuts) + 1) % len(meshes) or list(cuts) != sorted({*cuts}):
        raise Error(
            f"{len(cuts)} cuts do not fit {len(meshes)} stages. Give them in the model's order, none twice, "
            "and one fewer than the stages times their interleaved chunks."
        )
    return replace(placed(body or Body(whole), cuts, mesh, meshes, axis, ties), staging=staging)


def named_cuts(graph: Graph, mesh: ProcessMesh, pipeline: Pipeline) -> list[int]:
    """The places just after the values that the pipeline's `cuts` name."""
    names, chunks = pipeline.cuts, mesh[pipeline.axis] * pipeline.interleave
    if names and len(names) != chunks - 1:
        raise Error(f"{len(names)} cuts do not make {chunks} chunks. Give {chunks - 1}.")
    places = {graph.labels.get(x.outputs[0], ""): x.place + 1 for x in graph.nodes if names and not x.backward}
    if unknown := [name for name in names if not name or name not in places]:
        raise Error(f"No value is named {unknown[0]!r}, so no stage can end there. {suggest(unknown[0], places)}")
    return [places[name] for name in names]
