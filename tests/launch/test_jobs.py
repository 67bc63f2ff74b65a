import numpy as np
import pytest

import spmd
from spmd.launch.environment import THREAD_VARIABLES, usable_cores
from support import ROOT, run_ranks

START = """
import numpy as np, spmd
x = np.arange(4.0)
plan = spmd.plan(lambda x: x.sum(), x, mesh="x=2", layouts={"x": "x"})
"""


def job(tmp_path, text, ranks=2):
    (script := tmp_path / "job.py").write_text(START + text)
    return run_ranks(ranks, script, timeout=30)


@pytest.mark.spmd(mesh="x=2")
def test_every_rank_reads_the_whole_sum(spmd_mesh):
    x = np.arange(4.0)
    assert float(spmd.plan(np.sum, x, mesh=spmd_mesh, layouts={"a": "x"})(x)) == 6


def test_a_mesh_that_does_not_match_the_job_names_the_users_line(tmp_path):
    done = job(tmp_path, "plan(x)", ranks=3)
    assert done.returncode != 0
    assert "job.py:5: ProcessMesh(x=2) has 2 ranks, but the job has 3. Start it with mpirun -n 2" in done.stderr


def test_ranks_share_the_cores_under_the_users_own_launcher(tmp_path, monkeypatch):
    unset = f"import os\nfor name in {THREAD_VARIABLES}: os.environ.pop(name, None)\n"
    report = "plan(x)\nimport threadpoolctl\nprint(f'{threadpoolctl.threadpool_info()[0][\"num_threads\"]};', end='')"
    (script := tmp_path / "job.py").write_text(unset + START + report)
    assert run_ranks(2, script).stdout == f"{max(1, usable_cores() // 2)};" * 2


def test_the_check_catches_arguments_that_come_to_differ_between_ranks(tmp_path):
    done = job(tmp_path, "plan(x)\nplan.check(x + spmd.rank())")
    assert done.returncode != 0
    assert "x differs between ranks 0 and 1" in done.stderr


def test_the_users_own_training_loop():
    done = run_ranks(2, ROOT / "examples" / "train_loop.py")
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(losses) == 4
    assert losses[-1] < losses[0] / 4
