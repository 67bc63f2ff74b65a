"""AdamW with global-norm clipping. The same code runs on arrays, and traced in a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.rules.layers import squared_l2_norm
from spmd.rules.ops.optimizer import AdamScalars, adam
from spmd.rules.value import Tensor

# The parameters and the two moments, each by parameter name, and the number of steps taken.
State = dict[str, Any]
PER_PARAMETER = ("params", "first", "second")


def global_norm(grads: Mapping[str, Tensor]) -> Tensor:
    first, *rest = map(squared_l2_norm, grads.values())
    return np.sqrt(sum(rest, first)).reshape(())


@dataclass(frozen=True)
class AdamW:
    """A `clip` of 0 leaves the gradients unscaled."""

    lr: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.01
    clip: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 1 if name.startswith("beta") else float("inf")
            if not 0 <= value < limit:
                raise Error(f"{name} is {value}. Give at least 0 and less than {limit}.")

    def update(self, state: State, grads: Mapping[str, Tensor], norm: Tensor) -> State:
        step = state["step"] + 1
        scale = np.minimum(1, self.clip / (norm + 1e-6)) if self.clip else 1.0
        powers = self.beta1**step, self.beta2**step
        scalars = np.stack(AdamScalars(self.lr, self.beta1, self.beta2, self.eps, self.weight_decay, *powers, scale))
        params, first, second = (state[key] for key in PER_PARAMETER)
        new = {name: adam(params[name], grad, first[name], second[name], scalars) for name, grad in grads.items()}
        return {key: {name: x[i] for name, x in new.items()} for i, key in enumerate(PER_PARAMETER)} | {"step": step}
