"""The steps of `spmd train`, and what happens between them: the check, evaluation, the log and checkpoints."""

from __future__ import annotations

import json
import math
import statistics
import time
from array import array
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from spmd.api.checking import failed, passed
from spmd.api.team import Team
from spmd.errors import CheckError, Error
from spmd.files import append_line
from spmd.launch.host import stop_requests
from spmd.train.checkpoints import folder as folders
from spmd.train.checkpoints import state as checkpoint
from spmd.train.data.tokens import Stored
from spmd.train.inference import Evaluator
from spmd.train.run.job import Job
from spmd.train.run.profiler import Profiler
from spmd.train.run.recipe import Recipe
from spmd.train.trainer import Divergence, Trainer

CHECKED = "loss, gradients and updates"


@dataclass
class Loop:
    job: Job
    recipe: Recipe
    trainer: Trainer
    evaluate: Evaluator | None
    team: Team
    notes: Mapping[str, Any]
    divergence: Divergence
    profiler: Profiler | None
    # What could not be written. It is raised once the state is safe.
    failures: list[Error] = field(default_factory=list)

    def run(self, data: Stored[Any]) -> dict[str, Any]:
        job, recipe, trainer, start = self.job, self.recipe, self.trainer, int(self.trainer.state["step"])
        history = {name: array("d") for name in ("loss", "grad_norm", "step_ms")}
        errors, verdict, last, stopped_by = array("d"), None, dict[str, Any](), 0
        self._open_log()
        try:
            with stop_requests() as signals, job.reporter.progress(job.steps, start) as show:
                # A run with no step left still evaluates and saves.
                for done in range(start + 1, job.steps + 1) or [start]:
                    last = {"step": done}
                    if done > start:
                        batch, before = (
                            data.batch(done - 1, recipe.batch, recipe.seq, recipe.seed),
                            trainer.snapshot() if job.check else {},
                        )
                        last |= self._step(batch, done)
                        for name, values in history.items():
                            values.append(last[name])
                        status = f"loss {last['loss']:.4f}  {last['tokens_per_s']:,.0f} tokens/s"
                        show(done, status + "  (overflow: no update)" * last.get("skipped", False), False)
                        errors.extend([trainer.check(before, batch)] if job.check else [])
                    # A signal may reach one rank only, or the ranks in different steps.
                    stopped_by = max(self.team.each(lambda _: next(iter(signals), 0), "", "a step's end").values())
                    self._after_step(last, bool(stopped_by), show)
                    if stopped_by or self._must_stop:
                        break
        except CheckError as error:
            verdict = failed(job.reporter.say, error) | {"step": last["step"]}
        else:
            verdict = passed(job.reporter.say, max(errors), self.team.mesh.size, CHECKED) if errors else None
        if stopped_by:
            sequel = f"Add --resume {job.save} to go on." if job.save else "Without --save, nothing is kept."
            job.reporter.say(f"Stopped after step {last['step']}, as a signal asked. {sequel}")
        elif self._must_stop and last["step"] < job.steps:
            job.reporter.say(f"Stopped after step {last['step']}, which is saved. Add --resume {job.save} to go on.")
        # The first step also binds kernels and touches new memory.
        typical = statistics.median(history["step_ms"][1:] or history["step_ms"] or [math.nan])
        return {
            "first_step": start + 1,
            "losses": history["loss"].tolist(),
            "grad_norms": history["grad_norm"].tolist(),
            "eval_loss": last.get("eval_loss"),
            "step_ms": typical,
            "tokens_per_s": 1e3 * recipe.batch * recipe.seq / typical,
            "check": verdict,
            "stopped_by": stopped_by,
            "is_done": last["step"] == job.steps and not stopped_by and (not verdict or verdict["ok"]),
            "failures": self.failures,
        }

    @property
    def _must_stop(self) -> bool:
        """A run whose log has failed stops if it can be resumed. Any other would lose its training, so it goes on."""
        return bool(self.failures and self.job.save)

    def _after_step(self, row: dict[str, Any], is_stopping: bool, show: Callable[[int, str, bool], None]) -> None:
        job, done = self.job, row["step"]
        is_saving = is_stopping or self._is_due(done, job.save_every)
        if self.evaluate and not is_stopping and self._is_due(done, job.eval_every):
            # An evaluation may take long or run out of memory.
            if is_saving:
                self._save(done, show)
            row["eval_loss"], is_saving = self.evaluate(self.trainer.state["params"]), False
            show(done, f"evaluation loss {row['eval_loss']:.4f}", True)
        self._log(row)
        if is_saving or self._must_stop:
            self._save(done, show)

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

    def _open_log(self) -> None:
        if (path := self.job.log) is None:
            return

        def touch() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()

        self.team.once(touch, f"Cannot write the log {path}: {{}}. Give --log another file.")

    def _log(self, row: dict[str, Any]) -> None:
        if (path := self.job.log) is None or self.failures:
            return
        line = json.dumps({name: x if math.isfinite(x) else None for name, x in row.items()})
        try:
            failing = f"Cannot write step {row['step']} to the log {path}: {{}}. Give --log another file."
            self.team.once(lambda: append_line(path, line), failing)
        except Error as error:
            self.failures.append(error)
            if not self._must_stop:
                self.job.reporter.say(f"{error.message} The run goes on without it.")

    def _save(self, done: int, show: Callable[[int, str, bool], None]) -> None:
        folder, keep, team = self.job.save, self.job.keep, self.team
        self.divergence.refuse_state(done)
        # One rank looks, since another might see the checkpoint that this call is about to make.
        if folder is None or team.once(lambda: done in folders.steps_in(folder), ""):
            return
        try:
            show(done, f"saved {checkpoint.write(folder, self.trainer.state, done, team, self.notes)}", True)
            if keep:
                failing = f"Cannot remove old checkpoints in {folder}: {{}}."
                team.once(lambda: folders.keep_newest(folder, keep), failing)
        except Error as error:
            # The export may still keep the result.
            if not (done == self.job.steps and self.job.export):
                raise
            self.failures.insert(0, error)
