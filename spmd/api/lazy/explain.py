"""`spmd.explain()`: what the ops on sharded arrays have run, and what they have sent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from spmd.api.lazy.pieces import Piece
from spmd.api.lazy.tape import LISTENERS, WAITING
from spmd.errors import Source
from spmd.files import FilePath, write_text
from spmd.mesh.reshard import plan_reshard
from spmd.planner.program import Move, walk
from spmd.report.page import framed
from spmd.report.pieces import Line, Ran, pieces_lines, pieces_page
from spmd.report.text import joined
from spmd.report.view import View
from spmd.runtime.one_off import Resized
from spmd.sim.timeline import timeline_of


class Report:
    """`pieces` are the plans that ran, each with its `runs`. `lines` has what a rank received, the most first."""

    def __init__(self) -> None:
        self._pieces: dict[int, tuple[Piece, int]] = {}
        self._lines: dict[tuple[str, str], Line] = {}

    def ran(self, piece: Piece) -> None:
        program = piece.chosen.program
        self._pieces[id(program)] = piece, self._pieces.get(id(program), (piece, 0))[1] + 1
        for step in (step for step, _ in walk(program.steps) if isinstance(step, Move) and not step.hop.is_local):
            hops, itemsize = [step.hop], program.slots[step.reads[0]].itemsize
            if isinstance(layouts := piece.layouts, Resized):
                hops = [*plan_reshard(layouts[step.reads[0]], layouts[step.writes[0]], itemsize, program.cluster).hops]
            self.moved(step.source, step.hop.kind, math.ceil(sum(np.max(hop.received) for hop in hops) * itemsize))

    def moved(self, source: Source | None, kind: str, size: int) -> None:
        old = self._lines.get(key := (str(source or ""), kind), Line(*key, 0, 0))
        self._lines[key] = Line(*key, old.times + 1, old.bytes + size)

    @property
    def lines(self) -> list[Line]:
        return sorted(self._lines.values(), key=lambda line: -line.bytes)

    @property
    def pieces(self) -> list[Ran]:
        return [Ran(_view(piece, number), runs) for number, (piece, runs) in enumerate(self._pieces.values(), 1)]

    def __str__(self) -> str:
        return joined(pieces_lines(self.pieces, self.lines), False)

    def write_html(self, path: FilePath) -> None:
        write_text(path, pieces_page(self.pieces, self.lines))

    def _repr_html_(self) -> str:
        return framed("Ops on sharded arrays", pieces_page(self.pieces, self.lines))


def _view(piece: Piece, number: int) -> View:
    """A piece knows its operands only by numbers. It is shown before the last fusions, whose ops have no price."""
    program = piece.chosen.lowered
    known = {name: f"number {name[1:]}" if name[0] == "#" else f"array {name}" for name in program.inputs}
    program = replace(
        program,
        slots=tuple(slot._replace(name=known.get(slot.name, slot.name)) for slot in program.slots),
        inputs={known[name]: slot for name, slot in program.inputs.items()},
        outputs={f"array {name[1:]}": slot for name, slot in program.outputs.items()},
        donated=frozenset(map(known.__getitem__, program.donated)),
    )
    return View(f"piece {number}", replace(piece.chosen, program=program), timeline_of(program))


@contextmanager
def explain() -> Iterator[Report]:
    """Notes the ops on sharded arrays that are written within. They run at its end, if they have not yet.

    It yields a report to print, with `pieces`, `lines` and `write_html(path)`.
    """

    def run_all() -> None:
        for tape in [*WAITING]:
            tape.run()

    run_all()
    LISTENERS.append(report := Report())
    try:
        yield report
        run_all()
    finally:
        LISTENERS.remove(report)
