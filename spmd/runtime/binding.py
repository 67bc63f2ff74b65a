"""Turns a plan's steps into a flat list of calls, with the arrays that stay in place bound once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from spmd.errors import Error
from spmd.mesh.pieces import shared_pieces, view
from spmd.planner.overlap import together
from spmd.planner.program import Compute, Move, Program, Repeat, Step, walk
from spmd.rules.op import Site
from spmd.runtime.backend import Backend, Calls
from spmd.runtime.collectives import Blocks, Leg
from spmd.runtime.commands import IMMEDIATE, Action, CommandBuffer
from spmd.runtime.communicator import Communicator
from spmd.runtime.routed import RoutedSteps

# Called after each step, in a loop too, with a slot that it wrote and that slot's blocks.
Watch = Callable[[Compute | Move, int, Blocks], None]
# An array of at most this many bytes is cheaper to copy, or to keep, than to bind again.
SMALL = 1 << 14
# A collective that has started holds a copy of its operand, so only this many may be under way.
MOST_STARTED = 3


def perform(calls: Calls) -> None:
    try:
        for step, call in calls:  # noqa: B007
            call()
    except Error as error:
        error.source = getattr(step, "source", None) or error.source
        raise


class Binder:
    """`arrays` has each rank's array by slot. Those of the `loose` slots change between runs.

    A step that touches a loose slot is bound anew each time that it runs. Small constants are computed here.
    If no one heeds NumPy's warnings (`is_quiet`), small elementwise ops become kernels once the compiler is
    loaded for another, so that they all join in batches.
    """

    def __init__(
        self,
        program: Program,
        backend: Backend,
        communicator: Communicator,
        arrays: Mapping[int, list[Any]],
        loose: Collection[int],
        commands: CommandBuffer,
        watch: Watch | None,
        is_quiet: bool,
    ) -> None:
        self.program, self.communicator, self.arrays, self.commands, self.watch = (
            program,
            communicator,
            arrays,
            commands,
            watch,
        )
        self.backend, self.loose, self.constants = backend, {*loose}, set[int]()
        self._is_quiet, self._compiles_small_ops = is_quiet, False
        self._routed = RoutedSteps(program, backend, communicator)
        self._changing = {*program.outputs.values(), *_carried(program.steps)}
        # The collectives that are under way at this point of a run: the moves, and a place for what awaits them.
        self._started: list[tuple[list[Move], list[Action]]] = []

    def record(self, steps: Sequence[Step]) -> Calls:
        calls, groups, slots = Calls(), [*together(steps)], self.program.slots
        own = {slot for x in steps if not isinstance(x, Repeat) for slot in x.writes if slots[slot].is_routed}
        last = {slot: n for n, group in enumerate(groups if own else ()) for slot in _touched(group) if slot in own}
        for number, group in enumerate(groups):
            calls += self._calls(group)
            if own and (spent := [slot for slot in _touched(group) if last.get(slot) == number]):
                calls.append((group[-1], partial(self._release, spent)))
        return [*self.backend.batches(calls + self._waits())]

    def _waits(self, slots: Collection[int] | None = None, most: int = MOST_STARTED) -> Calls:
        """For the collectives that write these slots, or any, and for the oldest beyond the `most`."""
        calls, started, self._started = Calls(), self._started, []
        for number, (moves, wait) in enumerate(started):
            if slots is None or number < len(started) - most or any(move.writes[0] in slots for move in moves):
                calls.append((moves[-1], partial(lambda wait: wait.pop()(), wait)))
            else:
                self._started.append((moves, wait))
        return calls

    def _start(self, moves: list[Move], wait: list[Action]) -> None:
        wait[:] = [self.communicator.start(self._legs(moves), self.program.cluster)]

    def _calls(self, group: list[Any]) -> Calls:
        step, self.commands.calls = group[-1], []
        starts = self.communicator.overlaps and isinstance(step, Move) and not (step.hop.is_local or self.watch)
        starts = starts and not self._is_routed(step)
        reads = None if isinstance(step, Repeat) else [slot for x in group for slot in x.reads]
        calls = self._waits(reads, MOST_STARTED - starts)
        if starts:
            wait: list[Action] = []
            self._started.append((group, wait))
            return [*calls, (step, partial(self._start, group, wait))]
        with self.commands.scope():
            perform([(step, partial(self._record, group))])
        calls += [(step, call) for call in self.commands.calls]
        if self._is_quiet and not self._compiles_small_ops:
            self._compiles_small_ops = any(map(self.backend.is_batched, self.commands.calls))
        if self.watch and not isinstance(step, Repeat):
            calls += [(x, partial(self._show, x, slot)) for x in group for slot in x.writes]
        return calls

    def record_releasing(self, steps: Sequence[Step], births: Mapping[int, Sequence[Action]]) -> Calls:
        """A loose slot gets its memory from its `births` just before it is written, and is let go once it is read."""
        groups = [*together(steps)]
        touched = [*map(_touched, groups)]
        last = {slot: number for number, slots in enumerate(touched) for slot in slots}
        calls, unborn, kept = Calls(), dict(births), {*self.program.outputs.values()}
        for number, (group, slots) in enumerate(zip(groups, touched)):
            calls += [(group[-1], birth) for slot in slots for birth in unborn.pop(slot, ())]
            calls += self._calls(group)
            if spent := [slot for slot in slots if last[slot] == number and slot in self.loose and slot not in kept]:
                calls.append((group[-1], partial(self._release, spent)))
        return [*self.backend.batches(calls + self._waits())]

    def _release(self, slots: Sequence[int]) -> None:
        for arrays in self.arrays.values():
            for slot in slots:
                arrays[slot] = None

    def blocks(self, slot: int) -> dict[int, Any]:
        mesh = self.program.slots[slot].layout.mesh
        return {rank: arrays[slot] for rank, arrays in self.arrays.items() if rank in mesh}

    def _show(self, step: Compute | Move, slot: int) -> None:
        assert self.watch
        self.watch(step, slot, {rank: self._routed.written_out(x) for rank, x in self.blocks(slot).items()})

    def _is_routed(self, step: Compute | Move) -> bool:
        return any(self.program.slots[slot].is_routed for slot in step.reads + step.writes)

    def _record_routed(self, step: Compute | Move) -> None:
        ranks = [rank for rank in self.arrays if any(rank in self.blocks(slot) for slot in step.reads + step.writes)]
        self.loose.update(slot for slot in step.writes if step.is_view or self.program.slots[slot].is_routed)

        def move(step: Move) -> None:
            for rank, rows in self._routed.move(step, self.blocks(step.reads[0]), ranks).items():
                self.arrays[rank][step.writes[0]] = rows

        if isinstance(step, Move):
            return self.commands.call(move, step)
        for rank in ranks:
            self.commands.call(self._routed.compute, step, self._site(step, rank), self.arrays[rank])

    def _record(self, group: list[Any]) -> None:
        step = group[0]
        if isinstance(step, Repeat):
            self._repeat(step)
        elif self._is_routed(step):
            self._record_routed(step)
        elif step.is_view:
            self._view(step)
        elif isinstance(step, Move):
            self._bind([slot for move in group for slot in move.reads + move.writes], partial(self._move, group))
        elif self._is_constant(step):
            self._keep(step.writes)
            self._writer(step)(IMMEDIATE)
        else:
            joins = self._compiles_small_ops and self.loose.isdisjoint(step.reads + step.writes)
            self._bind(
                step.reads + step.writes, self._writer(self.backend.for_batch(self.program, step) if joins else step)
            )

    def _bind(self, slots: Sequence[int], write: Callable[[CommandBuffer], None]) -> None:
        if self.loose.isdisjoint(slots):
            write(self.commands)
        else:
            self.commands.call(write, IMMEDIATE)

    def _is_constant(self, step: Compute) -> bool:
        fixed = self.constants.issuperset(step.reads) and self._changing.isdisjoint(step.writes)
        return fixed and all(self.program.slots[x].nbytes <= SMALL and x not in self.loose for x in step.writes)

    def _keep(self, slots: Sequence[int]) -> None:
        """Takes them out of the shared memory, where later steps would overwrite them."""
        self.constants.update(slots)
        for slot in slots:
            for rank, block in self.blocks(slot).items():
                self.arrays[rank][slot] = self.backend.empty(block.shape, block.dtype)

    def _repeat(self, step: Repeat) -> None:
        inner = self.record(step.steps)
        self.commands.calls = []
        for pair in step.carried:
            self._bind(pair, partial(self._carry, *pair))
        inner += [(step, call) for call in self.commands.calls]

        def run() -> None:
            for _ in range(step.rounds):
                perform(inner)

        self.commands.calls = [run]

    def _carry(self, current: int, following: int, commands: CommandBuffer) -> None:
        for rank, block in self.blocks(current).items():
            commands.copy(self.arrays[rank][following], block)

    def _move(self, moves: list[Move], commands: CommandBuffer) -> None:
        self.communicator.carry_out(self._legs(moves), self.program.cluster, commands)

    def _legs(self, moves: list[Move]) -> list[Leg]:
        return [Leg(move.hop, self.blocks(move.reads[0]), self.blocks(move.writes[0])) for move in moves]

    def _site(self, step: Compute, rank: int) -> Site:
        sides = [[self.program.slots[slot] for slot in side] for side in (step.reads, step.writes)]
        inputs, outputs = (tuple(slot.layout.block(rank) for slot in side) for side in sides)
        return Site(inputs, outputs, *(tuple(slot.dtype for slot in side) for side in sides))

    def _writer(self, step: Compute) -> Callable[[CommandBuffer], None]:
        ranks, slots = self.blocks(step.writes[0]), step.reads + step.writes
        writers = [
            (self.backend.writer(step.op, step.attrs, self._site(step, rank)), self.arrays[rank]) for rank in ranks
        ]

        def write(commands: CommandBuffer) -> None:
            for writer, arrays in writers:
                with commands.scope():
                    writer(commands, *[arrays[slot] for slot in slots])

        return write

    def _view(self, step: Compute | Move) -> None:
        viewers = [(self._viewer(step, rank), self.arrays[rank]) for rank in self.blocks(step.writes[0])]

        def take() -> None:
            for viewer, arrays in viewers:
                for slot, result in zip(step.writes, viewer(*[arrays[slot] for slot in step.reads])):
                    arrays[slot] = result

        if self.loose.isdisjoint(step.reads):
            take()
            pairs = ((x[step.reads[0]], x[slot]) for _, x in viewers for slot in step.writes)
            if self.constants.issuperset(step.reads):
                self.constants.update(step.writes)
                return
            # A reshape of a strided array is a copy.
            if all(self.backend.is_view_of(base, result) or not result.size for base, result in pairs):
                return
        self.loose.update(step.writes)
        self.commands.call(take)

    def _viewer(self, step: Compute | Move, rank: int) -> Callable[..., Any]:
        if isinstance(step, Compute):
            return self.backend.viewer(step.op, step.attrs, self._site(step, rank))
        block = step.hop.target.block(rank)
        if not (pieces := shared_pieces(step.hop.source.block(rank), block) if all(block.shape) else []):
            return lambda x: [self.backend.empty(block.shape, x.dtype)]
        whole = [old == new for old, new in zip(step.hop.source.dims, step.hop.target.dims)]
        selection = tuple(
            comb._replace(start=0, length=size, runs=1) if same else comb
            for comb, size, same in zip(pieces[0].source, block.shape, whole)
        )
        return lambda x: [view(x, selection)]


def _touched(steps: Sequence[Step]) -> list[int]:
    return [slot for x, _ in walk(steps) for slot in x.reads + x.writes]


def _carried(steps: Sequence[Step]) -> Iterator[int]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from (slot for pair in step.carried for slot in pair)
            yield from _carried(step.steps)
