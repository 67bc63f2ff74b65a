"""A user's own script under their own `mpirun`, in which one rank goes wrong."""

import re
from pathlib import Path

import pytest

from support import is_alive, run_ranks, use_open_mpi

START = """\
import os, signal, sys, time
import numpy as np, spmd
x, rank = np.arange(4.0), spmd.rank()
plan = spmd.plan(lambda x: (x.sum(), -x), x, mesh="x=2", layouts={"x": "x"})
def start():
    plan(x)
    print(os.getpid(), open("/proc/self/maps").read(), file=open(f"{__file__}.{rank}", "w"), flush=True)
    plan(x)
"""
LIMIT = "os.environ['SPMD_TIMEOUT'] = '0.5'"


def failure(tmp_path, *lines):
    """What the job says. The first of the lines is line 9."""
    (script := tmp_path / "job.py").write_text(START + "\n".join(lines))
    done = run_ranks(2, script, timeout=60)
    assert done.returncode != 0
    for notes in (path.read_text() for path in tmp_path.glob("job.py.*")):
        assert not is_alive(int(notes.split()[0]))
        assert not [path for path in re.findall(r"/dev/shm/\S+", notes) if Path(path).exists()]
    return done.stderr


def message(tmp_path, *lines):
    said = failure(tmp_path, *lines)
    assert said.count("spmd: ") == 1, said
    return said


@pytest.mark.parametrize(("before", "rank"), [("", 1), ("start()", 0)], ids=["before-mpi-starts", "while-one-waits"])
def test_an_exception_ends_the_job_with_its_traceback(tmp_path, before, rank):
    said = message(tmp_path, before, f"if rank == {rank}: raise KeyError('lost')", "plan(x)")
    assert f"rank {rank} failed" in said
    assert 'job.py", line 10' in said
    assert "KeyError: 'lost'" in said


def test_ranks_that_fail_alike_give_one_traceback(tmp_path):
    assert message(tmp_path, "start()", "1 / 0").count("ZeroDivisionError") == 1


def test_an_exit_is_named_with_the_call_that_it_skips(tmp_path):
    said = message(tmp_path, "start()", "if rank == 1: sys.exit(0)", "plan(x)")
    assert "rank 1: sys.exit(0) at job.py:10" in said
    assert re.search(r"rank 0: a call of plan .* at job.py:11", said)


def test_an_exit_with_a_failure_ends_a_rank_that_is_busy(tmp_path):
    said = message(tmp_path, "if rank == 0: sys.exit('no data')", "time.sleep(100)")
    assert "rank 0 called sys.exit('no data') at job.py:9" in said


def test_a_rank_that_leaves_before_mpi_starts_is_missed(tmp_path):
    assert "rank 1 has left" in message(tmp_path, "if rank == 0: plan(x)")


def test_a_caught_exit_a_failing_child_and_an_exit_that_all_ranks_share_are_no_faults(tmp_path):
    said = failure(
        tmp_path,
        "import subprocess; start()",
        "try: sys.exit(rank)",
        "except SystemExit as error: assert error.code == rank",
        "assert subprocess.run([sys.executable, '-c', 'import spmd; 1 / 0'], close_fds=False).returncode == 1",
        "plan(x); print('all is well', file=sys.stderr); sys.exit(4)",
    )
    assert (said.count("spmd: "), said.count("all is well")) == (0, 2)


@pytest.mark.parametrize("vendor", ["MPICH", "Open MPI"])
def test_a_killed_rank_leaves_nothing_behind(tmp_path, vendor, monkeypatch):
    if vendor == "Open MPI":
        use_open_mpi(monkeypatch)
    failure(tmp_path, "start()", "if rank == 1: os.kill(os.getpid(), signal.SIGKILL)", "plan(x)")
    assert len(list(tmp_path.glob("job.py.*"))) == 2


def test_a_stall_names_the_collective_and_where_the_slow_rank_is(tmp_path):
    said = message(tmp_path, "start()", LIMIT, "if rank == 1: time.sleep(100)", "plan(x)")
    assert re.search(r"rank 0 has waited 0.5 s .* all_reduce over x of job.py:4\) at job.py:12", said)
    assert "rank 1: busy at job.py:11" in said


def test_a_rank_that_is_stopped_within_a_plan(tmp_path):
    said = message(
        tmp_path,
        "@spmd.op('n -> n')",
        "def halt(x): return (rank == 1 and x[0] == -1 and os.kill(os.getpid(), signal.SIGSTOP)) or x",
        "halting = spmd.plan(lambda x: halt(x).max(), x, mesh='x=2', layouts={'x': 'x'}, fuse=False)",
        f"start(); halting(x); {LIMIT}",
        "halting(-np.ones(4))",
    )
    assert "rank 0 has waited 0.5 s in all_reduce over x of job.py:11, called at job.py:13" in said
    assert "rank 1: no answer" in said


def test_ranks_with_different_versions_are_caught(tmp_path):
    said = message(tmp_path, "if rank == 1: np.__version__ = '2.0.0'", "plan(x)")
    assert re.search(r"rank 1: spmd \S+ with NumPy 2.0.0", said)
