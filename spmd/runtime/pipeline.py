"""Runs a pipelined plan: each of its parts has an ordinary executor, and the schedule says whose turn it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.planner.pipeline.parts import parts_of
from spmd.planner.program import Move, Program
from spmd.runtime.backend import Backend
from spmd.runtime.binding import Watch
from spmd.runtime.collectives import Blocks, Message
from spmd.runtime.communicator import Communicator
from spmd.runtime.executor import Executor

MAX_TASKS = 10**7
# The order of the sends comes from a timeline in which a backward pass takes twice as long as a forward one.
FORWARD, BACKWARD = 1.0, 2.0


def executor_for(program: Program, backend: Backend, communicator: Communicator) -> Executor:
    return (
        PipelineExecutor(program, backend, communicator)
        if program.pipeline
        else Executor(program, backend, communicator)
    )


class PipelineExecutor(Executor):
    """All ranks go through one list of passes and sends, and skip those of other stages. So none can deadlock.

    It stands in for an `Executor`, with its `program`, `communicator` and `run`, and leaves all memory to its parts.
    """

    def __init__(self, program: Program, backend: Backend, communicator: Communicator) -> None:
        loop = program.pipeline
        assert loop and loop.schedule
        self.program, self.communicator, self._passes = program, communicator, loop.schedule.passes
        self.backend, order = backend, loop.schedule.order(loop.rounds)
        if order.passes * order.rounds > MAX_TASKS:
            raise Error(f"The pipeline has more than {MAX_TASKS} passes in one step. Use fewer micro-batches.")
        *parts, last = parts_of(program)
        # Activations and running totals that these are done with must be let go.
        self._first, *self._parts = (Executor(x, backend, communicator, keeps=False, is_part=True) for x in parts)
        self._last = Executor(last, backend, communicator, is_part=True)
        here = [any(rank in mesh for rank in communicator.ranks) for mesh in loop.schedule.meshes]
        readers: defaultdict[int, list[int]] = defaultdict(list)
        for number, part in enumerate(self._parts):
            for slot in (*part.program.inputs.values(), *(send.reads[0] for send in self._passes[number].sends)):
                readers[slot].append(number)
        # What each pass is the last to read, and the sends that it is the first to wait for.
        self._spent: list[set[int]] = [set() for _ in self._passes]
        self._awaited: list[list[Move]] = [[] for _ in self._passes]
        for slot, numbers in readers.items():
            self._spent[numbers[-1]].add(slot)
        for send in (send for x in self._passes for send in x.sends):
            self._awaited[readers[send.writes[0]][0]].append(send)
        self._is_here = [here[order.stage(number)] for number in range(order.passes)]
        seconds = [FORWARD] * (order.passes // 2) + [BACKWARD] * (order.passes // 2)
        starts: defaultdict[float, list[tuple[int, int]]] = defaultdict(list)
        for number, ends in enumerate(order.ends(seconds, [0.0] * order.stages)):
            if self._is_here[number] or any(self._holders(send.reads[0]) for send in self._awaited[number]):
                for batch, end in enumerate(ends):
                    starts[end - seconds[number]].append((number, batch))
        self._ticks = [starts[start] for start in sorted(starts)]
        # For each stage in this process, the most micro-batches whose activations it held at once in the last run.
        self.most_held: dict[int, int] = {}
        self._stages = [order.stage(number) for number in range(order.passes)]

    def run(self, inputs: Mapping[str, Blocks], watch: Watch | None = None) -> dict[str, dict[int, Array]]:
        shared = {slot: inputs[name] for name, slot in self.program.inputs.items()}
        shared |= _performed(self._first, shared, {}, (), watch)
        # By stage and micro-batch: the values that a later pass reads. By slot and micro-batch: those to be sent.
        held: dict[int, dict[int, dict[int, Blocks]]] = {stage: {} for stage in self._stages}
        outbox: dict[tuple[int, int], Blocks] = {}
        self.most_held = {}
        for tick in self._ticks:
            arrived = self._exchange(tick, outbox)
            for number, batch in tick:
                if not self._is_here[number]:
                    continue
                stage, part = self._stages[number], self._passes[number]
                own, sent = held[stage].setdefault(batch, {}), {send.reads[0] for send in part.sends}
                for send in self._awaited[number]:
                    own[send.writes[0]] = arrived.pop((send.writes[0], batch))
                    if watch:
                        watch(send, send.writes[0], own[send.writes[0]])
                own |= _performed(self._parts[number], shared, own, self._spent[number] - sent, watch)
                self.most_held[stage] = max(self.most_held.get(stage, 0), len(held[stage]))
                shared |= {start: own.pop(following) for start, following in part.carried}
                outbox |= {(send.writes[0], batch): own[send.reads[0]] for send in part.sends}
                for slot in self._spent[number]:
                    own.pop(slot, None)
                if not own:
                    del held[stage][batch]
                del own
        results = {slot: shared[slot] for slot in self.program.outputs.values() if slot in shared}
        shared = {slot: shared[slot] for slot in self._last.program.inputs.values()}
        results |= _performed(self._last, {}, shared, [*shared], watch)
        return {name: dict(results[slot]) for name, slot in self.program.outputs.items()}

    def _holders(self, slot: int) -> list[int]:
        return [rank for rank in self.communicator.ranks if rank in self.program.slots[slot].layout.mesh]

    def _exchange(
        self, tick: list[tuple[int, int]], outbox: dict[tuple[int, int], Blocks]
    ) -> dict[tuple[int, int], Blocks]:
        """Delivers what the passes that start now wait for. Neighbours so swap an activation and a gradient at once."""
        sends, receives, arrived = list[Message](), list[Message](), dict[tuple[int, int], Blocks]()
        for number, batch in tick:
            for send in self._awaited[number]:
                (slot,), source, target = send.writes, send.hop.source.mesh, send.hop.target.mesh
                for rank, block in outbox.pop((slot, batch), {}).items():
                    sends.append(Message(rank, target.rank_at(source.coords(rank)), block))
                dtype = self.program.slots[slot].dtype
                blocks = {rank: send.hop.target.block(rank) for rank in self._holders(slot)}
                places = {rank: self.backend.empty(block.shape, dtype) for rank, block in blocks.items()}
                receives += [Message(source.rank_at(target.coords(rank)), rank, x) for rank, x in places.items()]
                arrived[slot, batch] = places
        if sends or receives:
            self.communicator.exchange(sends, receives)
        return arrived


def _performed(
    part: Executor, shared: Mapping[int, Blocks], own: dict[int, Blocks], spent: Collection[int], watch: Watch | None
) -> dict[int, Blocks]:
    """Takes the `spent` arguments out of `own` first, so that each is freed as soon as the part has read it."""
    given = {name: own[slot] if slot in own else shared[slot] for name, slot in part.program.inputs.items()}
    for slot in spent:
        own.pop(slot, None)
    return {part.program.outputs[name]: blocks for name, blocks in part.run(given, watch).items()}
