"""Stops a run whose numbers are no longer finite, before they can be saved."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from spmd.api.nans import NanFinder
from spmd.errors import Error
from spmd.graph.tree import leaves
from spmd.mesh.pieces import chunks
from spmd.train.together import Team
from spmd.train.trainer import Metrics, Trainer


class Divergence:
    """With `debug` it watches every op, to name the one at fault. Every rank must make each call."""

    def __init__(self, trainer: Trainer, team: Team, debug: bool) -> None:
        self.trainer, self.team = trainer, team
        self._finder = NanFinder(trainer.plan._shown.program, team.transport) if debug else None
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
