"""Layers that are planned as one scan give the plan and the numbers of layers that are traced one by one."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from spmd.mesh.process_mesh import parse_mesh
from spmd.planner.program import Repeat
from spmd.train import step as steps
from spmd.train.hub.weights import random_reader
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import Llama
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer

TIED = GPT2(layers=4, hidden=12, heads=3, inner=20, vocab=37, max_seq=16)
UNTIED = Llama(layers=5, hidden=16, heads=4, kv_heads=2, inner=20, vocab=37, max_seq=16, frequencies=(1.0, 0.1))
LARGE = replace(UNTIED, layers=6, hidden=1024, heads=256, kv_heads=8, inner=4096, vocab=8192, max_seq=2048)


def scans(plan):
    return [step.layers for step in plan._shown.program.steps if isinstance(step, Repeat)]


def both_ways(monkeypatch, make):
    scanned = make()
    monkeypatch.setattr(steps, "FEWEST_SCANNED", 1000)
    return scanned, make()


@pytest.mark.parametrize(
    ("model", "mesh", "strategy", "settings"),
    [
        (TIED, "dp=2,tp=2", "fsdp+tp+sp", {"dropout": 0.2, "flash": False}),
        (UNTIED, "zero=2,cp=2", None, {"recompute": "full"}),
        (TIED, "x=2", "auto", {"dropout": 0.1, "recompute": "selective"}),
        (TIED, "dp=2", "fsdp", {"micro_batches": 2, "dropout": 0.1}),
        (TIED, "pp=2,x=2", "auto", {"micro_batches": 2, "dropout": 0.1}),
    ],
)
def test_the_steps_are_the_same(monkeypatch, model, mesh, strategy, settings):
    ids, labels = np.random.default_rng(0).integers(37, size=(2, 4, 8), dtype=np.int32)

    def trained():
        step, parallel = TrainStep(model, 4, 8, dtype="float64", **settings), parallelism(strategy, parse_mesh(mesh))
        trainer = Trainer(step, parallel, random_reader(model, 0, step.master_dtype), auto=parallel.auto)
        results = [trainer.step({"ids": ids, "labels": labels}) for _ in range(3)]
        return bool(trainer.plan._source.traced.graph.layered), results

    (is_scanned, found), (other_is, wanted) = both_ways(monkeypatch, trained)
    assert is_scanned and not other_is
    np.testing.assert_allclose(found, wanted, rtol=1e-10)


@pytest.mark.parametrize(
    ("mesh", "strategy", "recompute"),
    [("dp=8", "dp", "none"), ("dp=4,tp=2", "fsdp+tp+sp", "selective"), ("zero=4,cp=2", None, "full")],
)
def test_the_figures_are_the_same(monkeypatch, mesh, strategy, recompute):
    step, parallel = (
        TrainStep(LARGE, 8, 2048, dtype="bfloat16", recompute=recompute),
        parallelism(strategy, parse_mesh(mesh)),
    )
    scanned, flat = both_ways(monkeypatch, lambda: step.plan(parallel, cluster="h100"))
    assert scans(scanned) and scanned.bytes_received == flat.bytes_received
    assert scanned.peak_bytes == pytest.approx(flat.peak_bytes, rel=1e-3)
    assert scanned.objective_s == pytest.approx(scanned._lowered.chosen.objective, rel=1e-3)
    # One call updates all the layers that are written out, and their weights are gathered only after it.
    assert scanned.step_s == pytest.approx(scanned._lowered.timeline.seconds, rel=0.03)


@pytest.mark.parametrize(
    ("mesh", "strategy", "recompute"),
    [("dp=4,tp=2", "fsdp+tp+sp", "none"), ("pp=2,dp=2,cp=2", "zero", "selective"), ("pp=3,tp=2", "tp", "full")],
)
def test_with_micro_batches_the_collectives_are_the_same(monkeypatch, mesh, strategy, recompute):
    model = GPT2(6, 1024, 16, 4096, 8192, 2048) if recompute == "full" else LARGE
    step = TrainStep(model, 16, 2048, dtype="bfloat16", micro_batches=4, recompute=recompute, dropout=0.1)
    plans = both_ways(monkeypatch, lambda: step.plan(parallelism(strategy, parse_mesh(mesh)), cluster="h100"))
    scanned, flat = (Counter((c.kind, c.axes, c.bytes, c.count) for c in x.collectives if c.bytes > 4) for x in plans)
    assert scanned == flat and plans[0].layouts == plans[1].layouts
    assert plans[0].peak_bytes == pytest.approx(plans[1].peak_bytes, rel=1e-3)
    # The scan adds up the gradients' norm layer by layer, which can start earlier.
    assert 0.98 * plans[1].step_s < plans[0].step_s <= 1.001 * plans[1].step_s


def test_a_plan_is_no_larger_for_more_layers():
    parallel = parallelism("fsdp+tp", parse_mesh("dp=2,tp=2"))
    few, many = (TrainStep(replace(LARGE, layers=n), 8, 64).plan(parallel)._shown.program for n in (3, 3000))
    assert len(few.slots) == len(many.slots)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_under_a_cap_some_layers_are_leaner_than_others(micro_batches):
    model, parallel = replace(TIED, layers=8, hidden=48, inner=192), parallelism("auto", parse_mesh("x=2"))
    step = TrainStep(model, 32, 16, dtype="float64", keep_grads=True, micro_batches=micro_batches)
    cap = int(0.8 * step.plan(parallel, auto=True).peak_bytes)
    trainer = Trainer(step, parallel, random_reader(model, 0, step.master_dtype), auto=True, memory=cap)
    assert len({*scans(trainer.plan)}) == 2 or micro_batches > 1
    assert trainer.plan.peak_bytes <= cap
    batch = dict(zip(("ids", "labels"), np.random.default_rng(0).integers(37, size=(2, 32, 16), dtype=np.int32)))
    before = trainer.snapshot()
    trainer.step(batch)
    assert trainer.check(before, batch) < 1e-10


def test_the_trace_has_the_bars_of_every_layer(tmp_path):
    parallel = parallelism("fsdp+tp+sp", parse_mesh("dp=8,tp=2"))
    plan = TrainStep(replace(LARGE, layers=20), 8, 2048, dtype="bfloat16").plan(parallel, cluster="h100")
    plan.write_trace(tmp_path / "trace.json")
    bars = [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    counts = Counter(x["args"]["collective"] for x in bars if "collective" in x["args"])
    assert 20 in counts.values() and all(plan.collectives[number].count == n for number, n in counts.items())
    assert max(x["ts"] + x["dur"] for x in bars) == pytest.approx(1e6 * plan.step_s, rel=0.01)


def test_the_norm_of_all_layers_is_reduced_once():
    plan = TrainStep(TIED, 4, 8).plan(parallelism("tp", parse_mesh("tp=2")))
    assert sum(c.count for c in plan.collectives if c.shape == (1,)) == 1
