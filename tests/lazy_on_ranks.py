"""Sharded arrays on three MPI ranks, which may differ in their garbage collectors, their data and their faults."""

import gc
import sys
from pathlib import Path

import lazy_programs
import numpy as np
import pytest

import spmd

MESH, rank = "x=3", spmd.rank()
for name in lazy_programs.PROGRAMS:
    lazy_programs.check(name, MESH)

gc.disable()
x = spmd.zeros((9, 2), mesh=MESH)
for step in range(9):
    cycle = [x * 3, x[step] + 1]
    cycle.append(cycle)
    x = cycle[0] / 3 + 1
    del cycle
    if rank == step % 3:
        gc.collect()
assert x.sum() == 9 * 18

before = x + 0
if rank == 1:
    x.local[:] = 0
assert ((x + 0).sum(), before.sum()) == (9 * 12, 9 * 18)

with pytest.raises(np.linalg.LinAlgError, match=r"lazy_on_ranks\.py:.*Singular"):
    np.linalg.inv(x[..., None] * np.eye(2))
with pytest.raises(IndexError, match="out of bounds"):
    x[spmd.arange(2, 11, mesh=MESH)]
with pytest.raises(spmd.Error, match="differs between the ranks"):
    spmd.asarray(np.full(6, rank), MESH)
for own in (float(rank), np.full(2, rank)):
    with pytest.raises(spmd.Error, match="differs between the ranks"):
        (x + own).sum()
with pytest.raises(spmd.Error, match="different ops"):
    (np.sin(x) if rank else np.cos(x)).sum()

uneven = spmd.from_local(np.full(3 * rank, rank), MESH, "x")
np.save(path := Path(sys.argv[1], "x.npy"), uneven)
assert np.load(path).tolist() == spmd.load_npy(path, MESH).tolist() == [1] * 3 + [2] * 6
