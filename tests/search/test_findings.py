"""What the search finds with no hints, and that its plans run."""

import itertools
import os
import re
import runpy
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import spmd
from spmd.planner.program import Compute, Move
from spmd.planner.search import model, network
from spmd.train.defaults import PRESETS
from spmd.train.hub.sources import ARCHITECTURES, find_model
from spmd.train.model import Config
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from support import ROOT, cli_json, kinds, slow

LAYER = "model.layers.1"


def llama(preset, layers):
    return ARCHITECTURES["llama"](Config({**PRESETS[preset], "num_hidden_layers": layers}, preset))


def planned(model, mesh, batch, seq, strategy="auto", **planning):
    step = TrainStep(model, batch, seq, dtype="bfloat16")
    return step.plan(
        parallelism(strategy, spmd.ProcessMesh(**mesh)), auto=strategy == "auto", cluster="h100", **planning
    )


def assert_no_named_strategy_is_faster(plan, strategies, *setting, cap=80e9):
    named = [planned(*setting, strategy) for strategy in strategies]
    fitting = [x for x in named if x.peak_bytes <= cap]
    best = min(fitting, key=lambda x: x.step_s)
    assert plan.step_s <= 1.01 * best.step_s and plan.objective_s <= best.objective_s
    assert plan.lower_bound_s <= min(x.objective_s for x in fitting)


def test_a_small_model_with_a_large_batch_is_data_parallel():
    setting = find_model("demo", with_weights=False).model, {"dp": 8}, 8192, 64
    plan = planned(*setting)
    assert str(plan.layouts["batch.ids"]) == "dp,_"
    assert not [c for c in plan.collectives if len(c.shape) > 2]
    assert_no_named_strategy_is_faster(plan, ("dp", "zero", "fsdp"), *setting)


def test_a_tight_cap_shards_all_the_state_and_gathers_weights_again():
    model = llama("llama3-8b", 16)
    plan = planned(model, {"dp": 8}, 64, 1024, memory="17GB")
    matrices = {name: layout for name, layout in plan.layouts.items() if re.search(r"state.*proj", name)}
    assert plan.peak_bytes <= 17e9 and all(layout.split_axes for layout in matrices.values())
    assert any(c.kind == "all_gather" and c.backward and "params" in c.tensor for c in plan.collectives)


def test_a_large_model_gets_megatrons_layout_within_nodes():
    setting = llama("llama3-70b", 4), {"tp": 8}, 1, 8192
    plan = planned(*setting)
    for name, dim in (("self_attn.q_proj", 0), ("self_attn.o_proj", 1), ("mlp.up_proj", 0), ("mlp.down_proj", 1)):
        assert "tp" in str(plan.layouts[f"state.params.{LAYER}.{name}.weight"]).split(",")[dim]
    stream = Counter((c.kind, c.axes) for c in plan.collectives if c.shape == (1, 8192, 8192) for _ in range(c.count))
    assert stream["all_gather", ("tp",)] >= 16 and stream["reduce_scatter", ("tp",)] >= 16
    assert_no_named_strategy_is_faster(plan, ("tp", "tp+sp"), *setting)


def test_weights_are_gathered_where_ops_can_hide_it_and_not_after_the_update():
    program = planned(llama("llama3-8b", 3), {"dp": 8}, 8, 4096)._lowered.program
    last = max(number for number, step in enumerate(program.steps) if step.backward)
    moves = [step for step in program.steps[last:] if isinstance(step, Move) and step.hop.kind == "all_gather"]
    assert sum(program.slots[step.writes[0]].nbytes for step in moves) < 1 << 20 < program.bytes_received


@pytest.mark.parametrize("batch", [4, 64])
def test_named_strategies_that_lie_within_the_usual_gap_are_not_faster(batch):
    config = Config({"n_layer": 4, "n_embd": 512, "n_head": 8, "vocab_size": 8192}, "config")
    step, mesh = TrainStep(ARCHITECTURES["gpt2"](config), batch, 256), spmd.ProcessMesh(x=2)
    plan = step.plan(parallelism("auto", mesh), auto=True)
    assert plan.step_s <= min(step.plan(parallelism(name, mesh)).step_s for name in ("dp", "zero", "fsdp", "tp+sp"))


def test_products_share_a_gather_while_the_residual_sum_takes_the_gradient_as_it_is():
    config = Config({"n_layer": 3, "n_embd": 512, "n_head": 8, "vocab_size": 8192}, "config")
    step, mesh = TrainStep(ARCHITECTURES["gpt2"](config), 4, 256), spmd.ProcessMesh(tp=2)
    plan, named = step.plan(parallelism("auto", mesh), auto=True, time_limit=1), step.plan(parallelism("tp+sp", mesh))
    assert plan.objective_s < named.objective_s and plan.step_s < named.step_s


def test_a_numpy_mixture_of_experts_is_expert_parallel():
    example = runpy.run_path(str(ROOT / "examples" / "moe.py"))
    args = example["moe_args"]()
    plan = spmd.plan(example["moe"], *args, mesh="ep=4", auto=True)
    assert (kinds(plan), str(plan.layouts["w_in"])) == (["all_to_all", "all_to_all"], "ep,_,_")
    np.testing.assert_allclose(plan(*args), example["moe"](*args), atol=1e-5)


def residual_loss(weights, x):
    for up, down in weights:
        x = x + np.tanh(np.sin(x @ up)) @ down
    return (x * x).sum()


def residual_args(layers):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(8, 32)) / 8, rng.normal(size=(32, 8)) / 8) for _ in range(layers)], rng.normal(
        size=(512, 8)
    )


def ops(plan):
    return Counter(step.op.name for step in plan._lowered.program.steps if isinstance(step, Compute))


def test_only_as_many_layers_recompute_as_the_cap_needs():
    args, options = residual_args(12), {"mesh": "x=2", "auto": True, "layouts": {"x": "x,_"}}
    free = spmd.plan(spmd.grad(residual_loss), *args, **options)
    capped = spmd.plan(spmd.grad(residual_loss), *args, memory=0.85 * free.peak_bytes, **options)
    assert 0 < sum((ops(capped) - ops(free)).values()) < 12
    assert capped.peak_bytes <= 0.85 * free.peak_bytes and capped.objective_s > free.objective_s
    assert str(capped.layouts["x"]) == "x,_" and capped.check(*args) < 1e-9


@pytest.mark.parametrize("share", [None, 0.6])
def test_the_bound_from_folded_layers_holds_for_a_search_that_does_not_fold(monkeypatch, share):
    args, function = residual_args(10), spmd.grad(residual_loss)
    cap = share and share * spmd.plan(function, *args, mesh="x=2", auto=True).peak_bytes
    folded = spmd.plan(function, *args, mesh="x=2", auto=True, memory=cap)
    monkeypatch.setattr(network, "LARGE", 10**6)
    assert 0.9 * folded.objective_s < folded.lower_bound_s
    assert folded.lower_bound_s <= spmd.plan(function, *args, mesh="x=2", auto=True, memory=cap).objective_s


def test_when_nothing_fits_the_memory_that_is_named_does():
    args, function = residual_args(10), spmd.grad(residual_loss)
    with pytest.raises(spmd.Error, match=r"leanest needs .* for .*arguments") as caught:
        spmd.plan(function, *args, mesh="x=2", auto=True, memory="1KB")
    least = int(re.search(r"\((\d+) bytes\)", str(caught.value))[1])
    assert spmd.plan(function, *args, mesh="x=2", auto=True, memory=least).check(*args) < 1e-9


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_state_leaves_a_step_as_it_entered(micro_batches):
    step = TrainStep(find_model("demo", with_weights=False).model, 4, 32, micro_batches=micro_batches)
    plan = step.plan(parallelism("auto", spmd.ProcessMesh(x=2)), auto=True)
    for key in ("params", "first", "second"):
        assert all(x == plan.layouts[f"state.{key}.{name}"] for name, x in plan.out_layouts["state"][key].items())


def test_the_plan_does_not_depend_on_the_hash_seed_even_when_time_runs_out():
    line = [sys.executable, "-m", "spmd", "plan", "demo", "--mesh", "a=2,b=2", "--auto", "--time-limit", "0.1", "--ops"]
    outputs = [subprocess.check_output(line, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in ("1", "2")]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("mesh", ["x=2", "a=2,b=2"])
def test_searched_plans_pass_the_check_under_mpirun(mesh):
    assert cli_json("check", "examples/moe.py:moe", "--mesh", mesh, "--auto")["ok"]


@slow
def test_a_searched_training_step_under_a_cap_passes_the_check_under_mpirun():
    shape = ("demo", "--mesh", "x=4", "--batch", 16, "--auto")
    cap = int(0.8 * cli_json("plan", *shape)["peak_bytes"])
    assert cli_json("train", *shape, "--memory", cap, "--steps", 2, "--check")["check"]["ok"]


def test_layers_that_differ_in_one_op_share_their_variables(monkeypatch):
    counts, fold = [], model.fold
    monkeypatch.setattr(model, "fold", lambda x: counts.append(len((found := fold(x)).members)) or found)

    def search(every):
        def loss(ws, x):
            for number, (up, down) in enumerate(ws, 1):
                h = spmd.nn.gelu(spmd.nn.rms_norm(x, np.ones(512, "f4")) @ up)
                x = x + (np.tanh(h) if number % every else h) @ down
            return x.mean()

        ws = [[spmd.ArraySpec(shape, "f4") for shape in ((512, 2048), (2048, 512))]] * 24
        return spmd.plan(spmd.grad(loss), ws, spmd.ArraySpec((4096, 512), "f4"), mesh="a=2,b=4", auto=True)

    equal, mixed = search(99), search(4)
    assert counts[1] < 1.5 * counts[0]
    assert mixed.objective_s < equal.objective_s


@slow
def test_a_graph_in_which_every_value_meets_every_other():
    def products(xs):
        return [np.einsum("i,j->ij", x, y) for x, y in itertools.combinations(xs, 2)]

    xs = [np.arange(2.0 + n) for n in range(66)]
    found = spmd.plan(products, xs, mesh="x=2", auto=True, time_limit=0.1)(xs)
    np.testing.assert_array_equal(found[-1], np.outer(*xs[-2:]))


def test_too_many_layouts_of_one_shape_are_refused(monkeypatch):
    monkeypatch.setattr(model, "MOST_LAYOUTS", 2)
    with pytest.raises(spmd.Error, match=r"shape \[4, 4\] are cut in too many ways"):
        spmd.plan(np.sin, np.ones((4, 4)), mesh="x=2", auto=True)
