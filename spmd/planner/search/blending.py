"""Mixes a fast plan that does not fit with a lean one that does, so that only some layers pay for the memory."""

from __future__ import annotations

import bisect

import numpy as np

from spmd.planner.search.footprint import Footprint
from spmd.planner.search.model import Labels, Model


def blend(model: Model, footprint: Footprint, fast: Labels, lean: Labels, room: float) -> tuple[Labels, float]:
    """From labels by class, labels by station whose footprint is within `room`, and their objective.

    The stations on which the two differ fall into islands that do not touch. Each can change over on its own, and
    those that save memory most cheaply do so first.
    """
    islands, extra = _islands(model, fast, lean)
    slim, full = lean[model.classes], fast[model.classes]
    freed = footprint.span_bytes(full) - footprint.span_bytes(slim)
    freed *= footprint.live(footprint.fullest_moment(full))
    saved = np.bincount(islands[footprint.stations], freed, len(extra))
    rate = np.where(saved > 0, extra / np.maximum(saved, 1), np.where((extra < 0) & (saved == 0), -np.inf, np.inf))
    order = np.argsort(rate, kind="stable")
    turns = np.argsort(order)[islands]

    def changed(count: int) -> Labels:
        return np.where(turns < count, slim, full)

    counts, least = range(len(extra) + 1), int((rate < 0).sum())
    count = bisect.bisect(counts, False, least, len(extra), key=lambda n: footprint.over_time(changed(n)).max() <= room)
    return changed(count), model.seconds(fast) + float(extra[order[:count]].sum())


def _islands(model: Model, fast: Labels, lean: Labels) -> tuple[Labels, Labels]:
    """Each station's island, and the seconds that each island adds by turning lean."""
    folding, links = model.folding, model.network.links
    parents = list(folding.owners)

    def root(station: int) -> int:
        while parents[station] != station:
            parents[station] = parents[parents[station]]
            station = parents[station]
        return station

    extra = np.zeros(len(parents))
    for number in np.flatnonzero(fast != lean).tolist():
        seconds = model.variables[number].seconds()
        extra[folding.members[number]] = seconds[lean[number]] - seconds[fast[number]]
    changes = {}
    for number, edge in enumerate(model.edges):
        if (old := edge.entry(fast)) != (new := edge.entry(lean)):
            prices = edge.sockets[0].table.seconds
            changes[number] = old[0] != new[0], old[1] != new[1], edge.rounds * (prices[new] - prices[old])
    for link, number in zip(links, folding.bundle_of):
        if number in changes:
            at_source, at_target, added = changes[number]
            extra[link.source[0] if at_source else link.target[0]] += added
            if at_source and at_target:
                parents[root(link.source[0])] = root(link.target[0])
    _, islands = np.unique([root(station) for station in range(len(parents))], return_inverse=True)
    return islands, np.bincount(islands, extra)
