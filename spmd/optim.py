"""Optimizers and what goes with them. Each runs on arrays as it stands, and is traced inside a planned function."""

from spmd.train.accumulation import accumulate
from spmd.train.optimizer import Adam, AdamW, LossScaling, Schedule, global_norm

__all__ = ["Adam", "AdamW", "LossScaling", "Schedule", "accumulate", "global_norm"]
