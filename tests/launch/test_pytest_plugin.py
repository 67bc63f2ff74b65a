"""The plugin as a user meets it: plain `pytest`, in a project of their own."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support import TIMEOUT

CONFTEST = """
import os, pytest

def pytest_addoption(parser):
    parser.addoption("--scale", type=float)

@pytest.fixture
def scale(request):
    assert "PMI_RANK" in os.environ, "fixtures belong to the ranks"
    return request.config.getoption("--scale")
"""
TESTS = """
import os, time
import numpy as np, pytest, spmd

def total(mesh, x):
    return float(spmd.plan(np.sum, x, mesh=mesh, layouts={"a": "x"})(x))

@pytest.mark.spmd(ranks=[1, 2])
def test_sum(spmd_mesh, scale):
    assert total(spmd_mesh, scale * np.arange(4.0)) == 12

@pytest.mark.spmd(mesh="x=2")
def test_fails(spmd_mesh):
    print("said by", spmd.rank())
    assert [spmd.rank()] == [0]
    total(spmd_mesh, np.ones(2))

@pytest.mark.spmd(ranks=2, timeout=1)
def test_hangs():
    if spmd.rank() == 1:
        time.sleep(1000)

@pytest.mark.spmd(ranks=2)
def test_dies():
    if spmd.rank() == 1:
        os.kill(os.getpid(), 9)

@pytest.mark.skip
@pytest.mark.spmd(ranks=100_000)
def test_skipped():
    pass
"""


def run_pytest(folder, *args):
    line = [sys.executable, "-m", "pytest", *args]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each test's failure or reason to skip, or None if it passed."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_mine.py").write_text(TESTS)
    done = run_pytest(folder, "--scale=2", "--junitxml=out.xml", "--strict-markers")
    assert "3 failed, 2 passed, 1 skipped" in done.stdout, done.stdout
    found = ElementTree.parse(folder / "out.xml").iter("testcase")
    return {case.get("name"): case[0].text if len(case) else None for case in found} | {"output": done.stdout}


def test_a_list_of_counts_gives_a_test_for_each(cases):
    assert (cases["test_sum[x=1]"], cases["test_sum[x=2]"]) == (None, None)


def test_a_failure_shows_the_failing_ranks_assertion_and_output(cases):
    assert "Rank 1 of 2 failed: assert [1] == [0]" in cases["test_fails[x=2]"]
    assert "assert [spmd.rank()] == [0]" in cases["test_fails[x=2]"]
    assert "said by 1" in cases["output"]


def test_a_hanging_test_ends_and_shows_where_it_was(cases):
    assert "did not end within 1 s" in cases["test_hangs[x=2]"]
    assert "Rank 1 was at" in cases["test_hangs[x=2]"]
    assert "time.sleep(1000)" in cases["test_hangs[x=2]"]


def test_a_rank_that_dies_is_named(cases):
    assert "Rank 1 was killed by SIGKILL" in cases["test_dies[x=2]"]


def test_a_wrong_mark_is_refused_and_a_run_without_marks_loads_nothing(tmp_path):
    (tmp_path / "test_wrong.py").write_text("import pytest\n@pytest.mark.spmd(rank=2)\ndef test_it(): pass")
    (tmp_path / "test_plain.py").write_text(
        "import sys\ndef test_it(): assert not {'numpy', 'mpi4py', 'spmd.launch.exits'} & sys.modules.keys()"
    )
    assert "Write @pytest.mark.spmd(" in run_pytest(tmp_path, "test_wrong.py").stdout
    assert run_pytest(tmp_path, "test_plain.py").returncode == 0
