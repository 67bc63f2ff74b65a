"""Cuts a plan's rows into sections, folding each run of layers that do the same in the same layouts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from spmd.graph.repeats import numbered, repeats
from spmd.planner.program import Compute
from spmd.report.names import layer_of
from spmd.report.view import View

# A fold must hide this many rows.
LEAST_HIDDEN = 8
LONGEST_PLAIN = 300


class Section(NamedTuple):
    """`times` runs of `length` rows, from row `first`. `layers` names each run, if its arguments tell."""

    first: int
    length: int
    times: int = 1
    phase: str = ""
    layers: tuple[str, ...] = ()

    @property
    def stop(self) -> int:
        return self.first + self.length * self.times


def sections_of(view: View) -> list[Section]:
    phases, layers = _phases(view), _layers(view)
    stages = [view.stages.get(row.home) for row in view.rows]
    sections, done = [], 0
    folds = sorted(_aligned(*repeat, layers) for repeat in repeats(_tokens(view, phases), LEAST_HIDDEN))
    for fold in [*folds, Section(len(phases), 0)]:
        stretch = range(done, fold.first)
        for _, group in itertools.groupby(
            stretch, lambda index: (phases[index], view.rows[index].loops, stages[index], view.passes[index])
        ):
            rows = list(group)
            sections += [Section(first, min(LONGEST_PLAIN, rows[-1] + 1 - first)) for first in rows[::LONGEST_PLAIN]]
        sections += [fold] * bool(fold.length)
        done = fold.stop
    return [x._replace(phase=phases[x.first], layers=_names(x, layers)) for x in sections]


def _phases(view: View) -> list[str]:
    backward = [index for index, row in enumerate(view.rows) if row.step.backward]
    if not backward:
        return ["Steps"] * len(view.rows)
    # Collectives and light ops, such as the sums over micro-batches, go with the pass that they lie in.
    phases, phase, last = [], "Forward", view.rows[backward[-1]]
    for index, row in enumerate(view.rows):
        if index > backward[-1] and not (row.loops and row.loops == last.loops):
            phase = "Update"
        elif isinstance(row.step, Compute) and (row.step.backward or row.step.op.flops):
            phase = "Backward" if row.step.backward else "Forward"
        phases.append(phase)
    return phases


def _layers(view: View) -> list[str | None]:
    """For each row, the one layer whose arguments it reads."""
    own = {slot: layer for name, slot in view.program.inputs.items() if (layer := layer_of(name))}
    found = ({own[x] for x in map(view.original, row.step.reads) if x in own} for row in view.rows)
    return [layers.pop() if len(layers) == 1 else None for layers in found]


def _tokens(view: View, phases: Sequence[str]) -> list[int]:
    slots = view.program.slots
    return numbered(
        (row.name, row.step.source, phase, row.loops, at, *(slots[x].layout for x in row.step.reads + row.step.writes))
        for row, phase, at in zip(view.rows, phases, view.passes)
    )


def _aligned(start: int, length: int, stop: int, layers: Sequence[str | None]) -> Section:
    """Cuts a repeat into whole runs, shifted so that each holds one layer and not the halves of two."""
    slack = (stop - start) % length

    def is_one_layer(shift: int) -> bool:
        return len({*layers[start + shift : start + shift + length], None}) <= 2

    shifts = itertools.chain(range(slack, -1, -1), range(length - 1, slack, -1))
    shift = next(filter(is_one_layer, shifts), 0)
    return Section(start + shift, length, (stop - start - shift) // length)


def _names(section: Section, layers: Sequence[str | None]) -> tuple[str, ...]:
    firsts = range(section.first, section.stop, section.length)
    runs = [[x for x in dict.fromkeys(layers[first : first + section.length]) if x] for first in firsts]
    return tuple(run[0] for run in runs) if all(len(run) == 1 for run in runs) else ()
