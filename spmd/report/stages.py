"""A pipeline's stages: what each holds, and how long it works."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from spmd.errors import ranges_text
from spmd.planner.memory import memories_of
from spmd.planner.program import Program
from spmd.report.text import Heading, size_text, table, time_text
from spmd.sim.timeline import Timeline

MOST_ROWS = 8


class Stage(NamedTuple):
    """The seconds are those of one micro-batch. `in_flight` counts a micro-batch in each chunk that holds it."""

    arguments: list[str]
    forward_s: float
    backward_s: float
    in_flight: int
    peak_bytes: int
    ranks: list[int]


def stages_of(program: Program, timeline: Timeline) -> list[Stage]:
    if not (loop := program.pipeline) or not loop.schedule:
        return []
    order, meshes = loop.schedule.order(loop.rounds), loop.schedule.meshes
    seconds, arguments = [[0.0, 0.0] for _ in meshes], {mesh: list[str]() for mesh in (*meshes, program.mesh)}
    for span in (span for span in timeline.passes if not span.micro_batch):
        seconds[span.stage][span.backward] += span.end - span.start
    for name, slot in program.inputs.items():
        arguments[program.slots[slot].layout.mesh].append(name)
    return [
        Stage(
            arguments[mesh],
            forward,
            backward,
            sum(order.in_flight(stage, [1] * order.laps)),
            memory.peak_bytes,
            [*mesh.ranks],
        )
        for stage, (mesh, (forward, backward), memory) in enumerate(zip(meshes, seconds, memories_of(program)))
    ]


def _layers(names: list[str], most: int) -> str:
    """The numbers in these paths, as ranges."""
    numbers = {int(found[0]) for name in names if (found := re.search(r"(?<=\.)[0-9]{1,9}(?=\.|$)", name))}
    return ranges_text(numbers, most) or "-"


def stage_table(program: Program, timeline: Timeline, ranges: int = 64) -> tuple[str, list[tuple[object, ...]]]:
    """A title, and a row of headings above one for each stage. Without a pipeline, both are empty."""
    if not (loop := program.pipeline) or not loop.schedule:
        return "", []
    order = loop.schedule.order(loop.rounds)
    rows: list[tuple[object, ...]] = [("stage", "layers", "forward", "backward", "in flight", "memory", "ranks")]
    for number, x in enumerate(stages_of(program, timeline)):
        costs = time_text(x.forward_s), time_text(x.backward_s), x.in_flight, size_text(x.peak_bytes)
        rows.append((number, _layers(x.arguments, ranges), *costs, ranges_text(x.ranks, min(ranges, 4))))
    schedule = "1F1B" if order.laps == 1 else f"{order.laps} interleaved chunks each"
    batches = f"{order.rounds} micro-batch{'es' * (order.rounds != 1)}"
    bubble = timeline.bubble / timeline.seconds if timeline.seconds else 0
    return f"Pipeline: {order.stages} stages, {schedule}, {batches}, bubble {bubble:.1%}", rows


def stage_lines(program: Program, timeline: Timeline) -> list[str]:
    title, rows = stage_table(program, timeline, 2)
    if len(rows) > MOST_ROWS + 1:
        rows[1 + MOST_ROWS // 2 : 1 - MOST_ROWS // 2] = [("...", *[""] * 6)]
    return [Heading(title), *table([row[:-1] for row in rows], right=range(2, 6))] if rows else []


def stages_json(program: Program, timeline: Timeline) -> dict[str, Any]:
    if not (loop := program.pipeline) or not loop.schedule:
        return {}
    order = loop.schedule.order(loop.rounds)
    stages = [stage._asdict() for stage in stages_of(program, timeline)]
    facts = {"axis": loop.schedule.axis, "interleave": order.laps, "micro_batches": order.rounds}
    return {"pipeline": facts | {"bubble_s": timeline.bubble, "stages": stages}}
