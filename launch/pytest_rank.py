"""The pytest plugin on a rank: it runs one test, and writes what came of it for the pytest that started it."""

from __future__ import annotations

import faulthandler
import json
import signal
import time
from pathlib import Path

import pytest

from spmd.launch.environment import launched_rank
from spmd.launch.world import communicator_for, job_size
from spmd.mesh.process_mesh import ProcessMesh


def join(mesh: ProcessMesh) -> None:
    if job_size() != mesh.size:
        pytest.skip(f"needs {mesh.size} ranks, but pytest was started on {job_size()}")
    communicator_for(mesh)


class Rank:
    def __init__(self, config: pytest.Config, folder: Path, test: str) -> None:
        self.test, self.file = test, folder / str(launched_rank() or 0)
        # The command line is that of the first pytest, whose debugger and reports are not this one's.
        config.option.usepdb = config.option.trace = False
        config.option.xmlpath = config.option.htmlpath = None
        config.option.basetemp = self.file.with_suffix(".tmp")
        self._stack = self.file.with_suffix(".stack").open("w")
        faulthandler.register(signal.SIGUSR1, self._stack, all_threads=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.args[:] = [self.test.partition("\n")[0]]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid == self.test.partition("\n")[2]]

    def pytest_runtest_setup(self) -> None:
        self._record("start")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        crash, text = getattr(report.longrepr, "reprcrash", None), report.longreprtext
        if hasattr(report, "wasxfail") and report.skipped:
            outcome, summary = "xfailed", report.wasxfail
        elif isinstance(report.longrepr, tuple):
            outcome, summary = "skipped", report.longrepr[2].removeprefix("Skipped: ")
        else:
            # Whether passing is a failure depends on the other ranks too.
            outcome = "failed" if report.failed and not text.startswith("[XPASS(strict)]") else "passed"
            summary = (crash.message if crash else text).partition("\n")[0]
        self._record(report.when, outcome, summary, text, report.capstdout + report.capstderr)

    def _record(self, when: str, outcome: str = "", summary: str = "", text: str = "", output: str = "") -> None:
        record = {"when": when, "outcome": outcome, "summary": summary, "text": text, "output": output}
        with self.file.with_suffix(".jsonl").open("a") as file:
            file.write(json.dumps(record | {"time": time.time()}) + "\n")
