"""Every call on MPI ranks gives the function's result for that call's own arguments, or is refused on all of them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import spmd

X = np.arange(1.0, 5)


def summing(mesh, comm=None):
    return spmd.plan(lambda x, w: (x * w).sum(), X, X, mesh=mesh, layouts={"x": "x"}, comm=comm)


def outcomes_of_threads(plans):
    start = threading.Barrier(len(plans))

    def work(thread):
        start.wait()
        found = []
        for k in range(50 * thread, 50 * thread + 50):
            try:
                found.append(float(plans[thread](X + k, X)) == ((X + k) * X).sum())
            except spmd.Error as error:
                found.append("a communicator of its own" in str(error) and "refused")
        return found

    with ThreadPoolExecutor(len(plans)) as pool:
        return [outcome for found in pool.map(work, range(len(plans))) for outcome in found]


@pytest.mark.spmd(mesh="x=2", timeout=120)
def test_threads_that_share_a_plan_get_their_own_results_or_are_refused(spmd_mesh):
    plan = summing(spmd_mesh)
    plan(X, X)
    outcomes = outcomes_of_threads([plan] * 4)
    assert len(outcomes) == 200 and all(outcomes)


@pytest.mark.spmd(mesh="x=2", timeout=120)
def test_threads_with_communicators_of_their_own_are_served(spmd_mesh):
    from mpi4py import MPI

    summing(spmd_mesh)(X, X)
    assert outcomes_of_threads([summing(spmd_mesh, MPI.COMM_WORLD.Dup()) for _ in range(4)]) == [True] * 200


def test_threads_on_virtual_ranks_are_served():
    assert outcomes_of_threads([summing("x=2")] * 4) == [True] * 200


@pytest.mark.spmd(mesh="x=2")
def test_plain_arguments_are_compared_at_every_call(spmd_mesh):
    large, rank = np.ones((512, 512)), spmd.rank()
    plan = spmd.plan(lambda x, w, h: x * w * h, large, large[0], 1.0, mesh=spmd_mesh, layouts={"x": "x,_"})
    one_off = np.where(np.arange(512) == 300, 1.0 + rank, 1)
    for name, args in {"x": (large + rank, large[0], 1.0), "w": (large, one_off, 1.0)}.items():
        assert np.asarray(plan(large, large[0], 2.0)).mean() == 2
        with pytest.raises(spmd.Error, match=f"{name} differs between ranks 0 and 1"):
            plan(*args)
    with pytest.raises(spmd.Error, match="h differs between ranks 0 and 1"):
        plan(large, large[0], 1.0 + rank)


@pytest.mark.spmd(mesh="x=2")
def test_a_save_of_copies_that_differ_is_refused(spmd_mesh, spmd_tmp_path):
    with pytest.raises(spmd.Error, match="w differs between ranks 0 and 1"):
        spmd.save(spmd_tmp_path, {"same": X, "w": X + spmd.rank()}, step=1, mesh=spmd_mesh)
    assert not [*spmd_tmp_path.glob("step-*")]
    assert spmd.save(spmd_tmp_path, {"w": X}, step=1, mesh=spmd_mesh).is_dir()


def mapped_bytes(path):
    """How much of the file this process has touched."""
    after_name = Path("/proc/self/smaps").read_text().partition(f" {path}\n")[2]
    return 1024 * int(after_name.partition("\nRss:")[2].split()[0])


@pytest.mark.spmd(mesh="x=2")
def test_a_rank_reads_its_block_of_a_mapped_file_and_a_sample(spmd_mesh, spmd_tmp_path):
    import mmap

    with (path := spmd_tmp_path / f"zeros-{spmd.rank()}").open("wb") as file:
        file.truncate(size := 1 << 28)
    x = np.memmap(path, np.float32, "r", shape=(1 << 14, 1 << 12))
    # The system would otherwise map much of what lies around each sample.
    x.base.madvise(mmap.MADV_RANDOM)
    assert float(spmd.plan(np.sum, x, mesh=spmd_mesh, layouts={"a": "x,_"})(x)) == 0
    assert 0.5 * size <= mapped_bytes(path) < 0.6 * size
