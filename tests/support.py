"""Helpers that several test files share."""

import json
import subprocess
import sys
from pathlib import Path

from spmd.launch.mpirun import command

ROOT = Path(__file__).parent.parent
TIMEOUT = 300


def kinds(plan):
    return [collective.kind for collective in plan.collectives]


def run_cli(*args, cwd=ROOT):
    line = [sys.executable, "-P", "-m", "spmd", *map(str, args)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT)


def cli_json(*args, status=0):
    done = run_cli(*args, "--json")
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def run_ranks(count, *python_args, timeout=TIMEOUT):
    """Runs Python on real MPI ranks."""
    line, environment = command(count, [str(arg) for arg in python_args])
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()
            raise
    return subprocess.CompletedProcess(line, job.returncode, stdout, stderr)
