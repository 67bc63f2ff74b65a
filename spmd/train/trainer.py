"""Holds the sharded training state, and takes steps, checked or not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from spmd.graph.tree import leaves
from spmd.mesh.block import Array
from spmd.planner.sharded import ShardedArray
from spmd.train.optimizer import PER_PARAMETER, State, global_norm
from spmd.train.step import TrainStep
from spmd.train.strategies import Parallelism
from spmd.train.weights import Reader

# Some true gradients are zero, so each is judged against at least this fraction of the global norm.
GRADIENT_FLOOR = 1e-3


class Metrics(NamedTuple):
    loss: float
    grad_norm: float


class Trainer:
    def __init__(self, step: TrainStep, parallel: Parallelism, read: Reader, comm: Any = None) -> None:
        self.definition, self.plan = step, step.plan(parallel, comm)
        layouts, transport, dtype = self.plan.layouts, self.plan._transport, np.dtype(step.dtype)

        def initial(key: str, name: str) -> ShardedArray:
            layout = layouts[f"state.{key}.{name}"]
            blocks = {rank: layout.block(rank) for rank in transport.ranks}
            arrays = {r: read(name, b) if key == "params" else np.zeros(b.shape, dtype) for r, b in blocks.items()}
            return ShardedArray(layout, dtype, arrays, transport, parallel.mesh)

        self.state: State = {key: {name: initial(key, name) for name in step.model.weights()} for key in PER_PARAMETER}
        self.state["step"] = np.int64(0)
        self.results: dict[str, Any] = {}

    def step(self, batch: Mapping[str, Array]) -> Metrics:
        self.results = self.plan(self.state, batch)
        self.state = self.results["state"]
        return Metrics(float(self.results["loss"]), float(self.results["grad_norm"]))

    def snapshot(self) -> State:
        """The whole state on the judging rank, to `check` the next step against."""
        return self.plan._referee({}).gather(self.state)

    def check(self, before: State, batch: Mapping[str, Array]) -> float:
        """Repeats the last step in one process. Returns the largest relative difference, or raises `CheckError`."""
        step, referee = self.definition, self.plan._referee({})
        grads = referee.gather(self.results["grads"])

        def reference() -> dict[str, Array]:
            loss, expected = step.loss_and_grads(before, batch)
            # Adam magnifies the rounding in tiny gradients, so both updates start from the same ones.
            state = step.optimizer.update(before, grads, global_norm(grads))
            return leaves({"loss": loss, "grad_norm": global_norm(expected), "grads": expected, "state": state})

        expected = referee.alone(reference) or {}
        floor = GRADIENT_FLOOR * float(expected.get("grad_norm", 0))
        for name, actual in leaves(self.results).items():
            referee.compare(name, actual, expected.get(name), floor if name.startswith("grads.") else 0)
        return referee.conclude(leaves({"state": before, "batch": batch}))
