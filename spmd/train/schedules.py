"""Learning rates that depend on the number of updates made. They are traced, so they need no new plan."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from spmd.rules.ops.optimizer import check_range
from spmd.rules.recorder import Tensor


@dataclass(frozen=True)
class Schedule:
    """The rate rises in equal steps to `peak` at update `warmup`.

    With `decay_steps` it then follows half a cosine, down to `final` once that many updates have been made in all.
    """

    peak: float
    warmup: int = 0
    decay_steps: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_range(f"The schedule's {name}", value)

    def __call__(self, updates: Tensor) -> Tensor:
        """The rate of the update that follows this many."""
        rate: Tensor = self.peak
        if self.decay_steps:
            progress = np.clip((updates - self.warmup) / max(self.decay_steps - self.warmup, 1), 0, 1)
            rate = self.final + (self.peak - self.final) * (1 + np.cos(math.pi * progress)) / 2
        return rate * np.minimum((updates + 1) / self.warmup, 1) if self.warmup else rate
