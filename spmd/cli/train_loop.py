"""The steps of `spmd train`, and what happens between them: the check, evaluation, the log and checkpoints."""

from __future__ import annotations

import json
import math
import statistics
import time
from array import array
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from spmd.cli.check import failed, passed
from spmd.cli.output import say
from spmd.cli.progress import progress
from spmd.cli.train_options import Job
from spmd.cli.train_profile import Profiler
from spmd.errors import CheckError
from spmd.launch.stopping import stop_requests
from spmd.train import checkpoint
from spmd.train import checkpoint_folder as folders
from spmd.train.data import Batches
from spmd.train.divergence import Divergence
from spmd.train.inference import Evaluator
from spmd.train.recipe import Recipe
from spmd.train.together import Team
from spmd.train.trainer import Trainer


@dataclass
class Loop:
    job: Job
    recipe: Recipe
    trainer: Trainer
    evaluate: Evaluator | None
    team: Team
    text_crc: int
    divergence: Divergence
    profiler: Profiler | None

    def run(self, batches: Batches) -> dict[str, Any]:
        job, trainer, start = self.job, self.trainer, int(self.trainer.state["step"])
        history = {name: array("d") for name in ("loss", "grad_norm", "step_ms")}
        errors, verdict, last, stopped_by = array("d"), None, dict[str, Any](), 0
        self._log(None)
        try:
            with stop_requests() as signals, progress(job.steps, start) as show:
                # A run with no step left still evaluates and saves.
                for done in range(start + 1, job.steps + 1) or [start]:
                    last = {"step": done}
                    if done > start:
                        batch, before = batches[done - 1], trainer.snapshot() if job.check else {}
                        last |= self._step(batch, done)
                        for name, values in history.items():
                            values.append(last[name])
                        status = f"loss {last['loss']:.4f}  {last['tokens_per_s']:,.0f} tokens/s"
                        show(done, status + "  (overflow: no update)" * last.get("skipped", False), False)
                        errors.extend([trainer.check(before, batch)] if job.check else [])
                    # A signal may reach one rank only, or the ranks in different steps.
                    stopped_by = max(self.team.each(lambda _: next(iter(signals), 0), "", "a step's end").values())
                    self._after_step(last, bool(stopped_by), show)
                    if stopped_by:
                        break
        except CheckError as error:
            verdict = failed(error) | {"step": last["step"]}
        else:
            verdict = passed(max(errors), trainer.plan.mesh.size, "loss, gradients and updates") if errors else None
        if stopped_by:
            sequel = f"Add --resume {job.save} to go on." if job.save else "Without --save, nothing is kept."
            say(f"Stopped after step {last['step']}, as a signal asked. {sequel}")
        # The first step also binds kernels and touches new memory.
        typical = statistics.median(history["step_ms"][1:] or history["step_ms"] or [math.nan])
        return {
            "first_step": start + 1,
            "losses": history["loss"].tolist(),
            "grad_norms": history["grad_norm"].tolist(),
            "eval_loss": last.get("eval_loss"),
            "step_ms": typical,
            "tokens_per_s": 1e3 * batches.batch * batches.seq / typical,
            "check": verdict,
            "stopped_by": stopped_by,
        }

    def _after_step(self, row: dict[str, Any], is_stopping: bool, show: Callable[[int, str, bool], None]) -> None:
        job, done = self.job, row["step"]
        if self.evaluate and not is_stopping and self._is_due(done, job.eval_every):
            row["eval_loss"] = self.evaluate(self.trainer.state["params"])
            show(done, f"evaluation loss {row['eval_loss']:.4f}", True)
        self._log(row)
        if is_stopping or self._is_due(done, job.save_every):
            self.divergence.refuse_state(done)
            if place := self._save(done):
                show(done, f"saved {place}", True)

    def _is_due(self, done: int, every: int) -> bool:
        return done == self.job.steps or (every > 0 and done % every == 0)

    def _step(self, batch: dict[str, Any], number: int) -> dict[str, Any]:
        state = self.trainer.state
        rate = float(self.recipe.schedule(int(state["updates"])))
        scale = float(state["loss_scale"]) if "loss_scale" in state else None
        self.divergence.before_step()
        with self.profiler.step() if self.profiler else nullcontext():
            began = time.perf_counter()
            metrics = self.trainer.step(batch)
            seconds = time.perf_counter() - began
        self.divergence.refuse_metrics(metrics, number)
        row = metrics._asdict() | {"lr": rate, "step_ms": 1e3 * seconds, "tokens_per_s": batch["ids"].size / seconds}
        return row | ({"loss_scale": scale, "skipped": not math.isfinite(metrics.grad_norm)} if scale else {})

    def _log(self, row: dict[str, Any] | None) -> None:
        """With no row it only makes sure that the file can be written."""
        if (path := self.job.log) is None:
            return

        def append() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write(
                    json.dumps({k: x if math.isfinite(x) else None for k, x in row.items()}) + "\n" if row else ""
                )

        self.team.once(append, f"Cannot write the log {path}: {{}}. Give --log another file.")

    def _save(self, done: int) -> object:
        folder, keep, team = self.job.save, self.job.keep, self.team
        # One rank looks, since another might see the checkpoint that this call is about to make.
        if folder is None or team.once(lambda: done in folders.steps_in(folder), ""):
            return None
        notes = {"recipe": asdict(self.recipe), "text_crc32": self.text_crc}
        place = checkpoint.write(folder, self.trainer.state, done, team, notes)
        if keep:
            team.once(lambda: folders.keep_newest(folder, keep), f"Cannot remove old checkpoints in {folder}: {{}}.")
        return place
