"""Where to cut a chain of blocks, so that the stages take equally long and each fits its memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.mesh.process_mesh import Ints
from spmd.planner.schedules import Order

Floats = NDArray[np.float64]

# A sum of such high powers is least where the largest term is, and also evens out the others.
STAGE_POWER, CHUNK_POWER = 24, 4
OVERFLOW = 1e30
# A cut is looked for this many blocks to either side of where equal times would put it.
REACH = 48


class Load(NamedTuple):
    """What a block costs a rank: seconds and saved bytes for each micro-batch, and the bytes that always stay."""

    seconds: float
    saved: float
    resident: float


def balanced(loads: Sequence[Load], order: Order, room: float | None) -> list[int]:
    """The first block of each chunk, and then the number of blocks.

    `room` is the memory that a stage's blocks may take. If no cuts are found that keep to it, only time counts.
    """
    cuts = _cuts(loads, order, None)
    if room and _fullest(loads, order, cuts) > room:
        leaner = _cuts(loads, order, room)
        return leaner if _fullest(loads, order, leaner) <= room else cuts
    return cuts


@lru_cache(maxsize=64)
def _copies(order: Order) -> Ints:
    """How many micro-batches each chunk holds when its stage is fullest."""
    return np.array([order.in_flight(stage, [1] * order.laps) for stage in range(order.stages)]).T.ravel()


def _fullest(loads: Sequence[Load], order: Order, cuts: list[int]) -> float:
    _, saved, resident = np.add.reduceat(np.array(loads), cuts[:-1]).T
    return float((saved * _copies(order) + resident).reshape(order.laps, -1).sum(0).max())


def _cuts(loads: Sequence[Load], order: Order, room: float | None) -> list[int]:
    stages, laps, count = order.stages, order.laps, len(loads)
    seconds, saved, resident = np.cumsum([(0, 0, 0), *loads], 0, np.float64).T
    seconds = seconds / seconds[-1] * stages if seconds[-1] else np.linspace(0, stages, count + 1)
    copies = _copies(order)

    def cost(chunk: int, starts: Ints, stops: Ints, time: float, held: float) -> Floats:
        """`time` and `held` are those of the stage's other chunks."""
        own, kept, stays = (x[stops] - x[starts, None] for x in (seconds, saved, resident))
        total = (own + time) ** STAGE_POWER + (own * laps) ** CHUNK_POWER / laps
        if room:
            total = total + OVERFLOW * np.maximum((held + copies[chunk] * kept + stays) / room - 1, 0) ** 2
        return np.where(stops > starts[:, None], total, np.inf)

    def recut(first: int, last: int, reach: int, times: Floats, helds: Floats) -> None:
        """Moves the cuts between these two to their best places, by dynamic programming."""
        places, best, choices = [np.array([cuts[first]])], np.zeros(1), []
        for chunk in range(first, last):
            width = reach * (chunk + 1 < last)
            stops = np.arange(max(cuts[chunk + 1] - width, 0), min(cuts[chunk + 1] + width, count) + 1)
            totals = best[:, None] + cost(chunk, places[-1], stops, times[chunk % stages], helds[chunk % stages])
            best = totals.min(0)
            choices.append(totals.argmin(0))
            places.append(stops)
        index = 0
        for chunk in reversed(range(first, last)):
            index = choices[chunk - first][index]
            cuts[chunk] = places[chunk - first][index]

    chunks = stages * laps
    # Equal times, but at least one block in each chunk.
    pool = np.searchsorted(seconds, np.linspace(0, stages, chunks + 1)) - np.arange(chunks + 1)
    cuts = np.maximum.accumulate(pool.clip(0, count - chunks)) + np.arange(chunks + 1)
    cuts[-1] = count
    recut(0, chunks, REACH if laps == 1 else 4, np.full(stages, 1 - 1 / laps), np.zeros(stages))
    # Each lap in turn then makes up for what the others leave uneven.
    for lap in [*range(laps)] * 2 * (laps > 1):
        others = np.arange(laps) != lap
        times = np.diff(seconds[cuts]).reshape(laps, stages)[others].sum(0)
        helds = (np.diff(saved[cuts]) * copies + np.diff(resident[cuts])).reshape(laps, stages)[others].sum(0)
        recut(lap * stages, (lap + 1) * stages, 4, times, helds)
    return cuts.tolist()
