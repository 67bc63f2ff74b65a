"""Finds the layers of an unrolled trace, as runs in which a sequence of ops repeats itself."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

# Only the most common distances between equal tokens are tried as the length of a round.
LENGTHS_TRIED = 128
# A round may have each token several times, as where every fourth layer lacks an op. Some must be there at most
# this often.
MOST_IN_A_ROUND = 8
# Layers count as alike if this share of their tokens is in all of them.
IN_ALL_LAYERS = 0.6


def numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def repeats(tokens: Sequence[int], least: int, fewest_rounds: int = 2) -> Iterator[tuple[int, int, int]]:
    """The start, period and stop of repeats that do not overlap, those that save the most first.

    Each saves at least `least` tokens, if only its first round is kept.
    """
    array, free = np.array(tokens), np.ones(len(tokens), bool)
    places, distances = np.argsort(array, kind="stable"), Counter[int]()
    for apart in range(1, MOST_IN_A_ROUND + 1):
        first, second = places[:-apart], places[apart:]
        distances.update((second - first)[array[first] == array[second]].tolist())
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


def places_in_layers(tokens: Sequence[int], period: int) -> list[Hashable]:
    """For a repeat whose rounds are each several layers that differ a little, the place of each token in its layer.

    A layer starts at a token that all have once. The list is empty if the rounds are not of that kind.
    """
    counts = Counter(tokens[:period])
    ((layers, _),) = Counter(counts.values()).most_common(1)
    first = next(x for x in tokens if counts[x] == layers)
    places, seen, start = list[Hashable](), Counter[int](), tokens.index(first)
    for token in tokens[start:] if layers > 1 else ():
        if token == first:
            seen.clear()
        seen[token] += 1
        places.append((token, seen[token]))
    in_all = sum(count for count in Counter(places[:period]).values() if count == layers)
    return [*range(start), *places] if in_all >= IN_ALL_LAYERS * period else []


def _runs(flags: np.ndarray, least: int) -> list[list[int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return edges[edges[:, 1] - edges[:, 0] >= least].tolist()
