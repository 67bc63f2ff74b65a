"""Pipelines, context parallelism and recomputation give the step of one process, at the cost that they promise."""

from dataclasses import replace

import numpy as np
import pytest

import spmd
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import parse_mesh
from spmd.planner.memory import memories_of
from spmd.planner.program import Compute, walk
from spmd.rules.ops.attention import attention, visible_keys
from spmd.train.hub.weights import random_reader
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import Llama
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism, striped
from spmd.train.trainer import Trainer
from support import cli_json

TIED = GPT2(layers=3, hidden=12, heads=3, inner=20, vocab=37, max_seq=16)
UNTIED = Llama(layers=3, hidden=12, heads=4, kv_heads=2, inner=20, vocab=37, max_seq=16, frequencies=(1.0, 0.1))
LARGE = GPT2(layers=8, hidden=1024, heads=16, inner=4096, vocab=512, max_seq=1024)


def trainer_for(model, mesh, strategy=None, interleave=1, planning=None, **settings):
    step = TrainStep(model, 5, 7, **{"dtype": "float64", "keep_grads": True} | settings)
    parallel = parallelism(strategy, parse_mesh(mesh), interleave)
    return Trainer(step, parallel, random_reader(model, 0, step.master_dtype), **planning or {})


def batch_of(seed):
    ids, labels = np.random.default_rng(seed).integers(37, size=(2, 5, 7), dtype=np.int32)
    return {"ids": ids, "labels": labels}


@pytest.mark.parametrize(
    ("model", "mesh", "strategy", "settings"),
    [
        (TIED, "pp=2", None, {"micro_batches": 3, "dropout": 0.2}),
        (
            TIED,
            "tp=2,pp=2",
            "tp+sp",
            {"micro_batches": 5, "interleave": 2, "recompute": "selective", "flash": False, "dropout": 0.2},
        ),
        (UNTIED, "pp=3,dp=2", "zero", {"micro_batches": 1, "recompute": "full", "dtype": "float16"}),
        (UNTIED, "dp=2,pp=2,cp=2", "fsdp", {"micro_batches": 2, "recompute": "selective"}),
        (TIED, "cp=3,tp=2", "tp+sp", {"recompute": "alternate"}),
        (replace(TIED, layers=1), "pp=2,x=2", "auto", {"planning": {"auto": True, "time_limit": 0.1}}),
    ],
)
def test_a_step_matches_one_process(model, mesh, strategy, settings):
    trainer = trainer_for(model, mesh, strategy, **settings)
    for batch in map(batch_of, range(2)):
        before = trainer.snapshot()
        trainer.step(batch)
        assert trainer.check(before, batch) < (1e-2 if "dtype" in settings else 1e-10)


def test_padding_the_batch_and_the_sequences_changes_no_number():
    plain, padded = trainer_for(TIED, "dp=1"), trainer_for(TIED, "pp=2,cp=2", micro_batches=3)
    assert padded.definition.batch_shape == (3, 2, 8)
    assert padded.step(batch_of(0)) == pytest.approx(plain.step(batch_of(0)), rel=1e-12)


def test_under_1f1b_a_stage_holds_at_most_as_many_micro_batches_as_there_are_stages():
    trainer = trainer_for(TIED, "pp=3", micro_batches=5)
    trainer.step(batch_of(0))
    assert trainer.plan._lowered.executor.most_held == {0: 3, 1: 2, 2: 1}


def test_a_run_on_mpi_resumes_on_another_number_of_stages(tmp_path):
    def train(*more):
        return cli_json("train", "demo", "--seq", 16, "--micro-batches", 3, "--sample-tokens", 1, *more)

    first = train("--mesh", "pp=2", "--interleave", 2, "--steps", 2, "--check", "--save", tmp_path)
    second = train("--mesh", "pp=3", "--virtual", "--steps", 3, "--resume", tmp_path)
    assert first["check"]["ok"]
    assert first["losses"] + second["losses"] == pytest.approx(train("--steps", 3)["losses"], rel=1e-5)


def planned(mesh, strategy=None, model=LARGE, batch=64, stage_layers=None, **settings):
    parallel = parallelism(strategy, parse_mesh(mesh), stage_layers=stage_layers)
    return TrainStep(model, batch, 1024, dtype="bfloat16", **settings).plan(parallel, cluster="a100")


def test_only_the_stream_and_its_gradient_cross_in_each_micro_batch():
    plan = planned("pp=4", micro_batches=16, stage_layers="3,2,2,1")
    sends = [c for c in plan.collectives if c.kind == "send" and len(c.shape) > 1]
    assert [(c.shape, c.backward) for c in sends if c.count == 16] == [
        ((4, 1024, 1024), back) for back in [False] * 3 + [True] * 3
    ]
    assert [c.shape for c in sends if c.count == 1] == [(512, 1024)] * 2, "the tied table and its gradient"
    homes = [plan.layouts[f"state.first.transformer.h.{n}.mlp.c_fc.weight"].mesh.ranks[0] for n in range(8)]
    assert homes == [0, 0, 0, 1, 1, 2, 2, 3]


def test_a_plan_is_no_larger_for_more_micro_batches_or_ranks():
    model = replace(LARGE, layers=2)
    few = planned("pp=2,dp=2", model=model, batch=16, micro_batches=8)
    many = planned("pp=2,dp=4096", model=model, batch=2**25, micro_batches=2**13)
    assert len(many._lowered.timeline.events) == pytest.approx(len(few._lowered.timeline.events), rel=0.02)
    assert many.step_s / 2**13 == pytest.approx(few.step_s / 9, rel=0.2)


@pytest.mark.parametrize(
    ("strategy", "recompute", "per_token"),
    [
        ("tp", "none", 10 + 24 / 4 + 5 * 16 / 4),
        ("tp+sp", "none", (34 + 5 * 16) / 4),
        ("tp+sp", "selective", 34 / 4),
        ("tp", "full", 2),
    ],
)
def test_a_stage_keeps_the_activations_that_korthikanti_et_al_count(strategy, recompute, per_token):
    """Per token and hidden unit of a layer, with seq = hidden, 16 heads and 4 ranks."""
    settings = {"micro_batches": 64, "recompute": recompute, "flash": False, "dropout": 0.1}
    plan = planned("pp=3,tp=4", strategy, replace(LARGE, layers=4), stage_layers="1,2,1", **settings)
    _, middle, _ = memories_of(plan._lowered.program)
    assert middle.held["activations"].max() == pytest.approx(2 * 2 * per_token * 1024**2, rel=0.01)


@pytest.mark.parametrize(("seq", "ranks"), [(64, 2), (126, 2), (128, 4), (1023, 3), (8192, 16), (131072, 16)])
def test_stripes_balance_causal_work(seq, ranks):
    mesh = spmd.ProcessMesh(cp=ranks)
    layout = DistAttr(mesh, (striped(seq, "cp", mesh),))
    work = [(layout.block(rank).indices(0) + 1).sum() for rank in mesh.ranks]
    assert max(work) <= 1.05 * min(work)


def test_under_cp_attention_runs_on_each_ranks_own_queries():
    program = planned("cp=4", model=replace(LARGE, layers=1))._lowered.program
    (step,) = (step for step, _ in walk(program.steps) if isinstance(step, Compute) and step.op is attention)
    blocks = [program.slots[step.reads[0]].layout.block(rank) for rank in range(4)]
    work = [visible_keys(block, 1024, True).sum() for block in blocks]
    assert {block.shape for block in blocks} == {(64, 256, 16, 64)} and max(work) <= 1.05 * min(work)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: planned("pp=40", model=replace(LARGE, layers=1)), "chunks, not 40"),
        (lambda: planned("pp=2", stage_layers="3,3"), "gives 6 layers"),
        (lambda: planned("pp=2", stage_layers="3;5"), "like 3,4,4,3"),
        (lambda: planned("dp=2", stage_layers="4,4"), "such as pp=2"),
        (lambda: planned("pp=2", recompute="ful"), "Did you mean 'full'"),
        (lambda: planned("x=2", "pp+cp"), "an axis of their own"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(spmd.Error, match=message):
        mistake()


def test_dropout_draws_the_same_masks_on_any_mesh():
    plain, split = (trainer_for(TIED, mesh, micro_batches=2, dropout=0.3) for mesh in ("dp=1", "pp=2,cp=2"))
    assert split.step(batch_of(0)) == pytest.approx(plain.step(batch_of(0)), rel=1e-12)
