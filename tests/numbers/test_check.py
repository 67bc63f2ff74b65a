"""A check passes what rounding explains, and nothing more."""

import numpy as np
import pytest

import spmd

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(seed, *shapes, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def normalized_loss(params, x):
    h = x @ params["w"] + params["b"]
    h = (h - h.mean(0)) / np.sqrt(h.var(0) + 1e-5)
    return np.square(np.tanh(h) - 0.3).mean()


def off_by(error):
    """An identity that is wrong on blocks, as a faulty kernel would be."""

    @spmd.op("n -> n")
    def planted(x, *, size):
        return x if len(x) == size else x + x.dtype.type(error)

    return lambda x: spmd.constrain(planted(spmd.constrain(x, "x"), size=len(x)), "x")


@pytest.mark.parametrize("rows", [16, 512])
@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-12), ("float32", 1e-4), ("float16", 2e-2)])
def test_a_gradient_that_cancels_to_zero_passes_unless_it_is_wrong(dtype, error, rows):
    w, b, x = normal(rows, (8, 64), (64,), (rows, 8), dtype=dtype)
    args, options = ({"w": w, "b": b}, x), {"mesh": "x=2", "layouts": {"x": "x,_"}}
    assert spmd.plan(spmd.grad(normalized_loss), *args, **options).check(*args) < 1e-2
    wrong = spmd.plan(lambda params, x: off_by(error)(spmd.grad(normalized_loss)(params, x)["b"]), *args, **options)
    with pytest.raises(spmd.CheckError, match=r"The first tensor that differs: planted"):
        wrong.check(*args)


@pytest.mark.parametrize("seed", range(3))
def test_adam_on_gradients_near_epsilon_passes_unless_it_is_wrong(seed):
    optimizer = spmd.optim.AdamW(lr=1e-2)

    def step(params, state, x, spoil=lambda x: x):
        new, state = optimizer.update(params, spmd.grad(normalized_loss)(params, x), state)
        return new | {"w": spoil(new["w"].reshape(-1))}, state

    w, x = normal(seed, (8, 64), (32, 8))
    params = {"w": w, "b": np.zeros(64, "float32")}
    args, options = (params, optimizer.init(params), x), {"mesh": "x=2", "layouts": {"x": "x,_"}}
    spmd.plan(step, *args, **options).check(*args)
    with pytest.raises(spmd.CheckError, match=r"out\.0\.w"):
        spmd.plan(lambda params, state, x: step(params, state, x, off_by(1e-3)), *args, **options).check(*args)


def test_one_element_that_cancels_excuses_no_other():
    x = np.float32([[1e8, 1], [1, 1], [-1e8, 1], [1, 1]])
    options = {"mesh": "x=2", "layouts": {"x": "x,_"}}
    spmd.plan(lambda x: x.sum(0), x, **options).check(x)
    with pytest.raises(spmd.CheckError, match=r"out\[1\] is 4.01"):
        spmd.plan(lambda x: off_by(0.01)(x.sum(0)), x, **options).check(x)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_long_sum_whose_terms_cancel_in_order_passes(dtype):
    x = np.sort(*normal(0, (20000, 4), dtype=dtype), 0)
    spmd.plan(lambda x: (x - x.mean(0)).sum(0), x, mesh="x=3", layouts={"x": "x,_"}).check(x)


@pytest.mark.parametrize(
    "x",
    [np.ones((1024, 2)).astype(spmd.ArraySpec((), "bfloat16").dtype), np.float16([[4e4] * 2] * 2 + [[-4e4] * 2] * 2)],
    ids=["stalls", "overflows"],
)
def test_numpys_own_sum_in_half_precision_is_no_alarm(x):
    assert (x.sum(0) != x.astype(float).sum(0)).all()
    spmd.plan(lambda x: x.sum(0), x, mesh="x=2", layouts={"x": "x,_"}).check(x)


def test_a_write_inside_a_gradient_reaches_the_argument_in_a_plan_and_outside():
    def loss(w, x, running):
        running[:] = 0.9 * running + 0.1 * x.mean(0)
        x -= running
        return np.square(x @ w).sum()

    def step(w, x, running):
        return spmd.grad(loss)(w, x, running), x.sum(0)

    args = normal(0, (3, 2), (4, 3), (3,))
    spmd.plan(step, *args, mesh="x=2", layouts={"x": "x,_"}).check(*args)
    copies = [x.copy() for x in args]
    loss(*copies)
    step(*args)
    for actual, expected in zip(args, copies):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
