import math
from collections import Counter

import numpy as np
import pytest

import spmd
from spmd.graph.tree import leaves
from spmd.mesh.reductions import dtype_named
from spmd.optim import Adam, AdamW, LossScaling, Schedule, accumulate
from support import run_ranks

SHAPES = {"w": (5, 3), "bias": (3,), "head": (2, 7)}
LAYOUTS = {"params.w": "x,_", "params.head": "_,x"}


def arrays(seed, dtype="float64"):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(dtype_named(dtype)) for name, shape in SHAPES.items()}


def by_the_paper(param, grads, lr=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.0, l2=0.0):
    first = second = 0
    for step, grad in enumerate(grads, 1):
        grad = grad + l2 * param
        first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad**2
        direction = first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + epsilon)
        param = param - lr * (direction + weight_decay * param)
    return param


def trained(optimizer, planned, dtype="float64", steps=5):
    def update(params, grads, state):
        return optimizer.update(params, grads, state)

    params = arrays(0, dtype)
    state = optimizer.init(params)
    step = spmd.plan(update, params, params, state, mesh="x=3", layouts=LAYOUTS) if planned else update
    for number in range(steps):
        params, state = step(params, arrays(1 + number, dtype), state)
    return params, state


def expected(name, **settings):
    return by_the_paper(arrays(0)[name], [arrays(1 + number)[name] for number in range(5)], **settings)


@pytest.mark.parametrize("planned", [False, True], ids=["eager", "planned"])
@pytest.mark.parametrize("merged", [False, True])
class TestAgainstThePaper:
    @pytest.mark.parametrize(
        "settings", [{}, {"lr": 0.1, "beta1": 0.5, "beta2": 0.0, "epsilon": 0.1}, {"weight_decay": 0.3}, {"l2": 0.3}]
    )
    def test_each_hyperparameter(self, settings, merged, planned):
        params, state = trained(Adam(**settings, merged=merged), planned)
        for name in SHAPES:
            np.testing.assert_allclose(params[name], expected(name, **settings), rtol=1e-13)
        assert [power.shape for power in state["beta1_power"].values()] == [(1,)] * (1 if merged else 3)

    def test_groups_and_frozen_parameters(self, merged, planned):
        groups = {"*": {"beta1": 0.8}, "b*": {"weight_decay": 0, "lr_scale": 2}, "head": {"frozen": True}}
        params, state = trained(AdamW(0.1, groups=groups, merged=merged), planned)
        np.testing.assert_allclose(params["w"], expected("w", lr=0.1, beta1=0.8, weight_decay=0.01), rtol=1e-13)
        np.testing.assert_allclose(params["bias"], expected("bias", lr=0.2, beta1=0.8), rtol=1e-13)
        np.testing.assert_array_equal(params["head"], arrays(0)["head"])
        assert "head" not in state["first"]

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    def test_masters_keep_updates_that_half_precision_would_lose(self, dtype, merged, planned):
        params, state = trained(Adam(1e-5, merged=merged), planned, dtype)
        start, *grads = (arrays(number, dtype)["w"].astype(float) for number in range(6))
        assert (params["w"].dtype, state["master"]["w"].dtype, state["second"]["w"].dtype) == (dtype, "f4", "f4")
        np.testing.assert_allclose(state["master"]["w"], by_the_paper(start, grads, 1e-5), atol=5e-7)
        np.testing.assert_array_equal(params["w"], np.asarray(state["master"]["w"]).astype(dtype))


def test_a_parameter_with_no_gradient_neither_moves_nor_ages():
    optimizer, params = AdamW(0.1), arrays(0)
    params, state = optimizer.update(params, {"w": arrays(1)["w"], "bias": None}, optimizer.init(params))
    np.testing.assert_array_equal(params["bias"], arrays(0)["bias"])
    params, state = optimizer.update(params, arrays(2), state)
    one_step = by_the_paper(arrays(0)["bias"], [arrays(2)["bias"]], 0.1, weight_decay=0.01)
    np.testing.assert_allclose(params["bias"], one_step, rtol=1e-13)


def test_hyperparameters_that_are_tensors_change_without_a_new_plan():
    def update(params, grads, state, lr, beta1, beta2, epsilon):
        return Adam(lr, beta1, beta2, epsilon).update(params, grads, state)

    eager = sharded = arrays(0), Adam().init(arrays(0))
    plan = spmd.plan(update, eager[0], arrays(1), eager[1], 0.1, np.ones(1), np.float32(0), 0.1, mesh="x=2")
    for n in (1, 2, 3):
        values = 0.1 / n, np.array([0.9 / n]), np.float32(0.25 * n), 0.01 * n
        sharded = plan(sharded[0], arrays(n), sharded[1], *values)
        eager = update(eager[0], arrays(n), eager[1], *(np.asarray(x).item() for x in values))
    np.testing.assert_allclose(sharded[0]["w"], eager[0]["w"], rtol=1e-13)
    np.testing.assert_allclose(sharded[1]["beta1_power"]["w"], [0.9 * 0.45 * 0.3])
    with pytest.raises(spmd.Error, match=r"beta1 is 1\.0"):
        plan(sharded[0], arrays(1), sharded[1], 0.1, np.ones(1), np.float32(0), 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Adam(beta1=1), "beta1 is 1"),
        (lambda: Adam(beta2=-0.1), "beta2 is -0.1"),
        (lambda: Adam(epsilon=-1), "epsilon is -1"),
        (lambda: Adam(math.nan), "lr is nan"),
        (lambda: Adam(None), "lr is None"),
        (lambda: Adam(beta1=np.ones(2) / 2), "one element"),
        (lambda: Adam(groups={"w": {"weigth_decay": 0}}), "Did you mean 'weight_decay'"),
        (lambda: Adam(groups={"biass": {"lr": 0}}).init(arrays(0)), "Did you mean 'bias'"),
        (lambda: Adam().init({"ids": np.arange(3)}), "ids is int64"),
        (lambda: Adam().update(arrays(0), {"w": np.ones(3)}, Adam().init(arrays(0))), r"shape \(3,\), not \(5, 3\)"),
        (lambda: Adam().update(arrays(0), arrays(1), {}), "no moments"),
        (lambda: Schedule(0.1, warmup=-1), "warmup is -1"),
        (lambda: accumulate(np.sum, [np.ones(2), np.ones(3)]), "first dims are equal"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(spmd.Error, match=message):
        make()


def test_clipping_counts_each_element_once_whatever_its_layout():
    optimizer, grads = Adam(beta1=0.0, clip=1.0), {"split": np.ones(16), "whole": np.ones(9)}
    args = grads, grads, optimizer.init(grads)
    _, state = spmd.plan(optimizer.update, *args, mesh="x=4", layouts={"*.split": "x"})(*args)
    np.testing.assert_allclose(state["first"]["whole"], 1 / 5, rtol=1e-6)


def test_the_schedule_warms_up_then_follows_a_cosine():
    schedule, rates = (
        Schedule(1.0, warmup=2, decay_steps=6, final=0.2),
        [0.5, 1, 1, 0.8828427, 0.6, 0.3171573, 0.2, 0.2],
    )
    np.testing.assert_allclose([schedule(n) for n in range(8)], rates, rtol=1e-6)
    optimizer, params = Adam(schedule), np.zeros(2)
    state = optimizer.init(params)
    plan = spmd.plan(optimizer.update, params, params, state, mesh="x=2")
    for _ in rates:
        params, state = plan(params, np.ones(2), state)
    np.testing.assert_allclose(params, -sum(rates), rtol=1e-6)


def test_the_loss_scale_is_divided_out_halves_on_overflow_and_grows_when_calm():
    optimizer = Adam(beta1=0.0, loss_scaling=LossScaling(8, growth_interval=2))
    params, scales = {"w": np.zeros(2, "float16")}, []
    state = optimizer.init(params)
    for grad in (1, np.inf, np.nan, 1, 1, 1):
        params, state = optimizer.update(params, {"w": np.full(2, grad * state["loss_scale"], "float16")}, state)
        scales.append(state["loss_scale"])
        assert state["first"]["w"].tolist() == [1, 1]
    assert (scales, state["updates"]) == ([8, 4, 2, 2, 4, 4], 4)


OVERFLOW = """
import numpy as np, spmd
from spmd.graph.tree import leaves

optimizer = spmd.optim.AdamW(0.1, clip=1.0, loss_scaling=spmd.optim.LossScaling(1024))

def step(params, state, x):
    grads = spmd.grad(lambda p: sum((x * w).astype("float32").sum() for w in p.values()) * state["loss_scale"])(params)
    return optimizer.update(params, grads, state)

def held(tree):
    return {path: x.local.tobytes() for path, x in leaves(tree).items()}

params, x = {"a": np.ones(6, "float16"), "b": np.ones(6, "float16")}, np.ones(6, "float16")
state = optimizer.init(params)
plan = spmd.plan(step, params, state, x, mesh="x=3", layouts={"params": "x", "x": "x"}, donate=["params", "state"])
assert [c.shape for c in plan.collectives] == [(1,)]
params, state = plan(params, state, x)
before = held((params, state))
# Only the last rank holds this element, and 1024 times it is past float16.
x[-1] = 100
with np.errstate(over="ignore"):
    params, state = plan(params, state, x)
changed = [path for path, data in held((params, state)).items() if data != before[path]]
assert changed == ["1.loss_scale", "1.steps_without_overflow"], changed
assert state["loss_scale"].local == 512
params, state = plan(params, state, x)
assert held((params, state))["1.master.a"] != before["1.master.a"]
print("unchanged")
"""


def test_a_float16_overflow_on_one_rank_leaves_the_state_bit_identical_on_all():
    done = run_ranks(3, "-c", OVERFLOW)
    assert done.stdout.count("unchanged") == 3, done.stderr


def test_four_micro_batches_under_dp_cost_one_reduction():
    def gradient(w, batches):
        return accumulate(lambda x: spmd.grad(lambda w: np.tanh(x @ w).sum())(w), batches)

    w, batches = arrays(0)["w"], np.random.default_rng(0).normal(size=(4, 6, 5))
    plan = spmd.plan(gradient, w, batches, mesh="dp=2", layouts={"batches": "_,dp,_", "w": "_,_"}, out_layouts="_,_")
    assert Counter((c.kind, c.count) for c in plan.collectives) == {("all_reduce", 1): 1}
    rows = batches.reshape(-1, 5)
    np.testing.assert_allclose(plan(w, batches), rows.T @ (1 - np.tanh(rows @ w) ** 2), rtol=1e-12)
    assert leaves(gradient(w, batches))[""] == pytest.approx(np.asarray(plan(w, batches)))
