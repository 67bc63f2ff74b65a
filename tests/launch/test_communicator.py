from pathlib import Path

import pytest

from support import run_ranks, use_open_mpi


@pytest.mark.parametrize("vendor", ["MPICH", "Open MPI"])
def test_the_communicator_on_real_ranks(vendor, monkeypatch):
    if vendor == "Open MPI":
        use_open_mpi(monkeypatch)
    done = run_ranks(4, Path(__file__).with_name("communicator_cases.py"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed") == 11
    assert done.stdout.splitlines()[-1] == vendor
