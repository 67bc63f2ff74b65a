"""The pytest plugin: a test marked `spmd` runs on MPI ranks. pytest loads this for every run, so it imports little."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from spmd.errors import Error
from spmd.launch.environment import TEST_FOLDER, TEST_ID, launch, launched_rank, running_mpi

if TYPE_CHECKING:
    from spmd.mesh.process_mesh import ProcessMesh

USAGE = 'Write @pytest.mark.spmd(mesh="dp=2,tp=2") or @pytest.mark.spmd(ranks=[2, 3]), and timeout=SECONDS if need be.'

# Being loaded by pytest is no use of spmd, so another project's `mpirun pytest` must behave as it would without it.
if (_exits := sys.modules.get("spmd.launch.exits")) and TEST_FOLDER not in os.environ and not running_mpi():
    _exits.stand_down()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("spmd_timeout", "seconds after which a test marked spmd is ended", default="60")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "spmd(mesh=, ranks=, timeout=): run the test on MPI ranks")
    if TEST_FOLDER in os.environ:
        from spmd.launch.pytest_rank import Rank

        config.pluginmanager.register(
            Rank(config, Path(os.environ.pop(TEST_FOLDER)), os.environ.pop(TEST_ID)), "spmd-rank"
        )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker("spmd"):
        try:
            meshes = _meshes(mark)
        except Error as error:
            raise pytest.Collector.CollectError(f"{metafunc.definition.nodeid}: {error.message}") from None
        if "spmd_mesh" not in metafunc.fixturenames:
            metafunc.fixturenames.append("spmd_mesh")
        metafunc.parametrize("spmd_mesh", meshes, ids=str)


def _meshes(mark: pytest.Mark) -> list[ProcessMesh]:
    from spmd.mesh.process_mesh import ProcessMesh, parse_mesh

    def listed(name: str) -> list[Any]:
        given = mark.kwargs.get(name, [])
        return list(given) if isinstance(given, list | tuple | range) else [given]

    meshes, counts, timeout = listed("mesh"), listed("ranks"), mark.kwargs.get("timeout", 1)
    is_right = all(isinstance(mesh, str | ProcessMesh) for mesh in meshes) and bool(meshes) != bool(counts)
    is_right &= isinstance(timeout, int | float) and timeout > 0
    if not is_right or mark.args or mark.kwargs.keys() - {"mesh", "ranks", "timeout"}:
        raise Error(f"Cannot read the mark. {USAGE}")
    return [parse_mesh(x) if isinstance(x, str) else x for x in meshes] or [ProcessMesh(x=count) for count in counts]


def _is_on_rank() -> bool:
    return launch() is not None or launched_rank() is not None


def _mesh_of(item: pytest.Item) -> ProcessMesh | None:
    if not item.get_closest_marker("spmd"):
        return None
    if (mesh := getattr(getattr(item, "callspec", None), "params", {}).get("spmd_mesh")) is None:
        pytest.fail("The mark spmd needs a test function or a plain class, not a unittest.TestCase.", pytrace=False)
    return mesh


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Function) -> None:
    if not (mesh := _mesh_of(item)):
        return
    if not _is_on_rank():
        # The ranks set up the fixtures.
        item.fixturenames = []
        return
    from spmd.launch.pytest_rank import join

    join(mesh)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not (mesh := _mesh_of(pyfuncitem)) or _is_on_rank():
        return None
    from spmd.launch.pytest_job import run_on_ranks

    marks = (mark.kwargs["timeout"] for mark in pyfuncitem.iter_markers("spmd") if "timeout" in mark.kwargs)
    run_on_ranks(pyfuncitem, mesh.size, float(next(marks, pyfuncitem.config.getini("spmd_timeout"))))
    return True


@pytest.fixture
def spmd_tmp_path(spmd_mesh: ProcessMesh, tmp_path: Path) -> Path:
    """An empty folder that the ranks of a test marked `spmd` share."""
    from spmd.launch.world import communicator_for

    return Path(communicator_for(spmd_mesh).announce(0, str(tmp_path)))
