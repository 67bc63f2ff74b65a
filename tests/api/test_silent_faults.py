"""Programs that would give a wrong number with no error, were it not for a rule of their own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import spmd
from spmd import nn

RNG = np.random.default_rng(0)


def test_a_users_op_is_not_taken_for_the_built_in_of_its_name():
    @spmd.op("... -> ...")
    def relu(x):
        return np.where(x > 0, x, 0.1 * x)

    x, w, b = RNG.normal(size=(5, 4)), RNG.normal(size=(4, 3)), RNG.normal(size=3)
    np.testing.assert_allclose(
        spmd.plan(lambda x, w, b: relu(x @ w + b), x, w, b, mesh="x=2")(x, w, b), relu(x @ w + b)
    )


def test_micro_batches_do_not_share_a_dropout_mask():
    def outside(x):
        random = nn.Random(0)
        return spmd.optim.accumulate(lambda part: random.dropout(part, 0.5), x)

    def inside(x):
        return spmd.optim.accumulate(lambda part: nn.Random(0, part[1]).dropout(part[0], 0.5), (x, np.arange(3)))

    x = np.ones((3, 40), np.float32)
    for function in (outside, inside):
        assert {*np.asarray(spmd.plan(function, x, mesh="x=2")(x)).tolist()} == {0, 2, 4, 6}


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i8"])
@pytest.mark.parametrize("is_local", [False, True])
def test_unaligned_and_big_endian_arrays(dtype, is_local):
    records = np.zeros(40_000, [("flag", "u1"), ("x", dtype)])
    records["x"] = 3 * RNG.normal(size=len(records))
    given = spmd.from_local([records["x"]], "x=1", "_") if is_local else records["x"]
    found = spmd.plan(lambda x: np.tanh(x) + 1, given, mesh="x=1")(given)
    np.testing.assert_allclose(found, np.tanh(records["x"]) + 1, atol=1e-6)


def test_donation_leaves_the_users_own_arrays_alone():
    zeros = np.zeros(5000)
    first, second = (spmd.from_local(lambda _: zeros, "x=2", "_") for _ in range(2))
    plan = spmd.plan(lambda m, v: (m + 1, v + 2), first, second, mesh="x=2", donate=["m", "v"])
    assert [np.asarray(x).mean() for x in (*plan(first, second), zeros)] == [1, 2, 0]


def test_a_view_of_a_donated_array_is_refused_beside_it():
    plan = spmd.plan(lambda m, x: (m + 1, x * 2), np.ones(5000), np.ones(5000), mesh="x=1", donate="m")
    state, _ = plan(np.ones(5000), np.ones(5000))
    for alias in (state.local, spmd.from_local([state.local], "x=1", "_")):
        with pytest.raises(spmd.Error, match="share memory"):
            plan(state, alias)


def test_threads_may_share_a_plan():
    xs = RNG.normal(size=(400, 40, 40))
    plan = spmd.plan(lambda x: (x @ x) @ x, xs[0], mesh="x=2")
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose([*map(np.asarray, pool.map(plan, xs))], xs @ xs @ xs, atol=1e-9)


def test_a_pattern_does_not_swallow_a_constant_that_is_differentiated():
    def slope(q):
        return spmd.grad(lambda t: (nn.softmax(q @ q.T * t) @ q).sum())(np.float64(0.5))

    q = RNG.normal(size=(4, 3))
    assert float(spmd.plan(slope, q, mesh="x=1")(q)) == pytest.approx(slope(q)) != 0


@pytest.mark.parametrize("function", [lambda x: x.T.copy().sum(1), lambda x: x.sum(0), lambda x: (x * 1).sum(0)])
@pytest.mark.parametrize("width", [4, 16])
def test_long_float32_sums_are_right_and_pass_the_check(function, width):
    x = np.full((100_000, width), 0.1, np.float32)
    plan = spmd.plan(function, x, mesh="x=2", layouts={"x": "x,_"})
    np.testing.assert_allclose(plan(x), 10_000, rtol=1e-6)
    plan.check(x)


def test_a_softmax_keeps_its_tiny_weights():
    x = np.array([[0, -85, -95]], np.float32)
    np.testing.assert_allclose(spmd.plan(lambda x: np.log(nn.softmax(x)), x, mesh="x=1")(x), x, atol=1e-3)


def test_numpy_scalars_and_orders_as_arguments():
    def function(x):
        return nn.Random(0).dropout(x, np.float32(0.25)) + np.zeros(3, np.float32, "C")

    spmd.plan(function, x := np.ones(3, np.float32), mesh="x=1").check(x)
