"""Each layer against its dense form in plain NumPy, in values and gradients, on sizes that no mesh divides."""

import numpy as np
import pytest

import spmd
from spmd import nn
from support import kinds

MESHES = pytest.mark.parametrize("mesh", ["tp=2", "dp=2,tp=3"])
BOTH = (False, True)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_matches(layer, dense, floats, mesh):
    def with_gradients(function):
        loss = lambda arrays: (np.sin(y := function(*arrays)).sum(), y)  # noqa: E731
        return spmd.grad(loss, has_aux=True)

    grads, y = spmd.plan(with_gradients(layer), floats, mesh=mesh)(floats)
    np.testing.assert_allclose(y, dense(*floats), atol=1e-12)
    for actual, expected in zip(grads, with_gradients(dense)(floats)[0], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def dense_linear(x, weight, bias=0):
    return x @ weight + bias


@MESHES
@pytest.mark.parametrize("bias", BOTH)
@pytest.mark.parametrize("sequence_parallel", BOTH)
@pytest.mark.parametrize("flag", BOTH)
@pytest.mark.parametrize(
    ("layer", "option"), [(nn.column_parallel_linear, "gather_output"), (nn.row_parallel_linear, "input_is_parallel")]
)
def test_a_linear_layer_matches_its_dense_form(layer, option, flag, sequence_parallel, bias, mesh):
    floats = [normal(3, 5, 7), normal(7, 5), normal(5)][: 2 + bias]
    options = {option: flag, "sequence_parallel": sequence_parallel, "mesh": mesh}
    assert_matches(lambda *arrays: layer(*arrays, **options), dense_linear, floats, mesh)


@MESHES
@pytest.mark.parametrize("sequence_parallel", BOTH)
def test_the_embedding_matches_indexing(mesh, sequence_parallel):
    ids = np.random.default_rng(0).integers(7, size=(3, 5))
    options = {"sequence_parallel": sequence_parallel, "mesh": mesh}
    assert_matches(lambda t: nn.vocab_parallel_embedding(t, ids, **options), lambda t: t[ids], [normal(7, 4)], mesh)


@MESHES
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_matches_its_formula(mesh, smoothing):
    labels = np.random.default_rng(0).integers(7, size=(3, 5))
    target = (np.eye(7)[labels] * (1 - smoothing) + smoothing / 7) * (labels != 2)[..., None]

    def dense(logits):
        return -(target * (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))).sum() / (labels != 2).sum()

    def layer(logits):
        return nn.vocab_parallel_cross_entropy(logits, labels, mesh=mesh, ignore_index=2, label_smoothing=smoothing)

    assert_matches(layer, dense, [normal(3, 5, 7)], mesh)


def test_cross_entropy_exchanges_no_logits():
    args = normal(4, 1000), np.arange(4)
    plan = spmd.plan(lambda x, y: nn.vocab_parallel_cross_entropy(x, y, mesh="tp=2"), *args, mesh="tp=2")
    assert str(plan.layouts["x"]) == "_,tp"
    assert 0 < plan.bytes_received < 200


@pytest.mark.parametrize(
    ("sequence_parallel", "forward", "backward"),
    [
        (False, ["all_reduce"], ["all_reduce"]),
        (True, ["all_gather", "reduce_scatter"], ["all_gather", "reduce_scatter"]),
    ],
)
def test_a_megatron_mlp_has_megatrons_collectives(sequence_parallel, forward, backward):
    options = {"mesh": "dp=2,tp=2", "sequence_parallel": sequence_parallel}

    def loss(x, w1, b1, w2, b2):
        hidden = nn.gelu(nn.column_parallel_linear(x, w1, b1, gather_output=False, **options))
        return np.square(nn.row_parallel_linear(hidden, w2, b2, input_is_parallel=True, **options)).sum()

    args = normal(4, 6, 8), normal(8, 32), normal(32), normal(32, 8), normal(8)
    stream = "dp,tp,_" if sequence_parallel else "dp,_,_"
    step = spmd.grad(loss, argnums=range(5))
    plan = spmd.plan(step, *args, mesh="dp=2,tp=2", layouts={"x": stream}, out_layouts={"0": stream})
    on_activations = [(c.backward, c.kind) for c in plan.collectives if len(c.shape) == 3]
    assert on_activations == [(False, kind) for kind in forward] + [(True, kind) for kind in backward]
    assert [str(plan.layouts[name]) for name in ("w1", "b1", "w2", "b2")] == ["_,tp", "tp", "tp,_", "_"]


@pytest.mark.parametrize(("gather_output", "layout", "moves"), [(True, "_,_", ["all_gather"]), (False, "_,tp", [])])
def test_gather_output_decides_the_layout_of_the_result(gather_output, layout, moves):
    def layer(x, w):
        return nn.column_parallel_linear(x, w, mesh="tp=2", gather_output=gather_output)

    plan = spmd.plan(layer, normal(4, 6), normal(6, 8), mesh="tp=2")
    assert (str(plan.out_layouts), kinds(plan)) == (layout, moves)


def test_an_axis_that_the_mesh_lacks_is_refused():
    with pytest.raises(spmd.Error, match="'tp'"):
        nn.column_parallel_linear(normal(2, 2), normal(2, 2), mesh="model=2")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("mesh", ["tp=1", "tp=2"])
def test_a_large_vocabularys_unlikely_tokens_count_in_float32(mesh, order):
    logits, labels = np.full((2, 200_000), -17, "float32", order), np.zeros(2, int)
    logits[:, 0] = 0

    def loss(logits):
        return nn.vocab_parallel_cross_entropy(logits, labels, mesh=mesh)

    for actual in (loss(logits), spmd.plan(loss, logits, mesh=mesh)(logits)):
        assert float(actual) == pytest.approx(np.log1p(199_999 * np.exp(-17)), abs=5e-6)
