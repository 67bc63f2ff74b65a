"""Where the time of a step went, beside where it was predicted to go."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spmd.mesh.block import Array
from spmd.planner.program import Compute
from spmd.report.text import Aside, Heading, counted, table, time_text
from spmd.report.trace import TraceEvent
from spmd.report.view import View

MOST_OPS = 14


def profile_content(view: View, seconds: Array, waiting: Array, total: float, steps: int) -> dict[str, Any]:
    """`seconds` and `waiting` have an entry for each row of the view. All are means over the ranks and the steps."""
    groups: dict[str, dict[str, dict[str, Any]]] = {"ops": {}, "collectives": {}}
    for row, taken, waited in zip(view.rows, seconds.tolist(), waiting.tolist()):
        if not row.step.is_view:
            entries = groups["ops" if row.number is None else "collectives"]
            name = row.step.op.name if isinstance(row.step, Compute) else row.title
            entry = entries.setdefault(name, {"name": name, "calls": 0, "measured_s": 0.0, "predicted_s": 0.0})
            entry["calls"] += row.rounds
            entry["measured_s"] += taken - waited
            entry["predicted_s"] += row.seconds * row.rounds * row.mesh.size / view.plan.mesh.size
    content: dict[str, Any] = {key: sorted(x.values(), key=lambda x: -x["measured_s"]) for key, x in groups.items()}
    listed = sum(entry["measured_s"] for entries in content.values() for entry in entries)
    times = {"waiting_s": float(waiting.sum()), "other_s": total - listed - float(waiting.sum()), "step_s": total}
    return content | times | {"steps": steps, "predicted_step_s": view.timeline.seconds}


def profile_lines(content: Mapping[str, Any]) -> Iterator[str]:
    def row(name: str, measured: float, entries: Sequence[Mapping[str, Any]] = ()) -> list[object]:
        calls, predicted = (sum(entry[key] for entry in entries) for key in ("calls", "predicted_s"))
        share = f"{measured / content['step_s']:.1%}"
        return [name, calls or "", time_text(measured), share, time_text(predicted) if entries else ""]

    ops, rest = content["ops"][:MOST_OPS], content["ops"][MOST_OPS:]
    rows = [row(x["name"], x["measured_s"], [x]) for x in ops]
    rows += [row(counted(len(rest), "other op"), sum(x["measured_s"] for x in rest), rest)] if rest else []
    rows += [row(x["name"], x["measured_s"], [x]) for x in content["collectives"]]
    rows += [row("waiting for other ranks", content["waiting_s"]), row("outside the ops", content["other_s"])]
    rows.append([*row("the step", content["step_s"])[:-1], time_text(content["predicted_step_s"])])
    yield Heading(f"Profile: a rank's mean over {counted(content['steps'], 'step')}")
    header, *body = table([["", "calls", "measured", "share", "predicted"], *rows], right=range(1, 5))
    yield Aside(header)
    yield from body
    yield Aside("Predictions fit this machine after spmd calibrate, with --cluster cluster.toml.")


def measured_events(view: View, spans: Mapping[int, Sequence[tuple[int, float, float]]]) -> Iterator[TraceEvent]:
    for rank, own in spans.items():
        for number, start, seconds in own:
            if not (row := view.rows[number]).step.is_view:
                details = {"tensor": view.plan.slots[row.step.writes[0]].name, "source": str(row.step.source or "")}
                yield TraceEvent(row.title, f"measured: rank {rank}", row.lane, start, seconds, details)
