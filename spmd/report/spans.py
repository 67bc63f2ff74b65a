"""The predicted timeline as bars in lanes, with the later rounds of loops written out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from spmd.planner.memory import pass_starts
from spmd.report.trace import TraceEvent
from spmd.report.view import View
from spmd.sim.timeline import COMPUTE, starts_by_layer

# A loop whose rounds would make more bars than this shows the steps of its first round only.
MOST_SPANS = 100_000
PASSES = "micro-batches"


class Span(NamedTuple):
    """A bar that stands for many rows has the first of them as its `row`, or None."""

    name: str
    ranks: str
    lane: str
    start: float
    seconds: float
    backward: bool = False
    row: int | None = None
    # Of a pipeline's pass, the row after its last.
    stop: int = 0


def spans_of(view: View, within_passes: bool) -> list[Span]:
    """A pipeline has a bar for each pass of each micro-batch, and if asked also those of the steps within."""
    ranks = {mesh: view.holders(mesh) for mesh in view.meshes}

    has_layers = any(loop.is_layers for row in view.rows for loop in row.loops)
    starts = starts_by_layer(view.program) if has_layers and sum(x.rounds for x in view.rows) <= MOST_SPANS else {}

    def bars(indices: Iterable[int]) -> list[Span]:
        rows = ((index, row) for index in indices if (row := view.rows[index]).seconds)
        return [
            Span(view.label(x), ranks[x.home], x.lane, x.start, x.seconds, x.step.backward, index) for index, x in rows
        ]

    def unrolled(indices: Iterable[int], depth: int) -> list[Span]:
        spans = []
        for loop, group in itertools.groupby(indices, lambda index: view.rows[index].loops[depth : depth + 1]):
            if starts and (not loop or loop[0].is_layers):
                own = ((x, starts[view.rows[x.row or 0].step.writes[0]]) for x in bars(group))
                spans += [x._replace(start=start) for x, each in own for start in each]
            elif not loop:
                spans += bars(group)
            elif not loop[0].is_pipeline:
                spans += _repeated(unrolled(group, depth + 1), loop[0].rounds)
            else:
                steps = [bars(range(*ends)) for ends in itertools.pairwise(pass_starts(view.program))]
                spans += _pipelined(view, steps, loop[0].rounds, within_passes)
        return spans

    return unrolled(range(len(view.rows)), 0)


def _repeated(first: list[Span], rounds: int) -> list[Span]:
    if not first or rounds == 1:
        return first
    end = max(span.start + span.seconds for span in first)
    period = end - min(span.start for span in first)
    if len(first) * rounds <= MOST_SPANS:
        return [span._replace(start=span.start + number * period) for number in range(rounds) for span in first]
    name, places = f"the same, {rounds - 1} more times", dict.fromkeys(span.ranks for span in first)
    return first + [Span(name, ranks, COMPUTE, end, period * (rounds - 1)) for ranks in places]


def _pipelined(view: View, steps: list[list[Span]], rounds: int, within_passes: bool) -> list[Span]:
    """`steps` has the bars of each pass for the first micro-batch."""
    passes, stages, spans = view.timeline.passes, [*map(view.holders, view.stages)], []
    played, starts = len(passes) // len(steps), pass_starts(view.program)
    detailed = 0 if not within_passes else played if played * sum(map(len, steps)) <= MOST_SPANS else 1
    for number, own in enumerate(steps):
        first = passes[number * played]
        for x in passes[number * played : (number + 1) * played]:
            name = f"{x.micro_batch}: chunk {x.chunk} {'backward' if x.backward else 'forward'}"
            rows = starts[number : number + 2] if own else ()
            spans.append(Span(name, stages[x.stage], PASSES, x.start, x.end - x.start, x.backward, *rows))
            if x.micro_batch < detailed:
                spans += [span._replace(start=span.start + x.start - first.start) for span in own]
    if played < rounds:
        end, after = max(x.end for x in passes), view.rows[pass_starts(view.program)[-1] :]
        rest = min((row.start for row in after if row.start >= end), default=view.timeline.seconds) - end
        spans += [Span(f"{rounds - played} more micro-batches", stage, PASSES, end, rest) for stage in stages]
    return spans


def predicted_events(view: View) -> list[TraceEvent]:
    details: dict[int | None, dict[str, Any]] = {None: {}}
    for index, row in enumerate(view.rows):
        slot = row.step.writes[0]
        details[index] = {"tensor": view.program.slots[slot].name, "layout": view.layout_text(slot)}
        details[index] |= {"source": str(row.step.source or ""), "backward": row.step.backward}
        if row.number is not None:
            collective = view.program.collectives[row.number]
            details[index] |= {"collective": row.number, "bytes": collective.bytes, "why": collective.why}
    return [
        TraceEvent(
            x.name, f"predicted: {x.ranks}", x.lane, x.start, x.seconds, {} if x.lane == PASSES else details[x.row]
        )
        for x in spans_of(view, within_passes=True)
    ]
