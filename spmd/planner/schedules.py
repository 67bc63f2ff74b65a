"""The order in which each stage takes its passes, and when they end.

With n chunks, a micro-batch goes through 2n passes: pass k is chunk k forwards, and pass 2n - 1 - k is the same
chunk backwards. Chunk k is on stage k modulo the number of stages, so a stage is visited once in each lap.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The number of a pass, and of a micro-batch.
Task = tuple[int, int]


class Span(NamedTuple):
    stage: int
    chunk: int
    micro_batch: int
    backward: bool
    start: float
    end: float


class Order(NamedTuple):
    """One forward and one backward pass in turn (1F1B), after as many forward ones as fill the pipeline."""

    stages: int
    laps: int
    rounds: int

    @property
    def passes(self) -> int:
        return 2 * self.stages * self.laps

    def chunk(self, number: int) -> int:
        return min(number, self.passes - 1 - number)

    def stage(self, number: int) -> int:
        return self.chunk(number) % self.stages

    @property
    def _groups(self) -> tuple[int, int]:
        """How many groups of micro-batches take each lap together, and the size of the largest.

        A group with fewer members than there are stages would leave some idle, so a remainder is shared out.
        """
        count = max(1, self.rounds // self.stages)
        return count, -(-self.rounds // count)

    def _turns(self, numbers: Sequence[int]) -> Iterator[Task | None]:
        """A smaller group skips a turn in each lap, which keeps all the stages in step."""
        (count, size), first = self._groups, 0
        for group in range(count):
            members = self.rounds // count + (group < self.rounds % count)
            for number in numbers:
                yield from ((number, first + turn) if turn < members else None for turn in range(size))
            first += members

    def tasks(self, stage: int) -> Iterator[Task]:
        chunks, later = range(stage, self.passes // 2, self.stages), self.stages - 1 - stage
        if self.laps == 1:
            forwards, backwards = (
                zip(itertools.repeat(n), range(self.rounds)) for n in (stage, self.passes - 1 - stage)
            )
            return _alternating(forwards, backwards, later)
        back = [self.passes - 1 - chunk for chunk in reversed(chunks)]
        return _alternating(self._turns(chunks), self._turns(back), 2 * later + (self.laps - 1) * self._groups[1])

    def in_flight(self, stage: int, sizes: Sequence[float]) -> list[int]:
        """How many micro-batches each of a stage's chunks holds when, with these sizes, they hold the most."""
        counts, held, most, fullest = [0] * self.laps, 0.0, -1.0, [0] * self.laps
        # The order repeats itself once the pipeline is full.
        for number, _ in itertools.islice(self.tasks(stage), 2 * self.stages + 4 * self.laps * self._groups[1]):
            lap, change = self.chunk(number) // self.stages, 1 if 2 * number < self.passes else -1
            counts[lap] += change
            held += change * sizes[lap]
            if held > most:
                most, fullest = held, list(counts)
        return fullest

    def ends(self, seconds: Sequence[float], ready: Sequence[float]) -> list[list[float]]:
        """When each pass ends for each micro-batch, if passes take these times and the stages start when `ready`."""
        ends = [[-1.0] * self.rounds for _ in seconds]
        queues = [[*self.tasks(stage)][::-1] for stage in range(self.stages)]
        free, awake = list(ready), [0]
        while awake:
            stage = awake.pop()
            queue, now, before = queues[stage], free[stage], len(queues[stage])
            while queue:
                number, batch = queue[-1]
                if (arrival := ends[number - 1][batch] if number else 0.0) < 0:
                    break
                now = ends[number][batch] = (arrival if arrival > now else now) + seconds[number]
                queue.pop()
            free[stage] = now
            if len(queue) < before:
                awake += ((stage + 1) % self.stages, (stage - 1) % self.stages)
        assert not any(queues), "the stages wait for each other"
        return ends

    def finish(self, seconds: Sequence[float], ready: Sequence[float], most_tasks: int) -> tuple[list[float], Order]:
        """When each stage ends, and the order that was played to find that out.

        Past `most_tasks`, two shorter ones are played. Every further micro-batch then adds the same time.
        """

        def played(order: Order) -> list[float]:
            ends = order.ends(seconds, ready)
            return [ends[self.passes - 1 - stage][-1] for stage in range(self.stages)]

        step = 2 * self.stages
        longer = max(most_tasks // self.passes // step, 2) * step + self.rounds % step
        if longer >= self.rounds:
            return played(self), self
        first, second = (played(self._replace(rounds=rounds)) for rounds in (longer - step, longer))
        more = (second[0] - first[0]) * (self.rounds - longer) / step
        return [end + more for end in second], self._replace(rounds=longer)

    def spans(self, seconds: Sequence[float], ready: Sequence[float]) -> list[Span]:
        return [
            Span(self.stage(number), self.chunk(number), batch, 2 * number >= self.passes, end - seconds[number], end)
            for number, ends in enumerate(self.ends(seconds, ready))
            for batch, end in enumerate(ends)
        ]


def _alternating(forwards: Iterator[Task | None], backwards: Iterator[Task | None], ahead: int) -> Iterator[Task]:
    first = itertools.islice(forwards, ahead)
    return filter(
        None, itertools.chain(first, itertools.chain.from_iterable(itertools.zip_longest(forwards, backwards)))
    )
