"""A plan as every report reads it: numbered rows with their times, and who makes and reads each slot."""

from __future__ import annotations

import linecache
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from spmd.errors import Source
from spmd.mesh.hops import Hop
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.chosen import Chosen
from spmd.planner.memory import pass_starts
from spmd.planner.problem import Problem
from spmd.planner.program import Collective, Compute, Move, Program, Repeat, Step
from spmd.report.text import listed
from spmd.rules.ops.chain import Chain
from spmd.rules.value import TensorType
from spmd.sim.timeline import COMPUTE, Timeline

BETWEEN_MESHES = "between stages"


class Loop(NamedTuple):
    """A repeated region, known by its first row."""

    first: int
    rounds: int
    is_pipeline: bool
    is_layers: bool


class Row(NamedTuple):
    """An op or a reshard. `start` and `seconds` are those of the first of its `rounds`.

    `number` is its place in `program.collectives`, if it is one.
    """

    step: Compute | Move
    name: str
    mesh: ProcessMesh
    loops: tuple[Loop, ...]
    rounds: int
    lane: str
    start: float
    seconds: float
    number: int | None

    @property
    def hop(self) -> Hop | None:
        return self.step.hop if isinstance(self.step, Move) else None

    @property
    def home(self) -> ProcessMesh:
        """The ranks that act. For a move to another `mesh`, they are those that send."""
        return self.hop.source.mesh if self.hop else self.mesh

    @property
    def over(self) -> str:
        """The mesh axes along which its data travels."""
        if (hop := self.hop) is None or hop.is_local:
            return ""
        return "+".join(hop.axes) if hop.source.mesh == hop.target.mesh else BETWEEN_MESHES

    @property
    def title(self) -> str:
        return f"{self.name}{' over' * (self.over not in ('', BETWEEN_MESHES))} {self.over}".rstrip()

    @property
    def place(self) -> str:
        at = f" at {self.step.source}" if self.step.source else ""
        return f"{self.name}{at}{' (backward)' * self.step.backward}"


@dataclass(frozen=True, eq=False)
class View:
    """`types` are those of the traced graph, whose symbols were priced at `sizes`. A saved plan has no `problem`."""

    name: str
    chosen: Chosen
    timeline: Timeline
    types: Sequence[TensorType] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    problem: Problem | None = None

    @property
    def program(self) -> Program:
        return self.chosen.program

    @cached_property
    def rows(self) -> list[Row]:
        rows: list[Row] = []
        events, numbers = iter(self.timeline.events), iter(range(len(self.program.collectives)))

        def add(steps: Sequence[Step], loops: tuple[Loop, ...]) -> None:
            for step in steps:
                if isinstance(step, Repeat):
                    add(step.steps, (*loops, Loop(len(rows), step.rounds, bool(step.schedule), bool(step.layers))))
                    continue
                event, mesh = next(events), self.program.slots[step.writes[0]].layout.mesh
                name = step.hop.kind if isinstance(step, Move) else _op_name(step)
                number = next(numbers) if isinstance(step, Move) and not step.hop.is_local else None
                times = event.lane, event.start, event.end - event.start
                rows.append(Row(step, name, mesh, loops, event.rounds, *times, number))

        add(self.program.steps, ())
        return rows

    @cached_property
    def collectives(self) -> list[tuple[Row, Collective]]:
        return [(row, self.program.collectives[row.number]) for row in self.rows if row.number is not None]

    @cached_property
    def buckets(self) -> dict[int, str]:
        """For each collective that shares its messages with others, a sentence that says which."""
        found, first = dict[int, str](), 0
        for number, (row, _) in enumerate(self.collectives):
            if not (isinstance(row.step, Move) and row.step.bucketed):
                if number > first:
                    found |= dict.fromkeys(
                        range(first, number + 1), f"Collectives {first} to {number} travel together."
                    )
                first = number + 1
        return found

    @cached_property
    def makers(self) -> dict[int, Row]:
        return {slot: row for row in self.rows for slot in row.step.writes}

    @cached_property
    def readers(self) -> dict[int, list[Row]]:
        found: dict[int, list[Row]] = {slot: [] for slot in range(len(self.program.slots))}
        for row in self.rows:
            for slot in dict.fromkeys(row.step.reads):
                found[slot].append(row)
        return found

    @cached_property
    def results(self) -> dict[int, str]:
        return {slot: name for name, slot in self.program.outputs.items()}

    @cached_property
    def meshes(self) -> list[ProcessMesh]:
        return list(dict.fromkeys(mesh for row in self.rows for mesh in (row.home, row.mesh))) or [self.program.mesh]

    @cached_property
    def stages(self) -> dict[ProcessMesh, int]:
        """The meshes of a pipeline's stages, in order, with their numbers."""
        schedule = self.program.pipeline.schedule if self.program.pipeline else None
        return {mesh: number for number, mesh in enumerate(schedule.meshes)} if schedule else {}

    @cached_property
    def passes(self) -> list[int | None]:
        """For each row, the number of the pipeline's pass that it lies in."""
        starts = pass_starts(self.program) if self.stages else [0]
        return [
            bisect_right(starts, row) - 1 if starts[0] <= row < starts[-1] else None for row in range(len(self.rows))
        ]

    def label(self, row: Row) -> str:
        """A collective goes with the name of what it moves."""
        return row.title + f": {self.program.slots[row.step.reads[0]].name}" if row.hop else row.title

    def original(self, slot: int) -> int:
        """The slot that this one is a resharded copy of, or itself."""
        while (row := self.makers.get(slot)) and row.hop:
            slot = row.step.reads[0]
        return slot

    def copies(self, slot: int) -> list[int]:
        """This slot, and all that are resharded from it."""
        return [slot, *(x for row in self.readers[slot] if row.hop for x in self.copies(row.step.writes[0]))]

    def origin(self, row: Row) -> str:
        """A reshard's line. One that has none, as in the optimizer, goes by the line that made its tensor."""
        maker = self.makers.get(self.original(row.step.reads[0]))
        return str(row.step.source or (maker.step.source or "the step" if maker else "an argument"))

    def type_text(self, index: int) -> str:
        slot = self.program.slots[index]
        is_traced = slot.var is not None and self.sizes and self.types
        return str(self.types[slot.var or 0] if is_traced else TensorType(slot.layout.shape, slot.dtype))

    def layout_text(self, slot: int) -> str:
        return f"[{self.program.slots[slot].layout}]"

    def holders(self, mesh: ProcessMesh) -> str:
        if mesh in self.stages:
            return f"stage {self.stages[mesh]}"
        return "all ranks" if mesh.size == self.program.mesh.size else rank_list(mesh.ranks)

    def code(self, source: Source | None) -> str:
        """A saved plan's files are not opened: they may be other files by now, or here."""
        return linecache.getline(source.file, source.line).strip() if source and self.problem else ""

    def busiest(self, costs: Sequence[tuple[ProcessMesh, float]]) -> float:
        """The largest total that falls on one rank, of costs that each fall on all the ranks of a mesh."""
        totals: dict[ProcessMesh, float] = {}
        for mesh, cost in costs:
            totals[mesh] = totals.get(mesh, 0) + cost
        return max((sum(totals.get(mesh, 0) for mesh in meshes) for meshes in self._memberships), default=0)

    @cached_property
    def _memberships(self) -> set[tuple[ProcessMesh, ...]]:
        if len(self.meshes) == 1:
            return {tuple(self.meshes)}
        found: dict[int, tuple[ProcessMesh, ...]] = {}
        for mesh in self.meshes:
            for rank in mesh.ranks:
                found[rank] = (*found.get(rank, ()), mesh)
        return {*found.values()}

    def seconds(self, communicating: bool) -> float:
        """The time in collectives, or in ops, on the rank that spends the most."""
        rows = (row for row in self.rows if (row.lane != COMPUTE) == communicating)
        return self.busiest([(row.home, row.seconds * row.rounds) for row in rows])

    @cached_property
    def bytes_by_axes(self) -> dict[str, int]:
        """What a rank receives along each axis, or along several at once; the most first."""
        costs: dict[str, list[tuple[ProcessMesh, float]]] = {}
        for row, collective in self.collectives:
            costs.setdefault(row.over, []).append((row.mesh, collective.bytes * collective.count))
        totals = {axes: int(self.busiest(own)) for axes, own in costs.items()}
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))


def _op_name(step: Compute) -> str:
    chains = [f"[{value}]" for _, value in step.attrs if isinstance(value, Chain)]
    return "".join([str(step.op), *chains])


def rank_list(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    stride = ranks[1] - ranks[0]
    if len(ranks) <= 4 or list(ranks) != list(range(ranks[0], ranks[-1] + stride, stride)):
        return f"ranks {listed(ranks, 8)}"
    return f"ranks {ranks[0]} to {ranks[-1]}" if stride == 1 else f"ranks {ranks[0]}, {ranks[1]}, ... {ranks[-1]}"
