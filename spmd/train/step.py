"""One training step as one global function: forward, backward, clip and update."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from spmd.api.planning import Plan, plan
from spmd.errors import Error
from spmd.graph.function import ArraySpec
from spmd.graph.gradients import value_and_grad
from spmd.graph.marks import named
from spmd.mesh.reductions import DType, accumulator, dtype_named
from spmd.rules import layers as nn
from spmd.rules.value import Tensor
from spmd.train import optimizer as optim
from spmd.train.accumulation import accumulate
from spmd.train.loss_scaling import LossScaling
from spmd.train.model import Model
from spmd.train.optimizer import Adam, AdamW, State, global_norm
from spmd.train.strategies import IN_USE, Parallelism

PER_PARAMETER = ("params", *optim.PER_PARAMETER)
Batch = Mapping[str, Tensor]


class InUse(Mapping[str, Tensor]):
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
    """Its state is the optimizer's, with the `params` and the `step`, which counts batches and keys dropout.

    The batch is cut into `micro_batches` equal parts. With `keep_grads` the step also returns its gradients.
    """

    model: Model
    batch: int
    seq: int
    optimizer: Adam = field(default_factory=lambda: AdamW(lr=1e-4, clip=1.0))
    dtype: str = "float32"
    dropout: float = 0.0
    seed: int = 0
    keep_grads: bool = False
    micro_batches: int = 1

    def __post_init__(self) -> None:
        if self.seq > self.model.max_seq:
            raise Error(f"The model takes at most {self.model.max_seq} positions, not {self.seq}. Lower --seq.")
        if self.batch % self.micro_batches:
            raise Error(
                f"A batch of {self.batch} cannot be cut into {self.micro_batches} equal micro-batches. "
                "Give a --batch that is a multiple of --accumulate."
            )
        scaling = self.optimizer.loss_scaling or (LossScaling() if self.dtype == "float16" else None)
        object.__setattr__(self, "optimizer", replace(self.optimizer, merged=True, loss_scaling=scaling))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        count = self.micro_batches
        return (self.batch, self.seq) if count == 1 else (count, self.batch // count, self.seq)

    @cached_property
    def first_state(self) -> State:
        """With an `ArraySpec` for each array that is as large as a parameter."""
        params = {name: ArraySpec(weight.shape, self.dtype) for name, weight in self.model.weights().items()}
        state = {"params": params, **self.optimizer.init(params), "step": np.int64(0)}
        if not state["first"]:
            raise Error("Every parameter is frozen, so there is nothing to train. Freeze fewer.")
        return state

    def loss_and_grads(self, state: State, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss, and the gradients of it times the loss scale, for the parameters that are not frozen."""
        trained = {name: state["params"][name] for name in state["first"]}
        # Counted over all the micro-batches, so that each token weighs the same.
        tokens = np.maximum((batch["labels"] != nn.IGNORED).sum(), 1)

        def scaled_loss(trained: Batch, params: Batch, part: Batch, tokens: Tensor, scale: Tensor) -> Any:
            random = nn.Random(self.seed, part["counter"])
            logits = self.model.logits(InUse({**params, **trained}), part["ids"], random, self.dropout)
            total = nn.cross_entropy(logits, part["labels"], reduction="sum")
            loss = total / tokens.astype(total.dtype)
            return loss if scale is None else loss * scale, loss

        def of_part(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            both = value_and_grad(scaled_loss, has_aux=True)
            (_, loss), grads = both(trained, state["params"], part, tokens, state.get("loss_scale"))
            return loss, grads

        if (count := self.micro_batches) == 1:
            return of_part({**batch, "counter": state["step"]})
        return accumulate(of_part, {**batch, "counter": state["step"] * count + np.arange(count)})

    @property
    def master_dtype(self) -> DType:
        return accumulator(dtype_named(self.dtype))

    def updated(self, state: State, grads: Mapping[str, Tensor], norm: Tensor) -> State:
        params, new = self.optimizer.update(state["params"], grads, state, norm=norm)
        return new | {"params": params, "step": state["step"] + 1}

    def train_step(self, state: State, batch: Batch) -> dict[str, Any]:
        loss, grads = self.loss_and_grads(state, batch)
        norm = global_norm(grads)
        results = {"loss": loss, "grad_norm": unscaled(norm, state)} | ({"grads": grads} if self.keep_grads else {})
        return results | {"state": self.updated(state, grads, norm)}

    def plan(self, parallel: Parallelism, comm: Any = None, **planning: Any) -> Plan:
        """`planning` goes to `spmd.plan`."""
        state, weights = self.first_state, self.model.weights()
        is_laid_out = self.keep_grads and not parallel.auto
        return plan(
            self.train_step,
            state,
            dict.fromkeys(("ids", "labels"), ArraySpec(self.batch_shape, np.int32)),
            mesh=parallel.mesh,
            layouts=parallel.layouts(self.model, {f"state.{key}": state[key] for key in PER_PARAMETER}),
            out_layouts={"grads": {name: parallel.stored(weights[name]) for name in state["first"] if is_laid_out}},
            donate="state",
            comm=comm,
            strict=True,
            **planning,
        )


def unscaled(x: Tensor, state: State) -> Tensor:
    return x / state["loss_scale"] if "loss_scale" in state else x
