"""The predicted timeline as bars in lanes, with the later rounds of loops written out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from spmd.report.trace import TraceEvent
from spmd.report.view import View
from spmd.sim.timeline import COMPUTE

# A loop whose rounds would make more bars than this shows its first round, and one bar for the rest.
MOST_SPANS = 100_000


class Span(NamedTuple):
    """`row` is None for a bar that stands for many rows."""

    name: str
    ranks: str
    lane: str
    start: float
    seconds: float
    backward: bool = False
    row: int | None = None


def spans_of(view: View) -> list[Span]:
    ranks = {mesh: view.ranks_text(mesh) for mesh in view.meshes}

    def within(indices: Iterable[int], depth: int) -> list[Span]:
        spans = []
        for loop, group in itertools.groupby(indices, lambda index: view.rows[index].loops[depth : depth + 1]):
            if loop:
                spans += _repeated(within(group, depth + 1), loop[0].rounds)
                continue
            for index in group:
                if (row := view.rows[index]).seconds:
                    spans.append(
                        Span(row.title, ranks[row.mesh], row.lane, row.start, row.seconds, row.step.backward, index)
                    )
        return spans

    return within(range(len(view.rows)), 0)


def _repeated(first: list[Span], rounds: int) -> list[Span]:
    if not first or rounds == 1:
        return first
    end = max(span.start + span.seconds for span in first)
    period = end - min(span.start for span in first)
    if len(first) * rounds <= MOST_SPANS:
        return [span._replace(start=span.start + number * period) for number in range(rounds) for span in first]
    name, places = f"the same, {rounds - 1} more times", dict.fromkeys(span.ranks for span in first)
    return first + [Span(name, ranks, COMPUTE, end, period * (rounds - 1)) for ranks in places]


def predicted_events(view: View) -> list[TraceEvent]:
    details: dict[int | None, dict[str, Any]] = {None: {}}
    for index, row in enumerate(view.rows):
        slot = row.step.writes[0]
        details[index] = {"tensor": view.plan.slots[slot].name, "layout": view.layout_text(slot)}
        details[index] |= {"source": str(row.step.source or ""), "backward": row.step.backward}
        if row.number is not None:
            collective = view.plan.collectives[row.number]
            details[index] |= {"collective": row.number, "bytes": collective.bytes, "why": collective.why}
    return [
        TraceEvent(span.name, f"predicted: {span.ranks}", span.lane, span.start, span.seconds, details[span.row])
        for span in spans_of(view)
    ]
