"""Fusions after lowering. Every check compares with the plain, unfused NumPy function."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

import spmd
from spmd import nn
from spmd.planner.program import Compute, walk
from spmd.runtime.buffers import assign_buffers
from spmd.train.optimizer import global_norm
from support import kinds

ACTIVATIONS = {"": lambda x: x, "gelu": nn.gelu, "relu": lambda x: np.maximum(x, 0)}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def computed(plan):
    return [step for step, _ in walk(plan._lowered.program.steps) if isinstance(step, Compute)]


def fired(plan):
    return Counter(fusion.pattern for fusion in plan.fused)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("trans_x", [False, True])
@pytest.mark.parametrize("trans_y", [False, True])
def test_matmul_bias_and_activation_become_one_step(activation, trans_x, trans_y):
    def layer(x, y, bias):
        return ACTIVATIONS[activation](bias + (x.mT if trans_x else x) @ (y.T if trans_y else y))

    args = normal(2, 5, 5), normal(5, 5), normal(5)
    plan = spmd.plan(layer, *args, mesh="x=2", layouts={"y": "x,_" if trans_y else "_,x", "bias": "x"})
    (step,) = computed(plan)
    attrs = dict(step.attrs)
    assert (attrs["trans_x"], attrs["trans_y"], attrs.get("activation", "")) == (trans_x, trans_y, activation)
    plan.check(*args)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, bias: nn.gelu(x @ y),
        lambda x, y, bias: x @ y + bias[:, None],
        lambda x, y, bias: ((product := x @ y) + bias, product),
    ],
    ids=["no bias", "a bias for the rows", "product used elsewhere"],
)
def test_it_stays_a_matmul(function):
    args = normal(4, 3), normal(3, 4), normal(4)
    plan = spmd.plan(function, *args, mesh="x=1")
    assert not fired(plan)
    plan.check(*args)


@pytest.mark.parametrize("bias_layout", ["_", "_/sum:x"])
def test_after_a_row_parallel_matmul_the_bias_counts_once_and_the_activation_follows_the_reduction(bias_layout):
    args = np.array([[1.0, 1, -3, -3]]), np.ones((4, 2)), np.array([100.0, 3])
    layouts = {"x": "_,x", "y": "x,_", "bias": bias_layout}
    plan = spmd.plan(lambda x, y, bias: nn.relu(x @ y + bias), *args, mesh="x=2", layouts=layouts, out_layouts="_,_")
    assert np.asarray(plan(*args)).tolist() == [[96, 0]]
    assert fired(plan)["gemm_epilogue"] == (bias_layout != "_")


def gelu_by_hand(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def accumulating_step(params, batches):
    def loss(p, x):
        hidden = np.maximum(gelu_by_hand(x @ p["w1"] + p["b1"]) @ p["w2"].T + p["b2"], 0)
        return np.square(hidden).sum()

    grads = spmd.optim.accumulate(lambda x: spmd.grad(loss)(params, x), batches)
    return {name: params[name] - 0.1 * grads[name] for name in params}


@pytest.mark.parametrize(
    ("mesh", "layouts"),
    [("x=1", {}), ("dp=2", {"batches": "_,dp,_"}), ("dp=2,tp=3", {"batches": "_,dp,_", "params.w1": "_,tp"})],
)
def test_a_training_step_in_plain_numpy_is_fused_and_agrees_with_the_unfused_one(mesh, layouts):
    args = {"w1": normal(6, 7), "b1": normal(7), "w2": normal(3, 7), "b2": normal(3)}, normal(4, 50, 6)
    fused, plain = (spmd.plan(accumulating_step, *args, mesh=mesh, layouts=layouts, fuse=x) for x in (True, False))
    assert fired(fused).keys() == {"gelu", "gemm_epilogue", "linear_grad_add", "turned_product"}
    assert any(len(step.writes) == 2 and str(step.op) == "linear_grad_add" for step in computed(fused))
    assert not fired(plain)
    assert kinds(fused) == kinds(plain)
    assert max(fused.check(*args), plain.check(*args)) < 1e-12


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("layouts", [{}, {"xs": "x,_"}, {"xs.1": "_,x"}], ids=["whole", "split", "mixed"])
def test_the_terms_of_a_global_norm_are_added_as_they_are_made(layouts, dtype):
    xs = [normal(rows, 5).astype(dtype) for rows in (1, 7, 40, 3)]
    plan = spmd.plan(lambda xs: global_norm(xs), xs, mesh="x=2", layouts=layouts)
    assert fired(plan)["add_squares"] >= (1 if "xs.1" in layouts else 3)
    assert float(plan(xs)) == pytest.approx(np.linalg.norm(np.concatenate(xs, dtype=float)), rel=1e-6)


def test_a_gradient_written_by_hand_is_added_in_place():
    def backward(dw, db, x, dy):
        return dw + x.T @ dy, db + dy.sum(0)

    args = normal(2048, 1024), normal(1024), normal(8, 2048), normal(8, 1024)
    plan = spmd.plan(backward, *args, mesh="x=1", donate=["dw", "db"])
    assert [str(step.op) for step in computed(plan)] == ["linear_grad_add"]
    plan.check(*args)
    totals = plan(*args)
    memory = [total.local.ctypes.data for total in totals]
    tracemalloc.start()
    totals = plan(*totals, *args[2:])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [total.local.ctypes.data for total in totals] == memory
    assert peak < args[0].nbytes / 2


def test_a_loop_keeps_one_copy_of_a_running_total():
    def step(w, batches):
        return np.square(spmd.optim.accumulate(lambda x: spmd.grad(lambda w: np.sin(x @ w).sum())(w), batches)).sum()

    args = normal(2048, 1024), normal(3, 2, 2048)
    plan = spmd.plan(step, *args, mesh="x=1")
    plan.check(*args)
    assert assign_buffers(plan._lowered.program).arena_bytes < 1.1 * args[0].nbytes
