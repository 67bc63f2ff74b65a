"""One training step as one global function: forward, backward, clip and update."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spmd.api.planning import Plan, plan
from spmd.errors import Error
from spmd.graph.function import ArraySpec
from spmd.graph.gradients import value_and_grad
from spmd.graph.marks import named
from spmd.rules import layers as nn
from spmd.rules.value import Tensor
from spmd.train.model import Model
from spmd.train.optimizer import PER_PARAMETER, AdamW, State, global_norm
from spmd.train.strategies import IN_USE, Parallelism


class _InUse(Mapping[str, Tensor]):
    """Names each parameter where the model takes it, so that a strategy can gather it just there."""

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self.params = params

    def __getitem__(self, name: str) -> Tensor:
        return named(self.params[name], f"{IN_USE}.{name}", weight=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self.params)

    def __len__(self) -> int:
        return len(self.params)


@dataclass(frozen=True)
class TrainStep:
    """With `keep_grads` the step also returns its gradients, for a check."""

    model: Model
    batch: int
    seq: int
    optimizer: AdamW = field(default_factory=AdamW)
    dtype: str = "float32"
    dropout: float = 0.0
    seed: int = 0
    keep_grads: bool = False

    def __post_init__(self) -> None:
        if self.seq > self.model.max_seq:
            raise Error(f"The model has {self.model.max_seq} positions, fewer than {self.seq}. Lower --seq.")

    def loss_and_grads(self, state: State, batch: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        def loss(params: Mapping[str, Tensor], step: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
            logits = self.model.logits(_InUse(params), batch["ids"], nn.Random(self.seed, step), self.dropout)
            return nn.cross_entropy(logits, batch["labels"])

        return value_and_grad(loss)(state["params"], state["step"], batch)

    def train_step(self, state: State, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        loss, grads = self.loss_and_grads(state, batch)
        norm = global_norm(grads)
        results = {"loss": loss, "grad_norm": norm} | ({"grads": grads} if self.keep_grads else {})
        return results | {"state": self.optimizer.update(state, grads, norm)}

    def plan(self, parallel: Parallelism, comm: Any = None) -> Plan:
        weights = self.model.weights()
        specs = {name: ArraySpec(weight.shape, self.dtype) for name, weight in weights.items()}
        state = dict.fromkeys(PER_PARAMETER, specs) | {"step": np.int64(0)}
        batch = dict.fromkeys(("ids", "labels"), ArraySpec((self.batch, self.seq), np.int32))
        grads = {name: parallel.stored(weight) for name, weight in weights.items() if self.keep_grads}
        return plan(
            self.train_step,
            state,
            batch,
            mesh=parallel.mesh,
            layouts=parallel.layouts(self.model),
            out_layouts={"grads": grads},
            donate="state",
            comm=comm,
            strict=True,
        )
