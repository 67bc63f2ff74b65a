"""`--profile` and `--trace` of `spmd train`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from spmd.api.planning import Plan
from spmd.api.stopwatch import Stopwatch
from spmd.api.team import Team
from spmd.report.spans import predicted_events
from spmd.report.trace import measured_events, profile_content, profile_lines, write_trace
from spmd.train.run.job import Reporter

# These steps compile kernels, touch new memory and bind the state.
WARM_UP_STEPS = 2


class Profiler:
    def __init__(self, plan: Plan, reporter: Reporter | None = None) -> None:
        self.plan, self.reporter, self.stopwatch = (
            plan,
            reporter or Reporter(),
            Stopwatch(plan._lowered.program, plan._communicator),
        )
        plan._watch = self.stopwatch.watch

    @contextmanager
    def step(self) -> Iterator[None]:
        self.stopwatch.start()
        yield
        self.stopwatch.stop()

    def report(self) -> dict[str, Any] | None:
        runs = [*self.stopwatch.runs]
        if not (steady := runs[WARM_UP_STEPS:] or runs[-1:]):
            return None
        seconds, waiting, total = (np.mean(each, 0) for each in zip(*steady))
        content = profile_content(self.plan._view_of(self.plan._lowered), seconds, waiting, float(total), len(steady))
        self.reporter.show(profile_lines(content))
        return content

    def write_trace(self, path: Path, team: Team) -> None:
        view, spans = self.plan._view_of(self.plan._lowered), self.stopwatch.last_run()
        team.once(lambda: write_trace(path, [*measured_events(view, spans), *predicted_events(view)]), "")
        self.reporter.say(f"Wrote the last step's timeline, and the predicted one, to {path}.")
