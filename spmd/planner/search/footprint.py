"""The memory that labels are sure to need: over time, and at one moment as a cost for each label."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from spmd.mesh.block import Array
from spmd.planner.search.model import Labels, Model


class Footprint:
    def __init__(self, model: Model) -> None:
        self.model, self.moments = model, len(model.problem.choices)
        rows = np.array([(*span.port, span.first, span.last) for span in model.spans], np.int64).reshape(-1, 4)
        self.stations, ports, self.firsts, self.lasts = rows.T
        self.ports, self.port_of = np.unique(
            np.stack([model.classes[self.stations], ports], 1), axis=0, return_inverse=True
        )
        sockets = [model.variables[number].sockets[port] for number, port in self.ports.tolist()]
        self.sizes = [table.sizes[layouts] for table, layouts in sockets]
        self._flat = np.concatenate([[], *self.sizes])
        self._starts = np.cumsum([0, *map(len, self.sizes)])[self.port_of]
        self._copies = np.array([variable.copies for variable in model.variables])
        self._between_layers = self._copies[model.classes[: self.moments]] == 1

    def span_bytes(self, labels: Labels) -> Array:
        """Here and below, `labels` are by station."""
        return self._flat[self._starts + labels[self.stations]]

    def over_time(self, labels: Labels) -> Array:
        sizes = self.span_bytes(labels)
        taken, freed = (np.bincount(at, sizes, self.moments + 1) for at in (self.firsts, self.lasts + 1))
        return np.cumsum(taken - freed)[:-1]

    def fullest_moment(self, labels: Labels) -> int:
        """Of the moments outside repeated layers, at which all layers hold the same things."""
        return int(np.argmax(self.over_time(labels) * self._between_layers))

    def live(self, moment: int) -> Array:
        return (self.firsts <= moment) & (moment <= self.lasts)

    def mean_at(self, moments: Sequence[int]) -> list[Array]:
        """For each class, the bytes that each label makes it hold. A port counts only if it does in every layer."""
        found = [np.zeros(len(variable.sockets[0].layouts)) for variable in self.model.variables]
        for moment in moments:
            counts = np.bincount(self.port_of[self.live(moment)], minlength=len(self.ports))
            for (number, _), count, sizes in zip(self.ports.tolist(), counts.tolist(), self.sizes):
                found[number] += (count - count % self._copies[number]) * sizes / len(moments)
        return found

    def by_label(self) -> list[Array]:
        """For each class, the bytes that each label makes it hold at each moment."""
        found = [np.zeros((len(variable.sockets[0].layouts), self.moments)) for variable in self.model.variables]
        for port, first, last in zip(self.port_of, self.firsts, self.lasts):
            found[self.ports[port, 0]][:, first : last + 1] += self.sizes[port][:, None]
        return found
