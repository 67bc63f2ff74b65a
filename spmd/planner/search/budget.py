"""A time limit that every rank reaches at the same point, because it counts work and reads no clock."""

from __future__ import annotations

from dataclasses import dataclass

# What each unit of work takes on one core of an ordinary server.
PER_EDGE, PER_ENTRY, PER_STATION, PER_BRANCH = 2e-5, 4e-9, 4e-5, 4e-5


@dataclass
class Budget:
    seconds: float

    def spend(self, edges: int = 0, entries: int = 0, stations: int = 0, branches: int = 0) -> None:
        self.seconds -= edges * PER_EDGE + entries * PER_ENTRY + stations * PER_STATION + branches * PER_BRANCH

    @property
    def is_spent(self) -> bool:
        return self.seconds <= 0
