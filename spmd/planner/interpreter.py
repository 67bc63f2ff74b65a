"""The one interpreter of plans. It runs whichever ranks its transport has in this process, in lockstep."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.pieces import shared_pieces, view
from spmd.planner.buffers import ALIGNMENT, assign_buffers
from spmd.planner.moves import bind_hop
from spmd.planner.plan import Compute, Move, Plan, Repeat, Step
from spmd.planner.transport import Blocks, Transport
from spmd.rules.op import Site
from spmd.rules.value import RECORDER

Action = Callable[[], object]
# Called after each step outside a loop, with a slot that it wrote and that slot's blocks.
Watch = Callable[[Compute | Move, int, Blocks], None]


class Interpreter:
    """A plan bound to a transport: kernels chosen, routes worked out, memory laid out."""

    def __init__(self, plan: Plan, transport: Transport) -> None:
        self.plan, self.transport = plan, transport
        self.ranks = [rank for rank in transport.ranks if rank in plan.mesh]
        buffers = assign_buffers(plan)
        self._arrays: dict[int, list[Any]] = {rank: [None] * len(plan.slots) for rank in self.ranks}
        # Slots whose memory leaves with the results, by the slot that first owns it.
        self._passing: dict[int, list[int]] = {}
        for slot, owner in buffers.owners.items():
            if owner not in buffers.offsets:
                self._passing.setdefault(owner, []).append(slot)
        for rank, arrays in self._arrays.items():
            arena = np.empty(buffers.arena_bytes + ALIGNMENT, np.uint8)
            arena = arena[-arena.ctypes.data % ALIGNMENT :]
            for slot, owner in buffers.owners.items():
                if owner in buffers.offsets and rank in plan.slots[slot].layout.mesh:
                    shape, dtype = plan.slots[slot].layout.block(rank).shape, plan.slots[slot].dtype
                    start = buffers.offsets[owner]
                    arrays[slot] = arena[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
        self._at_rest = {rank: list(arrays) for rank, arrays in self._arrays.items()}
        self._actions = self._bind(plan.steps)

    def run(self, inputs: Mapping[str, Blocks], watch: Watch | None = None) -> dict[str, dict[int, Array]]:
        """Donated inputs must be writable and in C order."""
        plan, token = self.plan, RECORDER.set(None)
        given = {slot: inputs[name] for name, slot in plan.inputs.items()}
        try:
            for owner, sharers in self._passing.items():
                for rank in self._holders(owner):
                    slot = plan.slots[owner]
                    array = (
                        given[owner][rank] if owner in given else np.empty(slot.layout.block(rank).shape, slot.dtype)
                    )
                    for sharer in sharers:
                        self._arrays[rank][sharer] = array
            self._perform(self._actions, watch)
            return {name: self._blocks(slot) for name, slot in plan.outputs.items()}
        finally:
            RECORDER.reset(token)
            for rank, arrays in self._arrays.items():
                arrays[:] = self._at_rest[rank]

    def _perform(self, actions: Sequence[tuple[Step, Action]], watch: Watch | None = None) -> None:
        for step, action in actions:
            try:
                action()
            except Error as error:
                error.source = getattr(step, "source", None) or error.source
                raise
            if watch and not isinstance(step, Repeat):
                for slot in step.writes:
                    watch(step, slot, self._blocks(slot))

    def _holders(self, slot: int) -> list[int]:
        return [rank for rank in self.ranks if rank in self.plan.slots[slot].layout.mesh]

    def _blocks(self, slot: int) -> dict[int, Array]:
        return {rank: self._arrays[rank][slot] for rank in self._holders(slot)}

    def _bind(self, steps: Sequence[Step]) -> list[tuple[Step, Action]]:
        def bound(step: Step) -> Action:
            if isinstance(step, Repeat):
                return self._repeat(step)
            if isinstance(step, Move) and not step.is_view:
                return self._move(step)
            binder: Any = self._compute if isinstance(step, Compute) else self._window
            actions = [binder(step, rank) for rank in self._holders(step.writes[0])]
            return actions[0] if len(actions) == 1 else lambda: [action() for action in actions]

        return [(step, bound(step)) for step in steps]

    def _repeat(self, step: Repeat) -> Action:
        actions = self._bind(step.steps)
        carried = [(self._arrays[rank], *pair) for pair in step.carried for rank in self._holders(pair[0])]

        def run() -> None:
            for _ in range(step.rounds):
                self._perform(actions)
                for arrays, current, following in carried:
                    np.copyto(arrays[current], arrays[following])

        return run

    def _move(self, step: Move) -> Action:
        mover, (source,), (target,) = (
            bind_hop(step.hop, self.transport, self.plan.cluster),
            step.reads,
            step.writes,
        )
        senders, receivers = ([(r, self._arrays[r]) for r in self._holders(slot)] for slot in (source, target))
        return lambda: mover({r: x[source] for r, x in senders}, {r: x[target] for r, x in receivers})

    def _window(self, step: Move, rank: int) -> Action:
        arrays, block = self._arrays[rank], step.hop.target.block(rank)
        pieces = shared_pieces(step.hop.source.block(rank), block) if all(block.shape) else []
        whole = [old == new for old, new in zip(step.hop.source.dims, step.hop.target.dims)]
        if not pieces:
            nothing = np.empty(block.shape, self.plan.slots[step.writes[0]].dtype)
            return lambda: arrays.__setitem__(step.writes[0], nothing)
        selection = tuple(
            comb._replace(start=0, length=size, runs=1) if same else comb
            for comb, size, same in zip(pieces[0].source, block.shape, whole)
        )
        return lambda: arrays.__setitem__(step.writes[0], view(arrays[step.reads[0]], selection))

    def _compute(self, step: Compute, rank: int) -> Action:
        arrays, op, reads, writes = self._arrays[rank], step.op, step.reads, step.writes
        sides = [[self.plan.slots[slot] for slot in side] for side in (reads, writes)]
        inputs, outputs = (tuple(slot.layout.block(rank) for slot in side) for side in sides)
        site = Site(inputs, outputs, *(tuple(slot.dtype for slot in side) for side in sides))
        writer, operands = op.writer(step.attrs, site), reads + writes
        if writer and not op.view:
            return lambda: writer(*[arrays[slot] for slot in operands])
        kernel: Any = writer or (lambda *given: op.run(given, step.attrs, site))

        def run() -> None:
            for slot, result in zip(writes, kernel(*[arrays[slot] for slot in reads])):
                if op.view:
                    arrays[slot] = result
                else:
                    np.copyto(arrays[slot], result)

        return run
