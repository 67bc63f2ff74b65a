"""Reads a causal mask or a sliding window off the calls that would write it out, in time linear in its side."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from spmd.frontend.torch.calls import INPUT, Call, ordered, replayed
from spmd.mesh.block import Array

# A constant with more elements is not computed.
LARGEST = 1 << 25
Side = Literal["left", "right"] | None
# For `key OP query` with ascending keys: the sides on which to search for the first true key, and for the end.
BOUNDS: dict[str, tuple[Side, Side]] = {
    "le": (None, "right"), "lt": (None, "left"), "ge": ("left", None), "gt": ("right", None), "eq": ("left", "right"),
}  # fmt: skip
MIRRORED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt", "eq": "eq"}


class Parts(NamedTuple):
    """A key is seen if all the `terms` say so, and the rules. A `window` of 0 is none."""

    terms: list[Call]
    window: int
    is_causal: bool


class Masks:
    def __init__(self) -> None:
        self.parts, self._value = cache(self._parts), cache(_value)

    def _parts(self, mask: Call, queries: int, keys: int) -> Parts:
        if mask.dtype != bool:
            return Parts([mask], 0, False)
        terms, unknown = [*_terms(mask)], []
        starts, stops = np.zeros(queries, int), np.full(queries, keys)
        for term in terms:
            if seen := self._seen(term, keys):
                starts, stops = np.maximum(starts, seen[0]), np.minimum(stops, seen[1])
            else:
                unknown.append(term)
        if not starts.any() and (stops == keys).all():
            return Parts(unknown, 0, False)
        ends, window = np.arange(queries) + 1, keys - int(starts[-1])
        if queries == keys and window and (stops == ends).all() and (starts == np.maximum(ends - window, 0)).all():
            return Parts(unknown, window % keys, True)
        return Parts(terms, 0, False)

    def _seen(self, term: Call, keys: int) -> tuple[Array, Array] | None:
        """For each query, the range of keys that the term shows, if that is the same in all rows and heads."""
        match term:
            case Call(name, [Call() as first, Call() as second]) if name in BOUNDS and first.dtype == second.dtype:
                sides = self._value(first), self._value(second)
                for how, (key, query) in ((name, sides), (MIRRORED[name], sides[::-1])):
                    if key is not None and query is not None and len(key) == query.shape[1] == 1:
                        key, query, (low, high) = np.broadcast_to(key[0], keys), query[:, 0], BOUNDS[how]
                        if key.dtype.kind == "i" and (np.diff(key) >= 0).all():
                            starts = key.searchsorted(query, low) if low else np.array(0)
                            return starts, key.searchsorted(query, high) if high else np.array(keys)
        if (shown := self._value(term)) is None:
            return None
        shown = np.broadcast_to(shown, (len(shown), keys))
        starts, places = shown.argmax(1), np.arange(keys)
        stops = starts + shown.sum(1)
        return (starts, stops) if (shown == (starts[:, None] <= places) & (places < stops[:, None])).all() else None


def _terms(mask: Call) -> Iterator[Call]:
    match mask:
        case Call("expand", [x, *_]):
            yield from _terms(x)
        case Call("bitwise_and" | "logical_and", [Call() as x, Call() as y]) if x.dtype == y.dtype == bool:
            yield from (*_terms(x), *_terms(y))
        case _:
            yield mask


def _value(call: Call) -> Array | None:
    """A constant as a matrix of queries and keys, with one row or column where all are equal."""
    calls = [*ordered([call])]
    if any(x.op == INPUT or x.is_random or isinstance(x.type, list) or not 0 < x.size <= LARGEST for x in calls):
        return None
    values: dict[Call, Array] = {}
    with np.errstate(all="ignore"):
        for each in calls:
            values[each] = replayed(each, values, None)
    x = np.atleast_2d(values[call])
    for axis in range(x.ndim):
        x = first if (x == (first := x.take([0], axis))).all() else x
    return x.reshape(x.shape[-2:]) if x.size == x.shape[-2] * x.shape[-1] else None
