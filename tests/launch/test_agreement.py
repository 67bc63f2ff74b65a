"""Ranks that start with different plans or data. Each is refused on every rank, so the job can go on."""

import numpy as np
import pytest

import spmd


@pytest.mark.spmd(mesh="x=2")
def test_different_plans_copies_and_calls_are_caught_before_any_data_moves(spmd_mesh, monkeypatch):
    x, w, rank = np.ones((4, 100)), np.ones(100), spmd.rank()

    def run(function, w=w, layout="x,_"):
        return spmd.plan(function, x, w, mesh=spmd_mesh, layouts={"x": layout})(x, w)

    table = np.arange(100.0) * (rank + 1)
    for function in (lambda x, w: x + rank, lambda x, w: x * table, lambda x, w: x * w if rank else x + w):
        with pytest.raises(spmd.Error, match=r"The ranks disagree; rank 0: a call of plan"):
            run(function)
    with pytest.raises(spmd.Error, match="The ranks disagree"):
        run(lambda x, w: x @ w, layout=["x,_", "_,x"][rank])
    with pytest.raises(spmd.Error, match="w differs between ranks 0 and 1"):
        run(lambda x, w: x @ w, np.roll(np.arange(100.0), rank))
    with pytest.raises(spmd.Error, match="The block differs between ranks 0 and 1"):
        spmd.from_local(table, spmd_mesh, "_")
    y = run(lambda x, w: x @ w)
    with pytest.raises(spmd.Error, match=r"rank 0: the all_gather of float64\[4\] .* at test_agreement.py"):
        np.asarray(y) if rank == 0 else run(lambda x, w: x.sum())
    assert np.asarray(run(lambda x, w: x @ w)).tolist() == [100] * 4

    monkeypatch.setenv("SPMD_DEBUG_NANS", "1")
    x[3, 0] = -1
    with np.errstate(all="ignore"), pytest.raises(spmd.Error, match=r"first made by .* at test_agreement.py"):
        run(lambda x, w: np.sqrt(x) @ w)


@pytest.mark.spmd(ranks=2)
def test_a_freed_communicator_takes_ours_with_it():
    from mpi4py import MPI

    def next_handle():
        handle = (comm := MPI.COMM_WORLD.Dup()).py2f()
        comm.Free()
        return handle

    handles = []
    for _ in range(20):
        comm = MPI.COMM_WORLD.Dup()
        assert float(spmd.plan(np.sum, np.ones(4), mesh="x=2", layouts={"a": "x"}, comm=comm)(np.ones(4))) == 4
        comm.Free()
        handles.append(next_handle())
    assert len({*handles}) < 10
