"""The settings of a run and their defaults, apart from `Recipe` so that the command line need not load NumPy."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """Each field is the option of `spmd train` that has its name."""

    batch: int = 4
    seq: int = 0
    accumulate: int = 0
    recompute: str = "none"
    dtype: str = "float32"
    dropout: float | None = None
    seed: int = 0
    lr: float = 1e-4
    warmup: int = 0
    decay_steps: int = 0
    final_lr: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    clip: float = 1.0
    freeze: list[str] = field(default_factory=list)
    no_decay: list[str] = field(default_factory=list)
    text_key: str = "text"
