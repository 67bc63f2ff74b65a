"""On MPI ranks, each stage holds what the plan predicts."""

import gc
import tracemalloc

import numpy as np
import pytest

import spmd
from spmd.planner.memory import memories_of
from spmd.train.hub.weights import random_reader
from spmd.train.models.gpt2 import GPT2
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer

DEEP, WIDE = GPT2(4, 128, 4, 512, 1024, 128), GPT2(2, 256, 4, 1024, 8192, 64)


def held_over_predicted(model, batch, interleave=1, recompute="none"):
    step = TrainStep(model, batch, model.max_seq, micro_batches=4, recompute=recompute)
    parallel = parallelism("pp", spmd.ProcessMesh(pp=2), interleave)
    trainer = Trainer(step, parallel, random_reader(model, 0, step.master_dtype))
    tokens = dict.fromkeys(("ids", "labels"), np.zeros((batch, model.max_seq), np.int32))
    tracemalloc.start()
    for _ in range(3):
        trainer.step(tokens)
    gc.collect()
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    kept = sum(trace.size for trace in arrays.traces)
    del arrays
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    trainer.step(tokens)
    passing = tracemalloc.get_traced_memory()[1] - before
    tracemalloc.stop()
    memory = [*memories_of(trainer.plan._lowered.program)][spmd.rank()]
    return (memory.peak_by_kind["arguments"] + kept + passing) / memory.peak_bytes


@pytest.mark.spmd(mesh="pp=2", timeout=120)
def test_the_peak_of_each_stage_is_within_5_percent_of_the_prediction(spmd_mesh):
    for case in (DEEP, 16), (DEEP, 16, 2), (WIDE, 4), (DEEP, 16, 1, "full"):
        assert held_over_predicted(*case) == pytest.approx(1, abs=0.05), case
