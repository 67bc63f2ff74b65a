"""Asks MPI about itself. It runs in processes of its own, since a broken MPI may crash or hang."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MARK = "spmd-probe "
GRACE_SECONDS = 3


class Answer(NamedTuple):
    """`status` is None if the command ran out of time."""

    status: int | None
    output: str

    @property
    def reports(self) -> list[dict[str, Any]]:
        """What each process said. A launcher may put two on one line."""
        return [json.JSONDecoder().raw_decode(part)[0] for part in self.output.split(MARK)[1:]]

    @property
    def complaint(self) -> str:
        """Python's last error, or else the first words of whatever failed."""
        lines = [line.strip() for line in self.output.splitlines() if line.strip("-= \t") and MARK not in line]
        return next((x for x in reversed(lines) if "Error: " in x), " ".join(lines[:2]) or f"status {self.status}")


def arguments(task: str) -> list[str]:
    """Python's arguments for a task: "library" names the MPI, and "sum" adds up the ranks of a job."""
    return ["-P", "-m", "spmd.launch.probe", task]


def ask(line: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None) -> Answer:
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        process = subprocess.Popen(line, env=environment, text=True, errors="replace", **pipes)
    except OSError as error:
        return Answer(127, f"{line[0]}: {error.strerror}")
    try:
        output = process.communicate(timeout=seconds)[0]
        return Answer(process.returncode, output)
    except subprocess.TimeoutExpired:
        # A launcher that is asked to end takes its ranks along; one that is killed cannot.
        process.terminate()
        try:
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
        return Answer(None, f"no answer within {seconds:g} s")


def _report(task: str) -> dict[str, Any]:
    import mpi4py

    mpi4py.rc.initialize = task != "library"
    from mpi4py import MPI

    if task == "library":
        vendor, version = MPI.get_vendor()
        return {"vendor": vendor, "version": ".".join(map(str, version)), "mpi4py": mpi4py.__version__}
    world = MPI.COMM_WORLD
    return {"size": world.size, "sum": world.allreduce(world.rank + 1), "host": MPI.Get_processor_name()}


if __name__ == "__main__":
    os.write(1, f"{MARK}{json.dumps(_report(sys.argv[1]))}\n".encode())
