"""The memory that a plan holds at each step, from the lifetimes of its buffers."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spmd.mesh.process_mesh import Ints, ProcessMesh
from spmd.planner.liveness import Lifetimes, lifetimes
from spmd.planner.program import Move, Program, Repeat, walk

KINDS = ("arguments", "results", "activations", "gradients", "resharded copies", "temporaries")


class Buffer(NamedTuple):
    """The memory that `slot` is the first to use, held from step `first` to step `last` as `walk` numbers them.

    It stands for as many `arrays`, in other layers or micro-batches. One that `is_saved` waits for the backward pass.
    Those of other layers have the first steps of the `scans` that make and free them.
    """

    slot: int
    kind: str
    nbytes: int
    first: int
    last: int
    arrays: float = 1
    is_saved: bool = False
    scans: tuple[int, ...] = ()

    def times(self, factor: float, first: int, last: int) -> Buffer:
        return self._replace(nbytes=round(self.nbytes * factor), arrays=self.arrays * factor, first=first, last=last)


class Memory(NamedTuple):
    """The fullest rank's buffers, and for each of `KINDS` the bytes that it holds at each step."""

    buffers: list[Buffer]
    held: dict[str, Ints]
    peak_step: int

    @property
    def peak_by_kind(self) -> dict[str, int]:
        return {kind: int(held[self.peak_step]) for kind, held in self.held.items()}

    @property
    def peak_bytes(self) -> int:
        return sum(self.peak_by_kind.values())


def memory_of(program: Program) -> Memory:
    """Each buffer counts with its largest block. Arguments and results are held for the whole run."""
    return max(memories_of(program), key=lambda option: option.peak_bytes)


def memories_of(program: Program) -> Iterator[Memory]:
    """One for each set of ranks that are on the same meshes. For a pipeline, that is one for each stage."""
    by_mesh: defaultdict[ProcessMesh, list[Buffer]] = defaultdict(list)
    buffers, count = buffers_of(program)
    for buffer in buffers:
        by_mesh[program.slots[buffer.slot].layout.mesh].append(buffer)
    if (loop := program.pipeline) and loop.schedule:
        for stage, mesh in enumerate(loop.schedule.meshes):
            shared = by_mesh[program.mesh] if mesh != program.mesh else []
            yield _summed(by_mesh[mesh] + shared + _in_flight(program, stage, by_mesh[mesh]), count)
    elif len(by_mesh) <= 1:
        yield _summed(buffers, count)
    else:
        for meshes in dict.fromkeys(tuple(mesh for mesh in by_mesh if rank in mesh) for rank in program.mesh.ranks):
            yield _summed([x for mesh in meshes for x in by_mesh[mesh]], count)


def pass_starts(program: Program) -> list[int]:
    """The first step of each pass of a pipeline, and the first after them, as `walk` numbers the steps."""
    loop = program.pipeline
    assert loop and loop.schedule
    first = next(index for index, step in enumerate(program.steps) if step is loop)
    return [*itertools.accumulate((len(x.steps) + len(x.sends) for x in loop.schedule.passes), initial=first)]


def _in_flight(program: Program, stage: int, buffers: list[Buffer]) -> list[Buffer]:
    """The steps show one micro-batch. These are the activations of the others that the stage holds meanwhile."""
    loop, starts = program.pipeline, pass_starts(program)
    assert loop and loop.schedule
    order = loop.schedule.order(loop.rounds)
    saved: list[list[Buffer]] = [[] for _ in range(order.laps)]
    for buffer in buffers:
        if buffer.is_saved and starts[0] <= buffer.first and buffer.last < starts[-1]:
            saved[order.chunk(bisect.bisect_right(starts, buffer.last) - 1) // order.stages].append(buffer)
    sizes = [sum(x.nbytes for x in lap) for lap in saved]
    counts = order.in_flight(stage, sizes)
    # A chunk that holds none when the stage is fullest has one in the steps, which the others make up for.
    more = [size * (count - 1) for size, count in zip(sizes, counts)]
    share = sum(more) / max(sum(size for size in more if size > 0), 1)
    return [
        x.times((count - 1) * share, starts[0], starts[-1] - 1)
        for lap, count in zip(saved, counts)
        for x in lap
        if count > 1
    ]


def buffers_of(program: Program) -> tuple[list[Buffer], int]:
    """And the number of steps."""
    steps, live = [step for step, _ in walk(program.steps)], lifetimes(program)
    end, found = max(len(steps) - 1, 0), []
    loops = (
        step
        for step in program.steps
        if isinstance(step, Repeat) and not step.layers and any(x.backward for x, _ in walk(step.steps))
    )
    totals = {live.owners[start] for loop in loops for start, _ in loop.carried}
    copies = {*program.inputs.values()}
    for step in steps:
        copies.update(
            step.writes if (isinstance(step, Move) or step.is_view) and copies.issuperset(step.reads or [-1]) else ()
        )
    for slot, (first, ends) in live.spans.items():
        last = min(int(ends), end)
        if first < 0 or ends >= len(steps):
            kind, first, last = "arguments" if first < 0 else "results", 0, end
        elif slot in totals:
            kind = "gradients"
        elif steps[first].backward != steps[last].backward:
            kind = "gradients" if steps[first].backward else "activations"
        else:
            kind = "resharded copies" if isinstance(steps[first], Move) else "temporaries"
        layers = program.slots[slot].layers if kind in ("arguments", "results") else None
        is_saved = kind == "activations"
        # A weight that was gathered for the forward pass may wait for the backward pass too.
        kind = "resharded copies" if is_saved and slot in copies else kind
        one = Buffer(slot, kind, program.slots[slot].nbytes, first, last, is_saved=is_saved)
        found.append(one.times(layers.rounds, first, last) if layers else one)
    return found + _other_layers(program, found, live), end + 1


def _other_layers(program: Program, buffers: list[Buffer], live: Lifetimes) -> list[Buffer]:
    """The steps show one layer. These are what the others hand from one scan to a later one.

    A scan is fullest in its last round if it leaves more than it frees, and else in its first.
    """
    scans, position = list[tuple[Repeat, range]](), 0
    for step in program.steps:
        count = len(step.steps) if isinstance(step, Repeat) else 1
        if isinstance(step, Repeat) and step.layers:
            scans.append((step, range(position, position + count)))
        position += count
    within = {index: number for number, (_, extent) in enumerate(scans) for index in extent}
    by_slot = {x.slot: x for x in buffers if x.kind not in ("arguments", "results")} if scans else {}
    made = [(x, within.get(x.first)) for x in by_slot.values()]
    # Each layer but the first reads the carried value that the one before it made.
    made += [
        (by_slot[x], n)
        for n, (scan, _) in enumerate(scans)
        for old, _ in scan.carried
        if (x := live.owners.get(old, -1)) in by_slot
    ]
    handed, growth = [], [0] * len(scans)
    for buffer, maker in made:
        reader = within.get(buffer.last)
        if maker is not None and reader not in (None, maker) and scans[maker][0].layers == scans[reader or 0][0].layers:
            handed.append((buffer, maker, reader or 0))
            growth[maker] += buffer.nbytes
            growth[reader or 0] -= buffer.nbytes
    found = []
    for buffer, maker, reader in handed:
        (scan, making), (_, reading) = scans[maker], scans[reader]
        first, stop = (
            making.start if growth[maker] > 0 else making.stop,
            reading.start if growth[reader] > 0 else reading.stop,
        )
        found.append(buffer.times(scan.rounds - 1, first, stop - 1)._replace(scans=(making.start, reading.start)))
    return found


def _summed(buffers: list[Buffer], count: int) -> Memory:
    changes = {kind: np.zeros(count + 1, np.int64) for kind in KINDS}
    for buffer in buffers:
        changes[buffer.kind][buffer.first] += buffer.nbytes
        changes[buffer.kind][buffer.last + 1] -= buffer.nbytes
    held = {kind: np.cumsum(change[:-1]) for kind, change in changes.items()}
    return Memory(buffers, held, int(np.argmax(sum(held.values()))))
