"""Mixes a fast plan that does not fit with a lean one that does, so that only some layers pay for the memory."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

import numpy as np

from spmd.planner.search.footprint import Footprint
from spmd.planner.search.model import Model, Picks


class Blend(NamedTuple):
    """Picks by decision. The first so many `layers` of the scans follow those that are `lean`.

    It takes `extra` seconds more than the fast plan.
    """

    picks: Picks
    extra: float = 0.0
    lean: Picks | None = None
    layers: int = 0


def blend(model: Model, footprint: Footprint, fast: Picks, lean: Picks, room: float) -> Blend:
    """From picks by class, a blend whose footprint is within `room`.

    The decisions on which the two differ fall into islands that do not touch. Each can change over on its own, and
    those that save memory most cheaply do so first. The last may do so in only some layers.
    """
    islands, extra = _islands(model, fast, lean)
    slim, full = lean[model.classes], fast[model.classes]
    freed = footprint.span_bytes(full) - footprint.span_bytes(slim)
    freed *= footprint.live(footprint.fullest_moment(full))
    saved = np.bincount(islands[footprint.decisions], freed, len(extra))
    rate = np.where(saved > 0, extra / np.maximum(saved, 1), np.where((extra < 0) & (saved == 0), -np.inf, np.inf))
    turns = np.argsort(np.argsort(rate, kind="stable"))[islands]

    def changed(count: int) -> Picks:
        return np.where(turns < count, slim, full)

    def fits(*mixture: Any) -> bool:
        return bool(footprint.over_time(*mixture).max() <= room)

    least = int((rate < 0).sum())
    count = bisect.bisect(range(len(extra) + 1), False, least, len(extra), key=lambda n: fits(changed(n)))
    before, after = changed(count - 1), changed(count)
    sums = np.cumsum([0, *extra[np.argsort(rate, kind="stable")]]).tolist()
    layers = {model.network.layers_of(decision) for decision in np.flatnonzero(before != after).tolist()}
    if count == least or len(layers) != 1 or not (own := layers.pop()):
        return Blend(after, sums[count])
    some = bisect.bisect(range(own.rounds), False, 1, key=lambda n: fits(before, after, n))
    seconds = sums[count - 1] + (sums[count] - sums[count - 1]) * some / own.rounds
    return Blend(before, seconds, after, some) if some < own.rounds else Blend(after, seconds)


def _islands(model: Model, fast: Picks, lean: Picks) -> tuple[Picks, Picks]:
    """Each decision's island, and the seconds that each island adds by turning lean."""
    folding, links = model.folding, model.network.links
    parents = list(folding.owners)

    def root(decision: int) -> int:
        while parents[decision] != decision:
            parents[decision] = parents[parents[decision]]
            decision = parents[decision]
        return decision

    extra = np.zeros(len(parents))
    for number in np.flatnonzero(fast != lean).tolist():
        seconds = model.variables[number].seconds()
        extra[folding.members[number]] = seconds[lean[number]] - seconds[fast[number]]
    changes = {}
    for number, edge in enumerate(model.edges):
        if edge.rounds and (old := edge.entry(fast)) != (new := edge.entry(lean)):
            prices = edge.ports[0].table.seconds
            changes[number] = old[0] != new[0], old[1] != new[1], edge.rounds * (prices[new] - prices[old])
    for link, number in zip(links, folding.bundle_of):
        if number in changes:
            at_source, at_target, added = changes[number]
            extra[link.source[0] if at_source else link.target[0]] += added
            if at_source and at_target:
                parents[root(link.source[0])] = root(link.target[0])
    _, islands = np.unique([root(decision) for decision in range(len(parents))], return_inverse=True)
    return islands, np.bincount(islands, extra)
