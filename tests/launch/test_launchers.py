"""Which processes are ranks, and what they assume of their host."""

import os
import subprocess
import sys

import pytest

from spmd.launch.environment import THREAD_VARIABLES
from spmd.launch.mpirun import command
from support import TIMEOUT, run_ranks

SUM = """
import numpy as np, spmd
y = spmd.plan(np.sum, x := np.arange(4.0), mesh="x=2", layouts={"a": "x"})(x)
print(f"{spmd.rank()}:{len(y.blocks)}:{float(y)};", end="")
"""
VIRTUAL, ON_RANKS = ["0:2:6.0"], ["0:1:6.0", "1:1:6.0"]
PTY_STEP = {"SLURM_PTY_PORT": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}


def printed(line, environment, **options):
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert done.returncode == 0, done.stderr
    return sorted(done.stdout.split(";")[:-1])


@pytest.mark.parametrize(
    "inherited", [{"PMI_RANK": "0", "PMI_SIZE": "4"}, {"PMIX_RANK": "0"}, {}], ids=["pmi2", "pmix", "none"]
)
def test_what_is_typed_in_the_shell_of_srun_is_no_rank_and_may_start_ranks(inherited):
    environment = os.environ | PTY_STEP | inherited | {"SUM": SUM, "PYTHON": sys.executable}
    assert printed(["sh"], environment, input='"$PYTHON" -W error -c "$SUM"; exit $?') == VIRTUAL
    typed = '"$PYTHON" -P -m spmd train demo --mesh dp=2 --steps 1 >&2 && echo "trained;"'
    assert printed(["sh"], environment, input=typed) == ["trained"]


def test_a_job_of_one_process_runs_its_mesh_on_virtual_ranks():
    assert printed(*command(1, ["-c", SUM])) == VIRTUAL


def test_mpichs_ranks_may_be_joined_through_a_port():
    (launcher, *rest), environment = command(2, ["-c", SUM])
    assert printed([launcher, "-hosts", "127.0.0.1", "-pmi-port", *rest], environment) == ON_RANKS


def test_a_ranks_child_is_no_rank():
    parent = f"import spmd, subprocess, sys\nsubprocess.run([sys.executable, '-c', {SUM!r}], check=True)"
    assert printed(*command(2, ["-c", parent])) == VIRTUAL * 2


def test_threads_are_counted_from_the_cpu_set_and_not_from_the_host():
    program = f"""
import os
for name in {THREAD_VARIABLES}: os.environ.pop(name, None)
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
os.cpu_count = lambda: 64
{SUM}
import threadpoolctl
assert threadpoolctl.threadpool_info()[0]["num_threads"] == 1
"""
    done = run_ranks(2, "-c", program)
    assert done.returncode == 0, done.stderr


def test_virtual_ranks_need_no_module_that_only_unix_has():
    without = "import sys\nsys.modules.update(dict.fromkeys(['resource', 'fcntl', 'pwd', 'termios']))"
    assert printed([sys.executable, "-c", without + SUM], None) == VIRTUAL
