"""The data of the page. Large tables go by column, and each text, layout and factor is stored once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

from spmd.errors import ranges_text
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import chunk_spans
from spmd.report.figures import argument_bytes, costliest, figures
from spmd.report.names import MOST_RANGES, layer_numbers, trees_of
from spmd.report.origins import Origins
from spmd.report.reasons import aliases
from spmd.report.sections import Section, sections_of
from spmd.report.spans import MOST_SPANS, PASSES, Span, spans_of
from spmd.report.stages import stage_table
from spmd.report.summary import arguments, fusions, scope
from spmd.report.view import View
from spmd.sim.timeline import COMPUTE

NONE = -1
MOST_GROUPS = 12


class _Numbers(dict[Any, int]):
    """Numbers things in the order in which they are first asked for."""

    def __call__(self, thing: Hashable) -> int:
        return self.setdefault(thing, len(self))


def content(view: View) -> dict[str, Any]:
    program, origins, text, layouts = view.program, Origins(view), _Numbers(), _Numbers()
    heading, argument_rows, notes = arguments(view, with_state=True)
    names, linked = aliases(view, origins), [(program.inputs[path], cells) for path, cells in argument_rows.items()]
    slots = (
        (text(x.name), text(view.type_text(i)), layouts(x.layout), x.itemsize, [*map(text, origins.of_slot(i))])
        for i, x in enumerate(program.slots)
    )
    return {
        "scope": scope(view),
        "figures": [figure._asdict() for figure in figures(view)],
        "stages": stage_table(program, view.timeline),
        "fusions": fusions(view),
        "arguments": {"heading": heading, "rows": linked, "notes": notes},
        "prefix": trees_of(program).main,
        "costliest": [
            [x.row.number, view.origin(x.row), x.times, x.bytes, x.seconds] for x in costliest(view, MOST_GROUPS)[0]
        ],
        "sections": [_section(view, section) for section in sections_of(view)],
        "slots": _columns("name type layout itemsize given", slots),
        "aliases": [(name, slot) for name, slot in names.items() if name != program.slots[slot].name],
        "inputs": list(program.inputs.values()),
        "results": list(view.results.items()),
        "rows": _rows(view, text),
        "collectives": _collectives(view, origins, text),
        "timeline": _timeline(view, text),
        "memory": _memory(view),
        **_geometry(view, layouts),
        "texts": list(text),
    }


def _columns(names: str, rows: Iterable[tuple[Any, ...]]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), ()) | dict(zip(names.split(), zip(*rows)))


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _section(view: View, section: Section) -> dict[str, Any]:
    stems = {layer.rpartition(".")[0] for layer in section.layers}
    numbers = ranges_text((number for layer in section.layers for number in layer_numbers(layer)), MOST_RANGES)
    loops = [loop.rounds for loop in view.rows[section.first].loops if not loop.is_layers]
    scanned = sum(loop.rounds for loop in view.rows[section.first].loops if loop.is_layers)
    label, stage = f"{stems.pop()}.{numbers}" if len(stems) == 1 else "", view.stages.get(view.rows[section.first].home)
    at, loop = view.passes[section.first], view.program.pipeline
    order = loop and loop.schedule and loop.schedule.order(loop.rounds)
    chunk = order.chunk(at) if order and order.laps > 1 and at is not None else None
    return section._asdict() | {"label": label, "loops": loops, "scanned": scanned, "stage": stage, "chunk": chunk}


def _rows(view: View, text: _Numbers) -> dict[str, Any]:
    rows = (
        (
            text(row.title),
            row.step.reads,
            row.step.writes,
            text(str(row.step.source or "")),
            text(view.code(row.step.source)),
            int(row.step.backward),
            int(bool(row.hop)),
            NONE if row.number is None else row.number,
            row.rounds,
            _nanoseconds(row.seconds),
        )
        for row in view.rows
    )
    return _columns("title reads writes source code backward isMove collective rounds time", rows)


def _collectives(view: View, origins: Origins, text: _Numbers) -> dict[str, Any]:
    rows = (
        (
            index,
            text(x.why),
            x.bytes,
            text(row.lane),
            text(view.buckets.get(row.number, "")),
            [*map(text, origins.of_collective(row))],
        )
        for index, row in enumerate(view.rows)
        if row.number is not None
        for x in [view.program.collectives[row.number]]
    )
    return _columns("row why bytes lane bucket given", rows)


def _timeline(view: View, text: _Numbers) -> dict[str, Any]:
    """A stage of a pipeline has one lane for everything. A span's kind is an op, a backward op or a collective."""
    spans = spans_of(view, within_passes=False)
    places = [*map(view.holders, (*view.stages, *view.meshes))]
    if view.stages:
        # What all the stages do together is a few scalars, which need no lane.
        spans = [span for span in spans if span.ranks in places[: len(view.stages)]]

    def lane(span: Span) -> tuple[int, bool, str]:
        if view.stages or (span.lane == COMPUTE and len(places) > 1):
            return places.index(span.ranks), False, span.ranks
        return places.index(span.ranks), span.lane != COMPUTE, span.lane

    lanes = {key: number for number, key in enumerate(sorted({*map(lane, spans)}))}
    rows = (
        (
            text(x.name if x.row is None or x.stop else view.rows[x.row].title),
            lanes[lane(x)],
            _nanoseconds(x.start),
            _nanoseconds(x.seconds),
            int(x.backward) if x.lane in (COMPUTE, PASSES) else 2,
            NONE if x.row is None else x.row,
            x.stop,
        )
        for x in spans
    )
    return {
        "spans": _columns("name lane start time kind row stop", rows),
        "lanes": [name for *_, name in lanes],
        "hasEachLayer": sum(row.rounds for row in view.rows) <= MOST_SPANS,
        "time": _nanoseconds(view.timeline.seconds),
    }


def _memory(view: View) -> dict[str, Any]:
    """Each kind is given as its changes from row to row. A buffer has the fields of a `Buffer`."""
    memory, fixed = view.chosen.memory, argument_bytes(view)
    held = {kind: own.tolist() for kind, own in memory.held.items() if kind != "arguments"}
    changes = {kind: [b - a for a, b in zip([0, *own], own)] for kind, own in held.items() if any(own)}
    homes = (view.stages.get(view.program.slots[x.slot].layout.mesh) for x in memory.buffers)
    return {
        "stage": next((stage for stage in homes if stage is not None), None),
        "kinds": [*((kind, [size]) for kind, size in fixed.items() if size), *changes.items()],
        "peak": memory.peak_step,
        "limit": view.chosen.cap or view.program.cluster.memory or 0,
        "buffers": _columns("slot kind bytes first last arrays isSaved scans", memory.buffers),
        "scans": [*_scans(view)],
    }


def _scans(view: View) -> Iterable[tuple[int, int, int]]:
    """Of each scan over layers: its first row, the row after its last, and its rounds."""
    for loops, rows in itertools.groupby(view.rows, lambda row: [loop for loop in row.loops if loop.is_layers]):
        yield from ((loop.first, loop.first + len([*rows]), loop.rounds) for loop in loops[:1])


def _geometry(view: View, layouts: Iterable[DistAttr]) -> dict[str, Any]:
    """A factor has one range of indices for each position along its axes."""
    meshes, factors = _Numbers({view.program.mesh: 0}), _Numbers()
    shown = [
        {
            "text": str(x),
            "mesh": meshes(x.mesh),
            "dims": [[factors((factor, x.mesh)) for factor in dim] for dim in x.dims],
            "partial": x.partial,
            "reduction": x.reduction,
        }
        for x in layouts
    ]
    return {
        "layouts": shown,
        "factors": [{"size": x.size, "axes": x.axes, "spans": chunk_spans(x, mesh)} for x, mesh in factors],
        "meshes": [
            {
                "names": x.names,
                "shape": x.shape,
                "ranks": None if isinstance(x.ranks, range) else x.ranks,
                "text": view.holders(x),
            }
            for x in meshes
        ],
    }
