"""Holds the sharded training state, takes steps, and stops a run whose numbers are no longer finite."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from spmd.api.lazy.array import ShardedArray
from spmd.api.nans import NanFinder
from spmd.api.resident import Resident
from spmd.api.team import Team
from spmd.errors import Error
from spmd.frontend.numpy.function import ArraySpec
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.block import Array, Block
from spmd.mesh.pieces import chunks
from spmd.sim.compare import mismatch
from spmd.train.hub.weights import Reader
from spmd.train.optimizer import State, global_norm
from spmd.train.step import TrainStep, unscaled
from spmd.train.strategies import Parallelism

# Some true gradients are zero, so each is judged against at least this fraction of the global norm.
GRADIENT_FLOOR = 1e-3


class Metrics(NamedTuple):
    loss: float
    grad_norm: float


class Trainer:
    """`read` gives blocks of the starting parameters by name, or, if `resumed`, of the whole state by path.

    With a `device`, the steps run there by PyTorch's kernels.
    """

    def __init__(
        self,
        step: TrainStep,
        parallel: Parallelism,
        read: Reader,
        comm: Any = None,
        resumed: bool = False,
        device: str | None = None,
        **planning: Any,
    ) -> None:
        self.definition, self.plan = step.under(parallel), step.plan(parallel, comm, **planning)
        layouts, communicator = self.plan.layouts, self.plan._communicator
        self.plan._lowered.device = device
        self.plan._lowered.require_room()
        read = read if resumed else _fresh(leaves(step.first_state), read)

        def initial(path: str, like: Any) -> ShardedArray:
            layout = layouts[f"state.{path}"]
            holders = (rank for rank in communicator.ranks if rank in layout.mesh)
            blocks = {rank: np.asarray(read(path, layout.block(rank)), like.dtype) for rank in holders}
            return ShardedArray(layout, like.dtype, blocks, communicator, parallel.mesh)

        self.state: State = map_leaves(initial, step.first_state)
        self.results: dict[str, Any] = {}
        self._resident: Resident | None = None

    def step(self, batch: Mapping[str, Array]) -> Metrics:
        self.results, resident, batch = {}, self._resident, self.definition.cut(batch)
        # An overflow of half precision is expected now and then, and shows in the gradient norm.
        with np.errstate(all="ignore"):
            if resident and resident.state is self.state:
                self.results = resident(batch)
            else:
                self.results = self.plan(self.state, batch)
                self._resident = Resident(self.plan, self.results["state"])
        self.state = self.results["state"]
        return Metrics(float(self.results["loss"]), float(self.results["grad_norm"]))

    def snapshot(self) -> State:
        """The whole state on the judging rank, to `check` the next step against."""
        return self.plan._referee().gather(self.state)

    @np.errstate(all="ignore")
    def check(self, before: State, batch: Mapping[str, Array]) -> float:
        """Repeats the last step in one process. Returns the largest relative difference, or raises `CheckError`."""
        step = replace(self.definition, recompute="none", flash=True)
        referee, batch = self.plan._referee(), step.cut(batch)
        grads, precision = referee.gather(self.results["grads"]), np.dtype(step.dtype)
        # Where a gradient overflows depends on the order of its sums, so of such a step only the skip is checked.
        overflowed = "loss_scale" in self.state and not np.isfinite(float(self.results["grad_norm"]))

        def reference() -> dict[str, Array]:
            loss, expected = step.loss_and_grads(before, batch)
            # Adam magnifies the rounding in tiny gradients, so both updates start from the same ones.
            state, norm = step.updated(before, grads, global_norm(grads)), global_norm(expected)
            if step.dtype == "float32" and not overflowed:
                expected |= _in_float64(step, before, batch, _missed(grads, expected, float(GRADIENT_FLOOR * norm)))
            found = {"loss": loss, "grad_norm": unscaled(norm, before), "grads": expected, "state": state}
            return leaves(found | {"floor": GRADIENT_FLOOR * norm})

        expected = referee.alone(reference) or {}
        for name, actual in leaves(self.results).items():
            if name.startswith("state."):
                referee.compare(name, actual, expected.get(name))
            elif name == "loss" or not overflowed:
                floor = float(expected.get("floor", 0)) if name.startswith("grads.") else 0
                referee.compare(name, actual, expected.get(name), floor, precision)
        return referee.conclude(leaves({"state": before, "batch": batch}))


def _missed(grads: Mapping[str, Array], expected: Mapping[str, Array], floor: float) -> list[str]:
    return [name for name, grad in grads.items() if mismatch(name, grad, expected[name], floor)]


def _in_float64(step: TrainStep, state: State, batch: Mapping[str, Array], names: list[str]) -> dict[str, Array]:
    """These gradients without the reference's own rounding, which in a real model can use up half the bound."""
    if not names:
        return {}
    params = {name: x.astype(np.float64) for name, x in state["params"].items()}
    _, exact = step.loss_and_grads(state | {"params": params}, batch)
    return {name: exact[name].astype(step.dtype) for name in names}


def _fresh(first_state: Mapping[str, Any], read: Reader) -> Callable[[str, Block], Array]:
    def read_state(path: str, block: Block) -> Array:
        (key, _, name), like = path.partition("."), first_state[path]
        if key in ("params", "master"):
            return read(name, block)
        return np.zeros(block.shape, like.dtype) if isinstance(like, ArraySpec) else block.take(np.array(like))

    return read_state


class Divergence:
    """With `debug` it watches every op, to name the one at fault. Every rank must make each call."""

    def __init__(self, trainer: Trainer, team: Team, debug: bool) -> None:
        self.trainer, self.team = trainer, team
        self._finder = NanFinder(trainer.plan._lowered.program, team.communicator) if debug else None
        if self._finder:
            trainer.plan._watch = self._finder.watch

    def before_step(self) -> None:
        if self._finder:
            self._finder.begin({path: x.blocks for path, x in leaves(self.trainer.state, "state").items()})

    def refuse_metrics(self, metrics: Metrics, step: int) -> None:
        if not math.isfinite(metrics.loss):
            self._stop(f"The loss is {metrics.loss} at step {step}", ["loss"])
        # Under loss scaling such a step is skipped, and the scale is lowered.
        if not math.isfinite(metrics.grad_norm) and "loss_scale" not in self.trainer.state:
            self._stop(f"The gradient norm is {metrics.grad_norm} at step {step}", ["grad_norm"])

    def refuse_state(self, step: int) -> None:
        """An update can overflow although its loss and gradients are finite."""
        arrays = leaves(self.trainer.state, "state")

        def first_unsound(rank: int) -> int:
            blocks = ((number, x.blocks[rank]) for number, x in enumerate(arrays.values(), 1) if rank in x.blocks)
            return next((n for n, x in blocks if not all(np.isfinite(part).all() for part in chunks(x, 1 << 18))), 0)

        if number := min(filter(None, self.team.each(first_unsound, "").values()), default=0):
            path = list(arrays)[number - 1]
            self._stop(f"{path.removeprefix('state.')} is not finite after step {step}", [path])

    def _stop(self, fact: str, results: Sequence[str]) -> NoReturn:
        cause = self._finder.cause([f"out.{name}" for name in results]) if self._finder else None
        advice = f"{cause} Try a lower --lr." if cause else "Try a lower --lr; --debug-nans names the op at fault."
        raise Error(f"{fact}, so the run stops without saving that step. {advice}")
