"""Times each step of a plan as it runs."""

from __future__ import annotations

import json
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from spmd.mesh.block import Array
from spmd.planner.program import Compute, Move, Program, walk
from spmd.runtime.communicator import Communicator, require_same

# A trace shows the first ranks only.
MOST_TRACED_RANKS = 64
KEPT_RUNS = 256


class Timing(NamedTuple):
    """The `seconds` of each step, those of them spent `waiting` for a slower rank, and the whole call's."""

    seconds: Array
    waiting: Array
    total: float


class Stopwatch:
    """Set `watch` as a plan's, and put `start` and `stop` around each run, on every rank.

    Steps are numbered as `walk` does. Their times are means over the ranks, of all their rounds together.
    """

    def __init__(self, program: Program, communicator: Communicator) -> None:
        self.program, self.communicator = program, communicator
        self.steps = [step for step, _ in walk(program.steps)]
        self._numbers = {step.writes[-1]: number for number, step in enumerate(self.steps)}
        self._ends: list[tuple[int, float]] = []
        self._started = 0.0
        rank, slots = communicator.ranks[0], program.slots
        self._takes_part = np.array([any(rank in slots[x].layout.mesh for x in s.reads + s.writes) for s in self.steps])
        self.runs: deque[Timing] = deque(maxlen=KEPT_RUNS)

    def watch(self, step: Compute | Move, slot: int, blocks: object) -> None:
        if (number := self._numbers.get(slot)) is not None:
            self._ends.append((number, time.perf_counter()))

    def start(self) -> None:
        self._ends.clear()
        self._started = time.perf_counter()

    def stop(self) -> None:
        total, ranks = time.perf_counter() - self._started, self.program.mesh.size
        numbers, _, seconds = self._spans()
        own = np.append(np.bincount(numbers, seconds, len(self.steps)), total)
        waiting = np.zeros(len(self.steps))
        if len(self.communicator.ranks) < ranks:
            # The last rank to reach a collective waits for none, so its time is the collective's own.
            least = self._combined(np.where(self._takes_part, own[:-1], np.inf), "min")
            travels = np.array([isinstance(step, Move) and not step.hop.is_local for step in self.steps], bool)
            waiting = self._combined(np.where(travels & self._takes_part, own[:-1] - least, 0), "sum")
            own = self._combined(own, "sum")
        self.runs.append(Timing(own[:-1] / ranks, waiting / ranks, float(own[-1] / ranks)))

    def last_run(self) -> dict[int, list[tuple[int, float, float]]]:
        """By rank, the number, start and seconds of each step. Every rank must call this."""
        own = [span for span in zip(*(x.tolist() for x in self._spans())) if self._takes_part[span[0]]]
        if len(self.communicator.ranks) == self.program.mesh.size:
            return {self.communicator.ranks[0]: own}
        ranks = self.program.mesh.ranks[:MOST_TRACED_RANKS]
        return {rank: json.loads(self.communicator.announce(rank, json.dumps(own))) for rank in ranks}

    def _spans(self) -> tuple[Array, Array, Array]:
        """The first step has no start of its own, and counts as nothing."""
        numbers, ends = np.reshape(self._ends, (-1, 2)).T
        starts = np.concatenate([ends[:1], ends[:-1]])
        return numbers.astype(int), starts - self._started, ends - starts

    def _combined(self, own: Array, reduction: str) -> Array:
        (rank,), total = self.communicator.ranks, np.empty_like(own)
        with self.communicator.lock:
            require_same(self.communicator, "the sum of a profile")
            self.communicator.combine(tuple(self.program.mesh.ranks), {rank: own}, {rank: total}, reduction)
        return total
