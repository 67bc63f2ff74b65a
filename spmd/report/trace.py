"""Measured and predicted time: as a table by op, and as a Chrome trace, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from spmd.files import FilePath, write_text
from spmd.mesh.block import Array
from spmd.planner.program import Compute
from spmd.report.text import Aside, Heading, counted, table, time_text
from spmd.report.view import View


class TraceEvent(NamedTuple):
    """Times are in seconds, from any origin that the events share."""

    name: str
    process: str
    lane: str
    start: float
    seconds: float
    details: Mapping[str, Any] = {}


def write_trace(path: FilePath, events: Iterable[TraceEvent]) -> None:
    write_text(path, json.dumps(chrome_trace(events), separators=(",", ":")))


def chrome_trace(events: Iterable[TraceEvent]) -> dict[str, Any]:
    """Viewers drop events that overlap in one thread, so a lane gets as many threads as it needs."""
    events = list(events)
    origin = min((event.start for event in events), default=0.0)
    pids = {name: pid for pid, name in enumerate(dict.fromkeys(event.process for event in events), 1)}
    records = [_name("process_name", name, pid, pid) for name, pid in pids.items()]
    # For each lane, its threads and the nanosecond from which each is free.
    lanes: dict[tuple[str, str], dict[int, int]] = {}
    threads = len(pids)
    for event in sorted(events, key=lambda event: event.start):
        start, end = (round((time - origin) * 1e9) for time in (event.start, event.start + event.seconds))
        pid, free = pids[event.process], lanes.setdefault((event.process, event.lane), {})
        if (tid := next((tid for tid, time in free.items() if time <= start), None)) is None:
            tid = threads = threads + 1
            records.append(_name("thread_name", event.lane + f" ({len(free) + 1})" * bool(free), pid, tid))
        free[tid] = end
        times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        where = {"cat": event.lane, "pid": pid, "tid": tid}
        records.append({"ph": "X", "name": event.name, **where, **times, "args": dict(event.details)})
    return {"traceEvents": records, "displayTimeUnit": "ms"}


def _name(kind: str, name: str, pid: int, tid: int) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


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
            entry["predicted_s"] += row.seconds * row.rounds * row.mesh.size / view.program.mesh.size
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
                details = {"tensor": view.program.slots[row.step.writes[0]].name, "source": str(row.step.source or "")}
                yield TraceEvent(view.label(row), f"measured: rank {rank}", row.lane, start, seconds, details)
