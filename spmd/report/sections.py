"""Cuts a plan's rows into sections, folding each run of layers that do the same in the same layouts."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spmd.planner.program import Compute
from spmd.report.names import layer_of
from spmd.report.view import View

# A fold must hide this many rows. Only the most common distances between equal rows are tried as its length.
LEAST_HIDDEN, LENGTHS_TRIED = 8, 128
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
    folds = sorted(_aligned(*repeat, layers) for repeat in _repeats(_tokens(view, phases)))
    for fold in [*folds, Section(len(phases), 0)]:
        stretch = range(done, fold.first)
        for _, group in itertools.groupby(
            stretch, lambda index: (phases[index], view.rows[index].loops, stages[index])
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
    slots, numbers = view.program.slots, dict[object, int]()
    keys = (
        (row.name, row.step.source, phase, row.loops, *(slots[x].layout for x in row.step.reads + row.step.writes))
        for row, phase in zip(view.rows, phases)
    )
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _repeats(tokens: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The start, period and stop of repeats that do not overlap, those that hide the most rows first."""
    seen: dict[int, int] = {}
    distances: Counter[int] = Counter()
    for index, token in enumerate(tokens):
        if token in seen:
            distances[index - seen[token]] += 1
        seen[token] = index
    array, free = np.array(tokens), np.ones(len(tokens), bool)
    heap: list[tuple[int, int, int, int]] = []

    def offer(length: int, start: int, stop: int) -> None:
        if (hidden := ((stop - start) // length - 1) * length) >= LEAST_HIDDEN:
            heapq.heappush(heap, (-hidden, length, start, stop))

    for length, _ in distances.most_common(LENGTHS_TRIED):
        for start, stop in _runs(array[length:] == array[:-length], max(length, LEAST_HIDDEN)):
            offer(length, start, stop + length)
    while heap:
        _, length, start, stop = heapq.heappop(heap)
        if free[start:stop].all():
            free[start:stop] = False
            yield start, length, stop
        else:
            for begin, end in _runs(free[start:stop], 2 * length):
                offer(length, start + begin, start + end)


def _runs(flags: np.ndarray, least: int) -> list[list[int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return edges[edges[:, 1] - edges[:, 0] >= least].tolist()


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
