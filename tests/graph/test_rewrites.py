"""Patterns that are applied before the gradient. Every check compares with the plain, unfused NumPy function."""

import tracemalloc

import numpy as np
import pytest

import spmd
from spmd import nn


def fired(plan):
    return [fusion.pattern for fusion in plan.fused]


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def causal(seq):
    return np.tril(np.ones((seq, seq), bool))


def separate(qkv, mask):
    q, k, v = (qkv[:, :, i].transpose(0, 2, 1, 3) for i in range(3))
    return (softmax(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])) @ v).transpose(0, 2, 1, 3)


def packed_with_scaled_queries(qkv, mask):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return (nn.softmax((q * 0.5) @ k.mT + mask) @ v).transpose(0, 2, 1, 3)


def causal_with_where(qkv, mask):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return softmax(np.where(causal(q.shape[2]), 0.5 * (q @ k.mT), -1e9)) @ v


def causal_by_addition(qkv, mask):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return softmax(q @ k.mT + np.triu(np.full((q.shape[2],) * 2, -np.inf, q.dtype), 1)) @ v


def a_window_is_not_causal(qkv, mask):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return softmax(np.where(np.triu(causal(q.shape[2]), -1), q @ k.mT, -np.inf)) @ v


def padding_that_hides_whole_rows(qkv, mask):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return softmax(np.where(mask[..., :1] > 0, -1e30, q @ k.mT + mask)) @ v


def with_einsum(qkv, mask):
    q, k, v = np.unstack(qkv, axis=2)
    return np.einsum("bhqk,bkhd->bqhd", softmax(np.einsum("bqhd,bkhd->bhqk", q, k) * 0.3), v)


def with_one_key_head_and_a_trained_scale(qkv, mask):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return softmax(q @ k[:, :1].mT * mask.mean()) @ v[:, :1]


def without_heads(qkv, mask):
    q, k, v = qkv[:, :, :, 0].transpose(2, 0, 1, 3)
    powers = np.exp(q @ k.mT)
    return powers / powers.sum(-1)[..., None] @ v


def with_dropout(qkv, mask):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    return nn.Random(3).dropout(softmax(q @ k.mT), 0.3) @ v


FORMS = [
    separate, packed_with_scaled_queries, causal_with_where, causal_by_addition, a_window_is_not_causal,
    padding_that_hides_whole_rows, with_einsum, with_one_key_head_and_a_trained_scale, without_heads, with_dropout,
]  # fmt: skip


def training(form):
    return spmd.value_and_grad(lambda qkv, mask: np.sin(form(qkv, mask)).sum(), argnums=(0, 1))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seq", [5, 3], ids=["seq>heads", "seq==heads"])
@pytest.mark.parametrize(("mesh", "layout"), [("x=1", "..."), ("dp=2,tp=2", "dp,_,_,tp,_")], ids=["whole", "sharded"])
def test_attention_by_hand_becomes_flash_attention_with_the_same_values_and_gradients(form, seq, mesh, layout):
    args = normal(2, seq, 3, 3, 4), normal(2, 1, seq, seq)
    plan = spmd.plan(training(form), *args, mesh=mesh, layouts={"qkv": layout})
    assert fired(plan) == ["flash_attention"]
    assert plan.check(*args) < 1e-12


@pytest.mark.parametrize("form", FORMS)
def test_attention_fires_in_float32_and_without_a_gradient(form):
    args = normal(2, 5, 3, 3, 4, dtype="float32"), normal(2, 1, 5, 5, dtype="float32")
    for function in (form, training(form)):
        plan = spmd.plan(function, *args, mesh="sp=2", layouts={"qkv": "_,sp,..."})
        assert fired(plan) == ["flash_attention"]
        plan.check(*args)


@pytest.mark.parametrize("form", [separate, causal_with_where, causal_by_addition])
def test_the_memory_of_attention_by_hand_grows_with_the_sequence_and_not_its_square(form):
    def peak(seq, fuse):
        args = normal(1, seq, 3, 4, 32, dtype="float32"), np.zeros(1, "float32")
        tracemalloc.start()
        spmd.plan(training(form), *args, mesh="x=1", fuse=fuse)(*args)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(8, True)
    assert peak(2000, True) < 11 * peak(200, True)
    assert peak(1000, False) > 30 * peak(100, False)


def test_attention_whose_weights_are_used_elsewhere_is_left_alone():
    def with_weights(q, k, v):
        weights = softmax(q @ k.mT)
        return (weights @ v).sum(), weights

    args = [normal(2, 3, 3, size) for size in (4, 4, 5)]
    for function in (with_weights, spmd.grad(with_weights, has_aux=True)):
        plan = spmd.plan(function, *args, mesh="x=2", layouts={"q": "x,..."})
        assert fired(plan) == []
        plan.check(*args)


def test_a_gradient_of_a_gradient_is_left_alone():
    second = spmd.grad(lambda qkv: np.square(training(causal_with_where)(qkv, np.zeros(1))[1][0]).sum())
    plan = spmd.plan(second, qkv := normal(2, 5, 3, 3, 4), mesh="x=2", layouts={"qkv": "x,..."})
    assert "flash_attention" not in fired(plan)
    plan.check(qkv)


def test_a_softmax_over_the_queries_is_not_attention():
    args = [normal(2, 3, 3, 3)] * 3
    assert fired(spmd.plan(lambda q, k, v: nn.softmax(q @ k.mT, -2) @ v, *args, mesh="x=1")) == []


def test_a_padding_mask_of_minus_1e9_leaves_the_gradient_of_a_hidden_row_right():
    q, mask = normal(1, 4, 2, 3, dtype="float32"), np.full((1, 1, 4, 4), -1e9, "float32")
    gradient = spmd.grad(lambda v, q, mask: nn.attention(q, q, v, mask).sum())
    np.testing.assert_allclose(gradient(q, q, mask), 1, rtol=1e-6)
    np.testing.assert_allclose(spmd.plan(gradient, q, q, mask, mesh="x=1")(q, q, mask), 1, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("gelu", "fires"),
    [
        (lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), True),
        (lambda x: x * (0.5 * (np.tanh((x * x * x * 0.044715 + x) * 0.7978845608028654) + 1)), True),
        (lambda x: 0.5 * x * (1 + np.tanh(0.8 * (x + 0.044715 * x**3))), False),
    ],
)
def test_gelu_by_hand_becomes_the_op_only_with_its_own_constants(gelu, fires, dtype):
    x = normal(5, 3, dtype=dtype)
    plan = spmd.plan(spmd.grad(lambda x: gelu(x).sum()), x, mesh="x=2", layouts={"x": "x,_"})
    assert fired(plan) == ["gelu"] * fires
    plan.check(x)


@spmd.pattern("x / (1 + exp(-x)) * value", where=lambda x, value: x.shape == value.shape)
def gated(x, value):
    return nn.swiglu(x, value)


@pytest.mark.parametrize(("width", "expected"), [(3, ["gated"]), (1, [])])
def test_a_user_declares_a_pattern_with_a_constraint(width, expected):
    step = spmd.grad(lambda x, y: (y * (x / (np.exp(-x) + 1))).sum(), argnums=(0, 1))
    args = normal(4, 3), normal(4, width) + 1
    plan = spmd.plan(step, *args, mesh="x=2", layouts={"x": "x,_"}, fuse=[gated])
    assert fired(plan) == expected
    assert ("Fused: 1 x gated at test_rewrites.py" in str(plan)) == bool(expected)
    plan.check(*args)


def test_a_result_of_another_shape_is_refused():
    wrong = spmd.pattern("exp(x)", name="wrong")(lambda x: x.sum())
    with pytest.raises(spmd.Error, match=r"wrong gives float64\[\] in place of float64\[3\]"):
        spmd.plan(lambda x: np.exp(x), normal(3), mesh="x=1", fuse=[wrong])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("expp(x)", "Did you mean 'exp'"),
        ("max(x, axes=1)", "Did you mean 'axis'"),
        ("x +", "Cannot read the pattern"),
        ("", "Cannot read the pattern"),
        ("x.T", "Cannot read 'x.T'"),
        ("x | exp(x)", "would match any value"),
        ("exp(y)", "has no 'x'"),
    ],
)
def test_a_bad_source_is_refused(source, message):
    with pytest.raises(spmd.Error, match=message):
        spmd.pattern(source)(lambda x: x)
