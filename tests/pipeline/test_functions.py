"""Pipelines and recomputation in a user's own function."""

import itertools
import re

import numpy as np
import pytest

import spmd
from spmd.planner.program import Compute, walk
from support import repeat

RNG = np.random.default_rng(0)
WIDTHS = (6, 9, 5, 8, 6)
WEIGHTS = [RNG.normal(size=shape) / 3 for shape in itertools.pairwise(WIDTHS)]
BATCHES = {"x": RNG.normal(size=(5, 4, 6)), "y": RNG.normal(size=(5, 4, 6))}


def chain(weights, batch):
    x = batch["x"]
    for w in weights:
        x = np.tanh(x @ w)
    return np.square(x - batch["y"]).mean()


def with_skip_and_reuse(weights, batch):
    first = np.tanh(batch["x"] @ weights[0])
    x = np.tanh(np.tanh(first @ weights[1]) @ weights[2]) @ weights[3]
    return np.square((x @ weights[0] + first) @ weights[0].T - batch["y"] * 2).mean()


def step_of(loss):
    def step(weights, batches):
        value, grads = spmd.optim.accumulate(lambda batch: spmd.value_and_grad(loss)(weights, batch), batches)
        scale = 0.1 / np.maximum(spmd.optim.global_norm(grads), 1)
        return value, [w - scale * g for w, g in zip(weights, grads)]

    return step


@pytest.mark.parametrize("loss", [chain, with_skip_and_reuse])
@pytest.mark.parametrize(("mesh", "pipeline"), [("pp=4,dp=1", "pp"), ("dp=3,s=2", spmd.Pipeline("s", interleave=2))])
def test_a_pipeline_gives_the_functions_results_and_takes_them_back(loss, mesh, pipeline):
    step, layouts = step_of(loss), {"batches": "_,dp,_"}
    plan = spmd.plan(step, WEIGHTS, BATCHES, mesh=mesh, layouts=layouts, pipeline=pipeline, donate="weights")
    assert len({plan.layouts[f"weights.{n}"].mesh for n in range(4)}) > 1
    ours = expected = WEIGHTS
    for _ in range(3):
        (value, ours), (wanted, expected) = plan(ours, BATCHES), step(expected, BATCHES)
    assert float(value) == pytest.approx(wanted, rel=1e-12)
    again = spmd.plan(step, ours, BATCHES, mesh=mesh, layouts=plan.layouts, pipeline=pipeline)
    assert again.layouts == plan.layouts and again.check(ours, BATCHES) < 1e-12


def test_a_search_has_a_bound_and_names_a_cap_that_it_can_keep_to():
    def searched(memory):
        return spmd.plan(step_of(chain), WEIGHTS, BATCHES, mesh="pp=2,x=2", pipeline="pp", auto=True, memory=memory)

    with pytest.raises(spmd.Error, match="fits in 100 B") as refusal:
        searched(100)
    plan = searched(leanest := int(re.search(r"\((\d+) bytes", str(refusal.value))[1]))
    assert plan.peak_bytes <= leanest and 0 < plan.lower_bound_s <= plan.objective_s


def test_a_loop_with_no_gradient_is_cut_too():
    def total(weights, batches):
        return spmd.optim.accumulate(lambda batch: chain(weights, batch), batches)

    assert spmd.plan(total, WEIGHTS, BATCHES, mesh="pp=3", pipeline="pp").check(WEIGHTS, BATCHES) < 1e-12


def test_a_loop_that_ignores_its_micro_batch_still_adds_up():
    def total(weights, batches):
        return spmd.optim.accumulate(lambda _: [2 * w for w in weights], batches)

    assert spmd.plan(total, WEIGHTS, BATCHES, mesh="pp=2", pipeline="pp").check(WEIGHTS, BATCHES) < 1e-12


def test_replicas_within_a_node_each_send_a_part(tmp_path):
    (cluster := tmp_path / "pairs.toml").write_text("ranks_per_node = 2\n[between_nodes]\nbandwidth = 1e3")
    plan = spmd.plan(step_of(chain), WEIGHTS, BATCHES, mesh="pp=2,tp=2", pipeline="pp", cluster=cluster)
    sent, gathered = (next(c for c in plan.collectives if c.kind == kind) for kind in ("send", "all_gather"))
    assert sent.bytes == gathered.bytes == 4 * np.prod(sent.shape)
    assert plan.check(WEIGHTS, BATCHES) < 1e-12


def test_recompute_keeps_less_and_gives_the_same_gradient():
    def gradient(wrap):
        def loss(x):
            for _ in range(3):
                x = wrap(lambda x: np.sin(np.exp(np.cos(x))))(x)
            return x.sum()

        return spmd.plan(spmd.grad(loss), BATCHES["x"], mesh="dp=2", fuse=False)

    kept, dropped = gradient(lambda function: function), gradient(spmd.recompute)
    np.testing.assert_array_equal(dropped(BATCHES["x"]), kept(BATCHES["x"]))
    ops = [step.op.name for step, _ in walk(dropped._lowered.program.steps) if isinstance(step, Compute)]
    assert ops.count("exp") == 5, "the last forward one feeds only the loss"
    assert dropped._lowered.memory.held["activations"].max() < kept._lowered.memory.held["activations"].max() / 2


def recurrent(weights, batches):
    return repeat(5, lambda _, x: np.tanh(np.tanh(x @ weights[0]) @ weights[0].T), batches["x"][0])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (chain, {"pipeline": "pp"}, "spmd.optim.accumulate"),
        (recurrent, {"pipeline": "pp"}, "cannot overlap"),
        (step_of(chain), {"pipeline": "p"}, "Did you mean 'pp'"),
        (step_of(chain), {"pipeline": 2}, "name of a mesh axis"),
        (step_of(chain), {"pipeline": spmd.Pipeline(interleave=3)}, "at most 4 chunks"),
        (step_of(chain), {"pipeline": "pp", "layouts": {"batches": "_,pp,_"}}, "no axis 'pp'"),
        (step_of(chain), {"pipeline": "pp", "memory": 100}, "exceeds 100 B"),
    ],
)
def test_mistakes_are_named(function, options, message):
    with pytest.raises(spmd.Error, match=message):
        spmd.plan(function, WEIGHTS, BATCHES, mesh="pp=2,dp=2", **options)
