"""Selections, lists of arrays, functions that only loop, and gradients of gradients, in a plan."""

import numpy as np
import pytest

import spmd
from spmd import nn
from support import kinds

X = np.random.default_rng(0).normal(size=(6, 4))
HOLES = np.where(np.arange(24).reshape(6, 4) % 5 == 2, np.nan, X)


def planned(function, *args, **options):
    return spmd.plan(function, *args, mesh="x=2", layouts={"x": "x,..."}, strict=True, **options)


def assigned(x):
    y = x.copy()
    y[x > 0] = np.log(x[x > 0])
    y[x < -1] *= 2
    y[x[:, 0] > 0] = (2 * x)[x[:, 0] > 0] + x[0]
    np.fill_diagonal(y, x[1])
    return y


@pytest.mark.parametrize(
    "function",
    [
        assigned,
        lambda x: x[x > 0].sum() + x[x > 0].mean() * x[x < 0].max() + (x[x > 0] - x.mean()).std(),
        lambda x: x[x[:, 0] > 0].mean(0),
        lambda x: np.r_[x[0], 1, 0:2, x[1, 1]],
        lambda x: np.c_[x, x[:, 0]],
        lambda x: np.float32(x) + np.float64(x.sum()) * isinstance(x[0, 0], np.float64),
        lambda x: np.sum([x, 2 * x], 0) + np.mean([x[0, 0], x[1, 1]]) + np.max((x, -x), axis=0),
    ],
)
def test_values_and_gradients(function):
    np.testing.assert_allclose(planned(function, X)(X), function(X), atol=1e-12, strict=True)
    assert_slope(lambda x: np.sin(function(x)).sum(), X, rough=True)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0], lambda x: len(x[x > 0]), lambda x: (x[x > 0] + x[x > 1]).sum(), lambda x: x[x > 0][0]],
)
def test_what_needs_a_selections_length_is_refused(function):
    with pytest.raises(spmd.Error, match="depends on the mask's values"):
        planned(function, X)


def test_the_maximum_of_no_element_fails():
    with pytest.raises(spmd.Error, match="selects no element"):
        planned(lambda x: x[x > 0].max(), X)(-np.abs(X))


def assert_slope(function, x, rough=False):
    step, way = 1e-3 if rough else 1e-6, np.cos(np.arange(x.size)).reshape(x.shape)
    found = np.asarray(planned(lambda x: spmd.grad(function)(x), x)(x))
    wanted = (function(x + step * way) - function(x - step * way)) / (2 * step)
    assert (found * way).sum() == pytest.approx(wanted, rel=1e-2 if rough else 1e-5, abs=1e-6)


@pytest.mark.parametrize("name", "sum prod mean var std max min median cumsum cumprod".split())  # noqa: SIM905
def test_gradients_skip_nan(name):
    function = getattr(np, f"nan{name}")
    np.testing.assert_allclose(planned(lambda x: function(x, 0), HOLES)(HOLES), function(HOLES, 0))
    assert_slope(lambda x: np.sin(function(x, 0)).sum(), HOLES)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.cumprod(np.where(np.abs(X) < 0.2, x - X, x), 1),
        np.maximum.accumulate,
        np.minimum.accumulate,
        np.multiply.accumulate,
        lambda x: np.cumulative_prod(x, axis=0, include_initial=True),
    ],
)
def test_gradients_of_running_results(function):
    assert_slope(lambda x: np.sin(function(x)).sum(), X)


def heads(x):
    return x.reshape(1, 3, 2, 4)


def experts(x):
    gates, choices = nn.top_k(probabilities := nn.softmax(x[:, :3]), 2)
    stack = x.reshape(3, 4, 2)
    return nn.mixture_of_experts(x, choices, gates, stack, stack.mT, nn.gelu) + nn.balancing_loss(
        probabilities, choices
    )


LAYERS = {
    **{name: getattr(nn, name) for name in ("relu", "gelu", "sigmoid", "silu", "softmax", "log_softmax", "logsumexp")},
    "swiglu": lambda x: nn.swiglu(np.where(np.abs(X) < 0.2, x - X, x), x[::-1]),
    "layer_norm": lambda x: nn.layer_norm(x, x[0], x[1]),
    "rms_norm": lambda x: nn.rms_norm(x, x[0]),
    "group_norm": lambda x: nn.group_norm(x, 2, x[0], x[1]),
    "embedding": lambda x: nn.embedding(x, np.array([1, 1, 4])),
    "attention": lambda x: nn.attention(heads(x), heads(x)[:, :, :1], np.cos(heads(x))[:, :, :1], causal=True),
    "masked attention": lambda x: nn.attention(*[heads(x)] * 3, x[:3, :3], dropout=0.3, random=nn.Random(0)),
    "rotary": lambda x: nn.rotary(heads(x)),
    "conv2d": lambda x: nn.conv2d(heads(x), x.reshape(2, 3, 2, 2), padding=1),
    "cross_entropy": lambda x: nn.cross_entropy(x, np.array([0, 1, -100, 3, 2, 0]), label_smoothing=0.1),
    "squared_l2_norm": nn.squared_l2_norm,
    "dropout": lambda x: nn.Random(0).dropout(x, 0.3),
    "experts": experts,
    "parallel": lambda x: nn.row_parallel_linear(
        nn.column_parallel_linear(x, x.T, mesh="x=2", axis="x"), x, mesh="x=2", axis="x"
    ),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_second_derivatives(layer):
    assert_slope(lambda x: np.cos(spmd.grad(lambda x: np.sin(layer(x) / 3).sum())(x) + X).sum(), X)


def test_a_function_with_no_rule_splits_the_dims_that_it_loops_over(tmp_path):
    def loops(x):
        return np.fft.rfft(x).imag, np.quantile(x, [0.1, 0.6], 1), np.linalg.solve(x.reshape(6, 2, 2), x[:, :2, None])

    planned(loops, X).save(tmp_path / "plan.json")
    plan = spmd.load_plan(tmp_path / "plan.json")
    assert not plan.collectives
    for found, wanted in zip(plan(X), loops(X)):
        np.testing.assert_allclose(found, wanted)
    assert kinds(planned(lambda x: np.fft.fftn(x), X)) == ["all_to_all"]


def test_a_tall_system_is_solved_and_saved(tmp_path):
    def fit(x):
        return np.linalg.lstsq(x[:, :2], x[:, 2])[:2], np.histogram(x, 3)

    planned(fit, tall := np.random.default_rng(0).normal(size=(90, 3))).save(tmp_path / "plan.json")
    for ours, theirs in zip(spmd.load_plan(tmp_path / "plan.json")(tall), fit(tall)):
        for found, wanted in zip(ours, theirs):
            np.testing.assert_allclose(found, wanted)
