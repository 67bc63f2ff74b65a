from pathlib import Path

import pytest

from support import ROOT, run_ranks

# The wheels of the two MPI libraries have files of the same names, so `make test` installs this one apart.
OPEN_MPI = ROOT / ".venv" / "openmpi"


@pytest.mark.parametrize("vendor", ["MPICH", "Open MPI"])
def test_the_transport_on_real_ranks(vendor, monkeypatch):
    if vendor == "Open MPI":
        assert OPEN_MPI.is_dir(), "run the tests with `make test`, which installs Open MPI"
        monkeypatch.setenv("SPMD_MPIRUN", str(OPEN_MPI / "bin" / "mpirun"))
        monkeypatch.setenv("MPI4PY_LIBMPI", str(next((OPEN_MPI / "lib").glob("libmpi*.40*"))))
    done = run_ranks(4, Path(__file__).with_name("transport_cases.py"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed") == 7
    assert done.stdout.splitlines()[-1] == vendor
