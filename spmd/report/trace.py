"""Timelines in the Chrome trace format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from spmd.report.writing import FilePath, write_text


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
