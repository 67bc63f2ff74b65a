"""When each step of a plan starts and ends, with collectives overlapping ops where the cluster lets them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from spmd.graph.ir import Layers
from spmd.mesh.cluster import Cluster
from spmd.mesh.hops import SEND
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.costs import exchange_seconds, step_seconds
from spmd.planner.program import Compute, Move, Pass, Program, Repeat, Schedule, Step, walk
from spmd.planner.schedules import Span
from spmd.rules.ops.elementwise import copy

COMPUTE, WITHIN_NODE, BETWEEN_NODES = "compute", "within node", "between nodes"
# A schedule with more passes than this is played for fewer micro-batches, and extended.
MOST_TASKS = 1 << 17
# Likewise for a scan over more layers than this.
MOST_LAYERS = 8
# Between nodes, a gather may start this many heavy ops early, which is about a layer.
PREFETCH = 8


class Event(NamedTuple):
    """Seconds from the start of the run. A step in a loop is given for the first of its `rounds`."""

    step: Compute | Move
    lane: str
    start: float
    end: float
    rounds: int


class Timeline(NamedTuple):
    """`events` has the steps in the order of `walk`, and `passes` those of a pipeline for each micro-batch.

    The busiest stage spends `bubble` seconds waiting for the others, and `exposed` seconds on communication
    that no op hides.
    """

    events: list[Event]
    seconds: float
    bubble: float = 0.0
    exposed: float = 0.0
    passes: Sequence[Span] = ()

    def busy(self, lane: str) -> float:
        return sum((event.end - event.start) * event.rounds for event in self.events if event.lane == lane)


@dataclass
class _Clocks:
    """For the ranks of one mesh: when each lane is next free, and when the last heavy op started."""

    free: dict[str, float]
    window: float = 0.0
    # When the last call of an op that merges ends. Such calls follow each other, merged or not.
    merged: float = 0.0
    starts: deque[float] = field(default_factory=lambda: deque(maxlen=PREFETCH))


def timeline_of(program: Program) -> Timeline:
    played = {x.layers: min(x.rounds, MOST_LAYERS) for x in program.steps if isinstance(x, Repeat) and x.layers}
    (run := _Run(program, played)).perform(program.steps, 1)
    times = first = np.array([run.join(), *(event.start for event in run.events)] if played else [run.join()])
    for layers in (layers for layers in played if layers.rounds > MOST_LAYERS):
        (half := _Run(program, played | {layers: MOST_LAYERS // 2}, run.costs)).perform(program.steps, 1)
        rate = (first - [half.join(), *(event.start for event in half.events)]) / (MOST_LAYERS // 2)
        times = times + rate * (layers.rounds - MOST_LAYERS)
    (seconds, *starts), working = times.tolist(), defaultdict[ProcessMesh, float](float)
    run.events[: len(starts)] = [x._replace(start=at, end=at + x.end - x.start) for x, at in zip(run.events, starts)]
    for event in run.events:
        if event.lane == COMPUTE:
            working[program.slots[event.step.writes[0]].layout.mesh] += (event.end - event.start) * event.rounds
    busiest = max(working, key=working.__getitem__, default=program.mesh)
    bubble = run.bubbles.get(busiest, 0.0)
    return Timeline(run.events, seconds, bubble, max(seconds - bubble - working[busiest], 0.0), run.passes)


def starts_by_layer(program: Program) -> dict[int, list[float]]:
    """When each step starts for each of its layers, by the first slot that it writes."""
    run = _Run(program, {x.layers: x.rounds for x in program.steps if isinstance(x, Repeat) and x.layers})
    run.perform(program.steps, 1)
    starts = defaultdict[int, list[float]](list)
    for event in run.events + run.of_later_layers:
        starts[event.step.writes[0]].append(event.start)
    return starts


def timeline_of_pass(program: Program, part: Pass) -> Timeline:
    """One pass alone. Its stage waits for its sends, as the ranks do."""
    run = _Run(program)
    run.totals = {following for _, following in part.carried}
    run.perform(part.steps, 1)
    for send in part.sends:
        start = run.join()
        run.events.append(Event(send, lane_of(send, program.cluster), start, run.join(step_seconds(program, send)), 1))
    return Timeline(run.events, run.join())


class _Run:
    """Heavy ops, those with FLOPs, run in order. Without overlap, so does everything.

    With overlap, any other step may start as early as the last heavy op did, once its operands are there. So a
    weight is gathered one product ahead, and a gradient is reduced while the backward pass goes on. A light op
    that is moved so still takes its time from the device.
    """

    def __init__(
        self, program: Program, played: Mapping[Layers, int] = {}, costs: dict[int, tuple[float, str]] | None = None
    ) -> None:
        self.program, self.played, self.events = program, played, list[Event]()
        # The seconds and the lane of each step, by the first slot that it writes.
        self.costs = costs or {}
        self.ready_by_layer: dict[tuple[Layers, int], dict[int, float]] = {}
        self.ready: dict[int, float] = {}
        self.clocks: dict[ProcessMesh, _Clocks] = {}
        self.joined = self.latest = 0.0
        self.bubbles: dict[ProcessMesh, float] = {}
        self.passes: list[Span] = []
        self.of_later_layers: list[Event] = []
        self.totals: set[int] = set()

    def join(self, later: float = 0.0) -> float:
        """Waits for all lanes of all meshes."""
        ends = (end for clocks in self.clocks.values() for end in clocks.free.values())
        self.joined = self.latest = max(self.latest, *ends, 0.0) + later
        self.clocks = {}
        return self.joined

    def perform(self, steps: Sequence[Step], rounds: int) -> None:
        for step in steps:
            if isinstance(step, Repeat) and step.schedule:
                self._play(step.schedule, step.rounds)
            elif isinstance(step, Repeat) and step.layers:
                self._play_layers(step, step.layers)
            elif isinstance(step, Repeat):
                start = self.join()
                self.totals.update(following for _, following in step.carried)
                self.perform(step.steps, rounds * step.rounds)
                once = self.join() - start
                end = self.join(once * (step.rounds - 1))
                if rounds == 1 and any(x.backward for x, _ in walk(step.steps)):
                    self._leave_loop(self.program.mesh, end, once, step.carried)
            else:
                self._place(step, rounds)

    def _play_layers(self, scan: Repeat, layers: Layers) -> None:
        """Layers overlap, and each waits only for its own values of earlier scans."""
        written, events = [slot for step, _ in walk(scan.steps) for slot in step.writes], self.events
        for layer in range(self.played[layers])[:: -1 if scan.reverse else 1]:
            self.ready |= (own := self.ready_by_layer.setdefault((layers, layer), {}))
            self.perform(scan.steps, scan.rounds)
            own |= {slot: self.ready[slot] for slot in written}
            self.ready |= {old: self.ready.get(new, 0.0) for old, new in scan.carried}
            self.events = self.of_later_layers
        self.events = events

    def _play(self, schedule: Schedule, rounds: int) -> None:
        """All the ranks of a stage, and all the micro-batches, take the same time, so each pass is timed once."""
        order, start = schedule.order(rounds), self.join()
        alone = [timeline_of_pass(self.program, part) for part in schedule.passes]
        seconds, ready = [timeline.seconds for timeline in alone], [start] * order.stages
        ends, played = order.finish(seconds, ready, MOST_TASKS)
        self.passes = played.spans(seconds, ready)
        for timeline, first in zip(alone, self.passes[:: played.rounds]):
            self.events += [
                Event(x.step, x.lane, first.start + x.start, first.start + x.end, rounds) for x in timeline.events
            ]
        self.latest = max(ends)
        for stage, (mesh, end) in enumerate(zip(schedule.meshes, ends)):
            own = [number for number in range(len(seconds)) if order.stage(number) == stage]
            self.bubbles[mesh] = self.latest - start - rounds * (once := sum(seconds[number] for number in own))
            self._leave_loop(mesh, end, once, [pair for number in own for pair in schedule.passes[number].carried])

    def _leave_loop(self, mesh: ProcessMesh, end: float, once: float, carried: Sequence[tuple[int, int]]) -> None:
        """Trainers reduce gradients during the last backward pass, and gather weights during the next forward one.

        So with overlap, the collectives after a loop over micro-batches may hide behind one, which takes `once`.
        """
        early = end - once * self.program.cluster.overlap
        self.clocks[mesh] = _Clocks({COMPUTE: end, WITHIN_NODE: early, BETWEEN_NODES: early}, early)
        self.ready |= {old: early for old, _ in carried}

    def _place(self, step: Compute | Move, rounds: int) -> None:
        program = self.program
        if (cost := self.costs.get(step.writes[0])) is None:
            exchanged = exchange_seconds(program, step) if isinstance(step, Move) else None
            cost = self.costs[step.writes[0]] = exchanged or step_seconds(program, step), lane_of(step, program.cluster)
        seconds, lane = cost
        if step.writes[0] in self.totals and isinstance(step, Compute) and step.op is copy:
            # A running total is updated where it lies.
            seconds = 0.0
        mesh = program.slots[step.writes[0]].layout.mesh
        if (clocks := self.clocks.get(mesh)) is None:
            lanes = dict.fromkeys((COMPUTE, WITHIN_NODE, BETWEEN_NODES), self.joined)
            clocks = self.clocks[mesh] = _Clocks(lanes, self.joined)
        earliest = (
            clocks.starts[0] if clocks.starts and lane == BETWEEN_NODES and program.cluster.overlap else clocks.window
        )
        free, start = clocks.free, max([earliest, *(self.ready.get(slot, 0.0) for slot in step.reads)])
        queued = free[COMPUTE] if lane == COMPUTE else 0.0
        if not program.cluster.overlap or (isinstance(step, Compute) and step.op.flops):
            start = clocks.window = max(start, free[COMPUTE])
            free[COMPUTE] = start + seconds
            clocks.starts.append(start)
        elif lane == COMPUTE:
            free[COMPUTE] += seconds
            if isinstance(step, Compute) and step.op.merges:
                start = max(start, clocks.merged)
                clocks.merged = start + seconds
        else:
            start = max(start, free[lane])
            free[lane] = start + seconds
        self.latest = max(self.latest, start + seconds)
        for slot in step.writes:
            self.ready[slot] = start + seconds
        # A light op is shown where it takes its time from the device.
        start = max(start, queued)
        self.events.append(Event(step, lane, start, start + seconds, rounds))


def lane_of(step: Compute | Move, cluster: Cluster) -> str:
    if isinstance(step, Compute) or step.hop.is_local:
        return COMPUTE
    mesh, axes = step.hop.source.mesh, step.hop.axes
    if step.hop.kind == SEND:
        return (
            BETWEEN_NODES if (cluster.node(mesh.grid) != cluster.node(step.hop.target.mesh.grid)).any() else WITHIN_NODE
        )
    is_near = mesh == step.hop.target.mesh and cluster.neighbours(mesh, axes) == mesh.count(axes)
    return WITHIN_NODE if is_near else BETWEEN_NODES
