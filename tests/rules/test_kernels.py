"""The tuned kernels at sizes and values that the ops' small examples do not reach."""

import numpy as np
import pytest

import spmd
from spmd import nn

RNG = np.random.default_rng(0)
EXTREMES = [0, 1e-30, -20, 20, -90, 90, -1e4, 1e4, np.nan]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("value", [*EXTREMES, -np.inf])
@pytest.mark.parametrize(
    "function", [nn.gelu, nn.softmax, nn.layer_norm, lambda x: nn.cross_entropy(x, np.array([0, 1, 36]))]
)
def test_extreme_values_and_nans_come_out_as_in_numpy(function, value, dtype):
    x = RNG.normal(size=(3, 37)).astype(dtype)
    x[1, 20] = value
    both = spmd.value_and_grad(lambda x: np.sin(y := function(x)).sum() + 0 * y.sum())
    spmd.plan(lambda x: function(x), x, mesh="x=1").check(x)
    if abs(value) < 100:
        spmd.plan(both, x, mesh="x=1").check(x)


@pytest.mark.parametrize("causal", [True, False])
def test_attention_over_several_tiles(causal):
    def loss(q, k, v, mask):
        return np.sin(nn.attention(q, k, v, mask, causal=causal, dropout=0.1, random=nn.Random(1))).sum()

    shapes = (2, 300, 8, 4), (2, 300, 4, 4), (2, 300, 4, 4), (300, 300)
    args = [RNG.normal(size=shape) for shape in shapes]
    for layout in ("_,_,_,_", "_,x,_,_"):
        spmd.plan(spmd.value_and_grad(loss, (0, 1, 2)), *args, mesh="x=2", layouts={"q": layout}).check(*args)


def test_attention_is_the_textbook_formula():
    q, k, v = RNG.normal(size=(3, 2, 5, 3, 4))
    scores = np.einsum("bshd,bthd->bhst", q, k) / 2 + np.triu(np.full((5, 5), -np.inf), 1)
    weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    np.testing.assert_allclose(nn.attention(q, k, v, causal=True), np.einsum("bhst,bthd->bshd", weights, v))


def test_conv2d_is_the_textbook_formula():
    x, w = RNG.normal(size=(2, 4, 7, 6)), RNG.normal(size=(6, 2, 3, 2))
    padded, expected = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), np.zeros((2, 6, 3, 3))
    for f, i, j in np.ndindex(6, 3, 3):
        patch = padded[:, f // 3 * 2 : f // 3 * 2 + 2, 2 * i : 2 * i + 5 : 2, 2 * j : 2 * j + 3 : 2]
        expected[:, f, i, j] = (patch * w[f]).sum((1, 2, 3))
    np.testing.assert_allclose(nn.conv2d(x, w, stride=2, padding=1, dilation=2, groups=2), expected)


def test_the_loss_gradient_sums_to_zero_however_large_the_logits():
    # GPT-2's logits lie near -100, where a float32 log-sum-exp is off by 4e-6.
    logits, labels = (RNG.normal(size=(40, 500)) - 100).astype(np.float32), np.arange(40)
    gradient = spmd.grad(lambda x: nn.cross_entropy(x, labels) * 40)
    plans = (spmd.plan(gradient, logits, mesh="x=2", layouts={"x": layout}) for layout in ("_,x", "x,_"))
    for run in (gradient, *plans):
        assert np.abs(np.asarray(run(logits)).sum(1, np.float64)).max() < 5e-7


@pytest.mark.parametrize("find", [np.argmax, np.argmin])
def test_the_first_nan_or_else_the_first_extreme_is_found(find):
    x = RNG.choice([0, 1, -np.inf, np.inf, np.nan], (203, 5))
    np.testing.assert_array_equal(spmd.plan(lambda x: find(x, 1), x, mesh="x=1")(x), find(x, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("equation", ["mk,kn->mn", "km,kn->mn", "mk,nk->mn", "bmk,bnk->bmn"])
@pytest.mark.parametrize("rows", range(36, 42))
def test_small_products_with_ragged_edges(rows, equation, dtype):
    sizes = {"b": 3, "m": rows, "k": 29, "n": 43}
    x, y = (RNG.normal(size=[sizes[c] for c in term]).astype(dtype) for term in equation.split("->")[0].split(","))
    spmd.plan(lambda x, y: np.einsum(equation, x, y), x, y, mesh="x=1").check(x, y)


def test_a_sum_of_rows_has_numpys_bits():
    x = RNG.normal(size=(7, 50, 37)).astype(np.float32)
    for given in (x, np.asfortranarray(x)[:, ::-1]):
        for function in (lambda x: x.sum((0, 1)), lambda x: x.sum(0, keepdims=True)):
            np.testing.assert_allclose(spmd.plan(function, x, mesh="x=1")(given), function(given), atol=1e-4)
    np.testing.assert_array_equal(spmd.plan(lambda x: x.sum(0), x, mesh="x=1")(x), x.sum(0))
