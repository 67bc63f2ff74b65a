"""The numbers and the communication: gathering everything would pass the numbers alone."""

import runpy

import numpy as np
import pytest

import spmd
from spmd import nn
from spmd.planner.answers import infer
from support import ROOT, kinds, repeat

RNG = np.random.default_rng(0)


def checked(function, shapes, mesh, **options):
    args = [RNG.normal(size=shape) for shape in shapes]
    plan = spmd.plan(function, *args, mesh=mesh, strict=True, **options)
    plan.check(*args)
    return plan


@pytest.mark.parametrize("k", [7, 2, 12], ids=["uneven", "empty-shard", "even"])
def test_a_split_contraction_needs_one_all_reduce(k):
    plan = checked(lambda x, w: x @ w, [(5, k), (k, 4)], "tp=3", layouts={"x": "_,tp", "w": "tp,_"})
    ((kind, axes, why),) = [(c.kind, c.axes, c.why) for c in plan.collectives]
    assert (kind, axes) == ("all_reduce", ("tp",))
    assert "matmul at test_communication.py" in why
    assert "a partial sum over tp" in why


def test_layouts_spread_forwards_and_backwards():
    def mlp(x, w1, w2):
        return np.maximum(x @ w1, 0) @ w2

    shapes = [(8, 4), (4, 6), (6, 4)]
    forward = checked(mlp, shapes, "dp=2,tp=2", layouts={"x": "dp,_", "w1": "_,tp"})
    backward = checked(mlp, shapes, "dp=2,tp=2", layouts={"w2": "tp,_"}, out_layouts="dp,_")
    for plan in (forward, backward):
        assert {name: str(x) for name, x in plan.layouts.items()} == {"x": "dp,_", "w1": "_,tp", "w2": "tp,_"}
        assert kinds(plan) == ["all_reduce"]


def test_partial_terms_share_one_reduction():
    def function(x, w, y, v, b):
        return np.tanh((-0.5 * (x @ w) + b - (y @ v).T / 3)[1:].sum(0))

    layouts = {"[xy]": "_,tp", "[wv]": "tp,_"}
    plan = checked(function, [(4, 6), (6, 4), (4, 6), (6, 4), (4,)], "tp=2", layouts=layouts)
    assert [(c.kind, c.shape) for c in plan.collectives] == [("all_reduce", (4,))]


def test_squared_l2_norm_in_both_directions():
    mesh, spec = spmd.ProcessMesh(a=2, b=2, c=2), [spmd.ArraySpec((4, 6))]
    (out,) = infer(nn.squared_l2_norm, spec, mesh, inputs=["c,a"]).outputs
    assert (out.shape, out.dims_mapping, out.partial_status) == ((1,), [-1], {"a": "sum", "c": "sum"})
    assert infer(nn.squared_l2_norm, spec, mesh, outputs=[[-1]]).inputs[0].dims_mapping == [-1, -1]


@pytest.mark.parametrize("function", [np.cumsum, np.argmax, nn.softmax, np.var, nn.logsumexp])
def test_ranks_exchange_summaries_whose_size_does_not_depend_on_the_split_dim(function):
    plans = [checked(lambda x: function(x, 1), [(3, n)], "x=4", layouts={"x": "_,x"}) for n in (101, 4000)]
    assert 0 < plans[0].bytes_received == plans[1].bytes_received <= 3 * 8 * 8


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:],
        lambda x: np.pad(x, ((2, 1), (0, 0))),
        lambda x: np.roll(x, -2, 0),
        lambda x: nn.conv2d(x[None, None], np.ones((1, 1, 3, 3)), padding=1),
    ],
    ids=["slice", "pad", "roll", "convolution"],
)
def test_a_shift_along_a_split_dim_exchanges_only_halos(function):
    for rows in (40, 403):
        assert 0 <= checked(function, [(rows, 16)], "x=4", layouts={"x": "x,_"}).bytes_received <= 3 * 16 * 8


@pytest.mark.parametrize(("ranks", "rows"), [(2, 1), (4, 3)])
def test_the_stencil_receives_only_its_halos(ranks, rows):
    heat = runpy.run_path(ROOT / "examples" / "stencil.py")["heat"]
    for size in (64, 512):
        plan = checked(heat, [(size, 32)], f"x={ranks}", layouts={"u": "x,_"})
        assert str(plan.out_layouts) == "x,_"
        assert 0 < plan.bytes_received <= rows * 32 * 8


def test_a_repeated_region_carries_a_partial_sum_and_reduces_it_once():
    def function(xs, w):
        return repeat(len(xs), lambda i, total: total + np.tanh(xs[i] @ w).T @ xs[i], np.zeros((4, 4)))

    plan = checked(function, [(50, 6, 4), (4, 4)], "dp=2", layouts={"xs": "_,dp,_"})
    assert [(c.kind, c.count) for c in plan.collectives] == [("all_reduce", 1)]
    assert "repeat 50 times" in str(plan)


def test_nested_regions_may_swap_what_they_carry():
    def function(a, b):
        return repeat(3, lambda i, pair: repeat(2, lambda j, p: (p[1], p[0].T * (i + j + 1)), pair), (a, b))

    assert "all_to_all" in kinds(checked(function, [(4, 4), (4, 4)], "x=2", layouts={"*": "x,_"}))


def test_values_on_parts_of_the_mesh_make_a_pipeline():
    stages = spmd.ProcessMesh([0, 1], tp=2), spmd.ProcessMesh([2, 3], tp=2)

    def loss(x, w1, w2):
        hidden = np.tanh(spmd.constrain(x, "_,_", stages[0]) @ spmd.constrain(w1, "_,tp", stages[0]))
        return (spmd.constrain(hidden, "_,tp", stages[1]) @ spmd.constrain(w2, "tp,_", stages[1])).var()

    plan = checked(spmd.grad(loss, (1, 2)), [(3, 40), (40, 60), (60, 40)], "pp=2,tp=2")
    assert [c.shape for c in plan.collectives if c.kind == "exchange"] == [(3, 60)] * 2
    assert [x.mesh for x in plan.out_layouts] == list(stages)
