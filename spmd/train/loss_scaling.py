"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from spmd.errors import Error
from spmd.rules.recorder import Tensor

LOWEST, HIGHEST = 2.0**-24, 2.0**64


@dataclass(frozen=True)
class LossScaling:
    """The scale halves after an overflow, and doubles after `growth_interval` steps without one."""

    initial: float = 2.0**16
    growth_interval: int = 1000

    def __post_init__(self) -> None:
        if not LOWEST <= self.initial <= HIGHEST or not 1 <= self.growth_interval < math.inf:
            raise Error(f"{self} is out of range. Give a scale from 2**-24 to 2**64, and an interval of at least 1.")

    def init(self) -> dict[str, Tensor]:
        return {"loss_scale": np.float32(self.initial), "steps_without_overflow": np.int64(0)}

    def update(self, state: Mapping[str, Tensor], overflow: Tensor) -> dict[str, Tensor]:
        scale, calm = state["loss_scale"], state["steps_without_overflow"] + 1
        grow = calm >= self.growth_interval
        scale = np.where(overflow, scale / 2, np.where(grow, scale * 2, scale))
        return {
            "loss_scale": np.clip(scale, LOWEST, HIGHEST),
            "steps_without_overflow": np.where(overflow | grow, 0, calm),
        }
