"""Finds the layers of an unrolled trace, as runs in which a sequence of ops repeats itself."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

# Only the most common distances between equal tokens are tried as the length of a round.
LENGTHS_TRIED = 128


def numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def repeats(tokens: Sequence[int], least: int, fewest_rounds: int = 2) -> Iterator[tuple[int, int, int]]:
    """The start, period and stop of repeats that do not overlap, those that save the most first.

    Each saves at least `least` tokens, if only its first round is kept.
    """
    seen: dict[int, int] = {}
    distances: Counter[int] = Counter()
    for index, token in enumerate(tokens):
        if token in seen:
            distances[index - seen[token]] += 1
        seen[token] = index
    array, free = np.array(tokens), np.ones(len(tokens), bool)
    heap: list[tuple[int, int, int, int]] = []

    def offer(length: int, start: int, stop: int) -> None:
        if (saved := ((stop - start) // length - 1) * length) >= max(least, (fewest_rounds - 1) * length):
            heapq.heappush(heap, (-saved, length, start, stop))

    for length, _ in distances.most_common(LENGTHS_TRIED):
        for start, stop in _runs(array[length:] == array[:-length], max(length, least)):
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
