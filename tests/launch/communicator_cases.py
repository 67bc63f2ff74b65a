"""Runs on four MPI ranks; `test_communicator.py` starts it under each MPI library."""

import sys
import time
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
from mpi4py import MPI

import spmd
from spmd.launch import communicator as mpi
from spmd.launch.world import communicator_for
from spmd.mesh.notation import parse_layout
from spmd.runtime import collectives as moves
from spmd.runtime.arrays import reshard_blocks

sys.path.append(str(Path(__file__).parent.parent))
from reshard_cases import assert_right, random_case, run_case

RANK, LINE = MPI.COMM_WORLD.rank, spmd.ProcessMesh(x=4)
COMMUNICATOR = communicator_for(LINE)


def seeded_reshards():
    for seed in range(160):
        whole, source, target = random_case(seed, ranks=4, across=seed >= 100)
        assert_right(whole, target, run_case(whole, source, target, COMMUNICATOR), COMMUNICATOR)


def gathered(block, layout):
    return np.asarray(spmd.from_local(block, LINE, layout))


def strided_blocks():
    a = np.arange(48.0).reshape(6, 8)
    for view in (lambda x: x[:, ::2], lambda x: x.T, np.asfortranarray, lambda x: x[::-1]):
        blocks = [np.ascontiguousarray(view(a + rank)) for rank in range(4)]
        np.testing.assert_array_equal(gathered(view(a + RANK), "x,_"), np.concatenate(blocks))
        np.testing.assert_array_equal(gathered(view(a + RANK), "_,x"), np.concatenate(blocks, 1))
        np.testing.assert_array_equal(gathered(view(a + RANK), "_,_/sum:x"), sum(blocks))


def dtypes():
    for size in (3, 40_000):
        for dtype in (np.float16, ml_dtypes.bfloat16, np.int8, np.uint16, np.int32, np.int64, np.complex64):
            total = gathered(np.full(size, RANK + 1, dtype), "_/sum:x")
            assert total.dtype == dtype and (total == 10).all()
        # Added one at a time in half precision, each 1 would be rounded away.
        for dtype, large in ((np.float16, 2048), (ml_dtypes.bfloat16, 256)):
            assert (gathered(np.full(size, [large, 1, 1, 0][RANK], dtype), "_/sum:x") == large + 2).all()
        assert gathered(np.full(size, RANK == 2), "_/max:x").all()
        assert not gathered(np.full(size, RANK != 2), "_/min:x").any()
        assert np.isnan(gathered(np.full(size, np.nan if RANK == 1 else 1.0), "_/max:x")).all()


def pairs_agree_bit_for_bit():
    square, is_odd = spmd.ProcessMesh(x=2, y=2), RANK % 2
    nan = np.array([0x7FC00001 + is_odd], np.uint32).view(np.float32)[0]
    for size in (3, 300_000):
        for reduction, own in (("max", [0.0, -0.0][is_odd]), ("sum", nan)):
            part = spmd.from_local(np.full(size, own, np.float32), square, f"_/{reduction}:y")
            assert len({*MPI.COMM_WORLD.allgather(np.asarray(part).tobytes())}) == 1


def buckets_of_many_arrays():
    rng = np.random.default_rng(0)
    for mesh, axis in (("x=2,y=2", "y"), ("x=4", "x")):
        for dtype in (np.float32, np.float64, np.int32):
            xs = [(rng.normal(size=(8, size)) * 9).round().astype(dtype) for size in range(1, 3000, 250)]
            for layout in ("_", axis):
                layouts = {"layouts": {"xs": f"{axis},_"}, "out_layouts": [layout] * len(xs)}
                plan = spmd.plan(lambda xs: [x.sum(0) for x in xs], xs, mesh=mesh, **layouts)
                for found, x in zip(plan(xs), xs):
                    np.testing.assert_array_equal(found, x.sum(0))


def waiting_leaves_the_core_free():
    x = np.ones((8, 50_000))
    plan = spmd.plan(lambda x: x.sum(0), x, mesh="x=4", layouts={"x": "x,_"})
    plan(x)
    plan._watch = lambda step, *_: time.sleep(1) if RANK == 0 and step is plan._lowered.program.steps[0] else None
    start, used = time.monotonic(), time.process_time()
    plan(x)
    assert time.process_time() - used < (time.monotonic() - start) / 3


def bounded_buffers():
    shape = (2048, 4096)
    for source, target in (("x,_", "_,x"), ("_,x", "_,_"), ("_,_/sum:x", "_,x"), ("_,_/sum:x", "_,_")):
        source, target = parse_layout(source, LINE, shape), parse_layout(target, LINE, shape)
        blocks = {RANK: np.ones(source.block(RANK).shape)}
        tracemalloc.start()
        result = reshard_blocks(blocks, source, target, np.dtype(float), COMMUNICATOR)[RANK]
        assert tracemalloc.get_traced_memory()[1] < result.nbytes + 2 * mpi.BYTES_IN_FLIGHT
        tracemalloc.stop()
        assert (result == (4 if source.partial else 1)).all()


def a_message_of_over_two_gibibytes():
    size = 2**31 + 8
    source, target = (parse_layout("_", spmd.ProcessMesh([rank], x=1), (size,)) for rank in (0, 3))
    blocks = {0: np.zeros(size, np.uint8)} if RANK == 0 else {}
    for block in blocks.values():
        block[[0, 2**31 - 1, 2**31, -1]] = 1, 2, 3, 4
    for block in reshard_blocks(blocks, source, target, np.dtype(np.uint8), COMMUNICATOR).values():
        assert block[[0, 2**31 - 1, 2**31, -1]].tolist() == [1, 2, 3, 4] and np.count_nonzero(block) == 4


def many_small_chunks():
    moves.CHUNK_BYTES, mpi.BYTES_IN_FLIGHT, mpi.SMALL_MESSAGE = 64, 4096, 24
    seeded_reshards()


def some_ranks_share_no_memory():
    mailboxes = COMMUNICATOR._window.mailboxes
    COMMUNICATOR._window.mailboxes = {rank: mailbox for rank, mailbox in mailboxes.items() if rank // 2 == RANK // 2}
    seeded_reshards()


def the_users_communicator():
    half = MPI.COMM_WORLD.Split(RANK // 2)
    x = np.arange(6.0) * (RANK // 2 + 1)
    plan = spmd.plan(np.sum, x, mesh="x=2", layouts={"a": "x"}, comm=half)
    assert float(plan(x)) == x.sum()


CASES = seeded_reshards, strided_blocks, dtypes, bounded_buffers, the_users_communicator
CASES += pairs_agree_bit_for_bit, buckets_of_many_arrays, waiting_leaves_the_core_free
for case in (*CASES, a_message_of_over_two_gibibytes, many_small_chunks, some_ranks_share_no_memory):
    case()
    MPI.COMM_WORLD.Barrier()
    if RANK == 0:
        print("passed", case.__name__, flush=True)
if RANK == 0:
    print(MPI.get_vendor()[0])
