"""A rewrite keeps the value of the function as it is written, whatever the numbers."""

import numpy as np
import pytest

import spmd

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def unshifted_softmax(scores):
    powers = np.exp(scores)
    return powers / powers.sum(-1, keepdims=True)


def planned(function, *args, fused=("flash_attention",), **options):
    plan = spmd.plan(function, *args, mesh="x=2", **options)
    assert [fusion.pattern for fusion in plan.fused] == [*fused]
    return plan(*args)


MASKS = {
    "where": lambda s, fill: np.where(np.tri(len(s), dtype=bool), s, fill),
    "where-not": lambda s, fill: np.where(~np.tri(len(s), dtype=bool), fill, s),
    "added": lambda s, fill: s + np.triu(np.full(s.shape, fill, s.dtype), 1),
}


def test_a_finite_fill_can_outweigh_the_scores_that_are_shown():
    def attend(q, k, v):
        return softmax(MASKS["where"](q @ k.T, -1e4)) @ v

    result = planned(attend, np.full((2, 2), 100.0), np.full((2, 2), -100.0), np.eye(2))
    np.testing.assert_array_equal(result, [[0, 1], [0.5, 0.5]])


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("fill", [-1e4, -np.inf])
@pytest.mark.parametrize(
    ("operand", "value"),
    [(0, 1.0), (0, 3e4), (0, -3e4), (1, 3e4), (1, np.inf), (1, np.nan), (2, np.inf), (2, np.nan)],
)
def test_hidden_keys_count_as_they_do_in_the_function(mask, fill, operand, value):
    def attend(q, k, v):
        out = softmax(mask(q @ k.T, fill)) @ v
        return out.sum(), out

    args = np.random.default_rng(0).uniform(0.5, 1, (3, 40, 2))
    args[operand, -1 if operand else slice(None)] *= value
    gradients, out = planned(spmd.grad(attend, (0, 1, 2), has_aux=True), *args, layouts={"q": "x,_"})
    np.testing.assert_allclose(out, attend(*args)[1], atol=1e-9)
    if np.isfinite(value):
        for actual, expected in zip(gradients, spmd.grad(attend, (0, 1, 2), has_aux=True)(*args)[0]):
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_a_row_that_is_all_hidden_stays_nan():
    def attend(q, shown):
        return softmax(np.where(shown, q @ q.T, -np.inf)) @ q

    args = np.eye(2), np.array([[False, False], [True, True]])
    np.testing.assert_allclose(planned(attend, *args), attend(*args))


def test_a_softmax_without_its_maximum_overflows_and_underflows():
    def attend(q, k):
        return unshifted_softmax(q @ k.T) @ k

    args = np.float32([[1], [100], [-200]]), np.float32([[1], [2]])
    assert np.isnan(attend(*args)).ravel().tolist() == [False, True, True]
    np.testing.assert_allclose(planned(attend, *args), attend(*args), rtol=1e-6)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, wide: softmax(q @ q.T + (wide[:, :1] - 1e9)) @ q,
        lambda q, wide: softmax(np.where(wide > 9, q @ q.T / np.sqrt(2), -1e300)) @ q,
        lambda q, wide: softmax(q @ q.T) @ (wide * 1e300),
    ],
    ids=["bias", "fill", "values"],
)
def test_float64_that_joins_float32_scores_is_not_narrowed(attend):
    args = np.float32([[1, 0], [0, 2]]), np.eye(2)
    np.testing.assert_allclose(planned(attend, *args), attend(*args), rtol=1e-6)


def test_a_constant_that_is_only_near_a_patterns_does_not_match():
    def nearly_gelu(x):
        return 0.504 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))

    x = np.float16([1, 50])
    np.testing.assert_array_equal(planned(nearly_gelu, x, fused=()), nearly_gelu(x))


def test_weights_are_counted_before_they_are_added_to_a_total():
    def function(total, index, weights):
        return total + np.bincount(index, weights, minlength=2)

    args = np.ones(2), np.zeros(2, int), np.array([1e30, -1e30])
    np.testing.assert_array_equal(planned(function, *args, fused=()), [1, 1])
