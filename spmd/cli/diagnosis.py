"""What `spmd doctor` looks at, and what it advises."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_info

from spmd.errors import Error
from spmd.launch import probe
from spmd.launch.environment import THREAD_VARIABLES, usable_cores
from spmd.launch.mpirun import NO_MPI, command, find_launcher
from spmd.report.text import counted, listed

# By what a launcher says of its version: its name, and the libraries that it starts. Any other is judged by the test.
LAUNCHERS = {
    r"Open MPI|OpenRTE": ("Open MPI", {"Open MPI"}),
    r"Intel\(R\) MPI": ("Intel MPI", {"Intel MPI", "MPICH", "MVAPICH"}),
    r"HYDRA": ("MPICH's Hydra", {"MPICH", "MVAPICH", "Intel MPI"}),
}
# The seconds in which a library or a launcher must tell its version.
PATIENCE = 30
OTHER_LAUNCHER = "Set SPMD_MPIRUN to the mpirun that came with the library; with Slurm, try srun --mpi=pmix or pmi2."


class Finding(NamedTuple):
    name: str
    text: str
    remedy: str = ""

    @property
    def ok(self) -> bool:
        return not self.remedy


def examine(ranks: int, seconds: float) -> Iterator[Finding]:
    version = importlib.metadata.version("spmd-planner")
    yield Finding("spmd", f"{version} on Python {platform.python_version()}, with NumPy {np.__version__}")
    yield _blas(ranks)
    answer = probe.ask([sys.executable, *probe.arguments("library")], PATIENCE)
    if not answer.reports:
        yield Finding("Library", answer.complaint, f"{NO_MPI} Planning and --virtual need no MPI.")
        return
    library = answer.reports[0]
    yield Finding("Library", f"{library['vendor']} {library['version']}, through mpi4py {library['mpi4py']}")
    try:
        launcher = find_launcher()
    except Error as error:
        yield Finding("Launcher", "not found", error.message)
        return
    said = probe.ask([launcher[0], "--version"], PATIENCE).output
    name, starts = next((known for sign, known in LAUNCHERS.items() if re.search(sign, said)), ("", set()))
    number = re.search(r"\d+(\.\d+)+", said)
    yield Finding("Launcher", shlex.join(launcher) + f" ({name} {number[0] if number else ''})" * bool(name))
    if not name:
        yield Finding("Match", "this launcher is of no known MPI, so only the test can tell")
    elif library["vendor"] in starts:
        yield Finding("Match", f"{name} starts {library['vendor']} ranks")
    else:
        yield Finding("Match", f"{name} does not start {library['vendor']} ranks", OTHER_LAUNCHER)
    yield _job(ranks, seconds)


def _blas(ranks: int) -> Finding:
    found = [x for x in threadpool_info() if x["user_api"] == "blas"]
    built_with = np.show_config("dicts")["Build Dependencies"].get("blas", {})
    if not found and not built_with.get("found"):
        return Finding("BLAS", "NumPy has none, so products are slow", "Run: pip install --force-reinstall numpy")
    names = ", ".join(f"{x['internal_api']} {x['version']} with {counted(x['num_threads'], 'thread')}" for x in found)
    cores, fixed = usable_cores(), [f"{x}={os.environ[x]}" for x in THREAD_VARIABLES if x in os.environ]
    shares = f"set by {', '.join(fixed)}" if fixed else f"{ranks} ranks here get {max(1, cores // ranks)} each"
    return Finding("BLAS", f"{names or built_with['name']}, on {counted(cores, 'core')}; {shares}")


def _job(ranks: int, seconds: float) -> Finding:
    line, environment = command(ranks, probe.arguments("sum"))
    answer = probe.ask(line, seconds, environment)
    reports = answer.reports
    if len(reports) > 1 and all(report["size"] == 1 for report in reports):
        return Finding("Test", f"{len(reports)} processes started, but each is alone in its job", OTHER_LAUNCHER)
    if answer.status is None:
        return Finding("Test", answer.output, "Check that the hosts resolve and reach each other, or raise --timeout.")
    if answer.status or [report["sum"] for report in reports] != [ranks * (ranks + 1) // 2] * ranks:
        cause = answer.complaint if answer.status else f"{len(reports)} of {ranks} ranks gave the right sum"
        return Finding("Test", cause, f"To see all its output, run: {shlex.join(line)}")
    hosts = listed(sorted({report["host"] for report in reports}), 4)
    return Finding("Test", f"{ranks} ranks on {hosts} agree on an all-reduce")
