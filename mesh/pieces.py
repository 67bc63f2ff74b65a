"""The elements that two blocks share, as strided views of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache, singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from spmd.mesh.block import Array, Block, Range


class Comb(NamedTuple):
    """Along one dim of a local array: `runs` runs of `length`, `stride` apart."""

    start: int
    length: int
    runs: int = 1
    stride: int = 0


Selection = tuple[Comb, ...]


class Piece(NamedTuple):
    """The same elements, in the same order, in the source's and in the target's local array."""

    source: Selection
    target: Selection


def view(array: Array, selection: Selection) -> Array:
    where: tuple[Any, ...] = (*(slice(comb.start, comb.start + comb.length) for comb in selection), ...)
    first = array[where]
    if all(comb.runs == 1 for comb in selection):
        return first
    shape = [n for comb in selection for n in (comb.runs, comb.length)]
    strides = [n for comb, step in zip(selection, array.strides) for n in (comb.stride * step, step)]
    return strided(first, shape, strides)


@singledispatch
def strided(x: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A backend with arrays of its own registers them here."""
    # as_strided goes through the array interface, which loses dtypes such as bfloat16.
    return as_strided(x.view(f"V{x.itemsize}"), shape, strides).view(x.dtype)


def _shared_runs(source: tuple[Range, ...], target: tuple[Range, ...]) -> Iterator[tuple[int, int, int]]:
    """(position in the source, position in the target, length) of each run that both hold."""
    (old, old_length), (new, new_length) = Block((source,)).runs(0), Block((target,)).runs(0)
    firsts = np.searchsorted(old + old_length, new, side="right")
    lasts = np.searchsorted(old, new + new_length)
    for j in np.flatnonzero(lasts > firsts).tolist():
        for i in range(firsts[j], lasts[j]):
            a, b = int(old[i]), int(new[j])
            low, high = max(a, b), min(a + old_length, b + new_length)
            if high > low:
                yield i * old_length + low - a, j * new_length + low - b, high - low


@lru_cache(maxsize=1 << 14)
def _combs(source: tuple[Range, ...], target: tuple[Range, ...]) -> tuple[tuple[Comb, Comb], ...]:
    pairs: list[tuple[Comb, Comb]] = []
    for old, new, length in _shared_runs(source, target):
        if pairs and pairs[-1][0].length == length:
            grown = [_extended(comb, start) for comb, start in zip(pairs[-1], (old, new))]
            if grown[0] and grown[1]:
                pairs[-1] = grown[0], grown[1]
                continue
        pairs.append((Comb(old, length), Comb(new, length)))
    return tuple(pairs)


def _extended(comb: Comb, start: int) -> Comb | None:
    stride = comb.stride if comb.runs > 1 else start - comb.start
    if start != comb.start + comb.runs * stride:
        return None
    return Comb(comb.start, comb.length, comb.runs + 1, stride)


def shared_pieces(source: Block, target: Block) -> list[Piece]:
    per_dim = [_combs(old, new) for old, new in zip(source.dims, target.dims)]
    return [
        Piece(tuple(pair[0] for pair in choice), tuple(pair[1] for pair in choice))
        for choice in itertools.product(*per_dim)
    ]


def chunks(array: Array, limit: int) -> Iterator[Array]:
    """Views of at most `limit` elements that cover the array. Equal shapes are cut alike."""
    if array.size <= limit:
        yield array
    elif (row := array.size // len(array)) > limit:
        for part in array:
            yield from chunks(part, limit)
    else:
        for start in range(0, len(array), limit // row):
            yield array[start : start + limit // row]
