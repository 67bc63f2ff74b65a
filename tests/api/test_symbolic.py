from unittest import mock

import numpy as np
import pytest

import spmd
from spmd import ArraySpec, nn
from spmd.api import origin

RNG = np.random.default_rng(0)


def check_at_sizes(function, shapes, sizes, **options):
    """Plans once with names, then checks at each set of sizes. Returns the plan and how often it traced."""
    with mock.patch.object(origin, "trace", wraps=origin.trace) as traces:
        plan = spmd.plan(lambda *xs: function(*xs), *(ArraySpec(x, float) for x in shapes), strict=True, **options)
        for bound in sizes:
            plan.check(*(RNG.normal(size=[bound.get(size, size) for size in shape]) for shape in shapes))
    return plan, traces.call_count


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("has_scale", "has_bias"), [(True, True), (True, False), (False, True), (False, False)])
def test_the_group_norm_gradient_runs_at_three_sizes_from_one_trace(has_scale, has_bias, in_place):
    def gradients(x, scale, bias, dy):
        def loss(x, scale, bias, dy):
            return (nn.group_norm(x, 2, scale if has_scale else None, bias if has_bias else None) * dy).sum()

        dx, *others = spmd.grad(loss, (0, 1, 2))(x, scale, bias, dy)
        if in_place:
            dy[...] = dx
        return dx, *others

    image = ("batch", 4, "height", 3)
    sizes = [{"batch": 1, "height": 2}, {"batch": 4, "height": 5}, {"batch": 7, "height": 1}]
    layouts = {"xs.0": "dp,_,rows,_"}
    _, traces = check_at_sizes(gradients, [image, (4,), (4,), image], sizes, mesh="dp=2,rows=2", layouts=layouts)
    assert traces == 1


@pytest.mark.parametrize("norm_first", [True, False])
def test_the_gradient_of_an_attention_block_runs_at_three_sizes_from_one_trace(norm_first):
    def loss(x, qkv, out, scale, bias):
        batch, seq, _ = x.shape
        y = nn.layer_norm(x, scale, bias) if norm_first else x
        q, k, v = (part.reshape(batch, seq, 2, -1) for part in np.split(y @ qkv, 3, -1))
        y = x + nn.attention(q, k, v, causal=True).reshape(x.shape) @ out
        return np.sin(y if norm_first else nn.layer_norm(y, scale, bias)).mean()

    shapes = [("batch", "seq", 8), (8, 24), (8, 8), (8,), (8,)]
    sizes = [{"batch": 1, "seq": 4}, {"batch": 3, "seq": 3}, {"batch": 4, "seq": 70}]
    layouts = {"xs.0": "dp,_,_", "xs.1": "_,(3)(8:tp)"}
    plan, traces = check_at_sizes(spmd.grad(loss, range(5)), shapes, sizes, mesh="dp=2,tp=2", layouts=layouts)
    assert traces == 1
    assert "float64[batch,seq,24]" in str(plan)


def test_sizes_take_part_in_arithmetic():
    def function(x):
        n = x.shape[0]
        halves = x[: n // 2].sum() - x[n // 2 :].sum()
        return np.diff(x, axis=0).ravel() / np.sqrt(n) + n**0.5 + halves, np.arange(n) @ x + np.zeros((n, 1)), 1 / n

    plan, traces = check_at_sizes(function, [("n", 3)], [{"n": 5}, {"n": 8}], mesh="x=2", layouts={"xs": "x,_"})
    assert traces == 1
    assert "float64[3*n-3]" in str(plan)


def test_a_size_at_which_the_function_takes_another_path_is_traced_again():
    def function(x):
        return x[2:] if x.shape[0] > 4 else -x

    assert check_at_sizes(function, [("n",)], [{"n": 9}, {"n": 3}, {"n": 5}], mesh="x=2")[1] == 2


def test_sizes_with_one_name_must_agree():
    plan = spmd.plan(np.add, ArraySpec(("n",), float), ArraySpec(("n",), float), mesh="x=2")
    with pytest.raises(spmd.Error, match=r"is float64\[4\], but the plan was made for float64\[n\] with n=3"):
        plan(np.ones(3), np.ones(4))


def test_python_cannot_loop_over_a_symbol():
    with pytest.raises(spmd.Error, match=r"test_symbolic.py:\d+: The size n is symbolic"):
        spmd.plan(lambda x: [x[i] for i in range(x.shape[0])], ArraySpec(("n",)), mesh="x=2")
