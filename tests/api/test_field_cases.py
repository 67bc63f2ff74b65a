"""Small inputs on which other sharding systems have failed their users.

Those that need real ranks are in `tests/launch`.
"""

import tracemalloc

import numpy as np
import pytest

import spmd
from spmd import nn
from spmd.train.defaults import PRESETS
from spmd.train.model import Config
from spmd.train.models.gpt2 import GPT2
from spmd.train.optimizer import global_norm
from spmd.train.run.recipe import Recipe
from support import kinds


def run(function, *pairs, mesh="x=2", **options):
    """`pairs` are (array, layout). A list of arrays holds each rank's block."""
    arrays = [spmd.from_local(x, mesh, layout) if isinstance(x, list) else x for x, layout in pairs]
    layouts = {f"xs.{index}": layout for index, (_, layout) in enumerate(pairs)}
    return spmd.plan(lambda *xs: function(*xs), *arrays, mesh=mesh, layouts=layouts, strict=True, **options)(*arrays)


def on_every_rank(x):
    return [block.tolist() for block in x.blocks.values()]


PARTS = [np.array([1.0, 5]), np.array([4.0, -3])], "_/sum:x"


def test_a_constant_is_added_to_a_partial_sum_once():
    assert on_every_rank(run(lambda a: a.sum() + 10, (np.arange(10.0).reshape(10, 1), "x,_"))) == [55, 55]


def test_a_partial_sum_is_reduced_before_a_maximum():
    assert float(run(np.max, PARTS)) == 5
    assert np.asarray(run(lambda a: np.maximum(a, 0), PARTS)).tolist() == [5, 2]


def test_a_value_that_is_partial_on_two_axes_is_scattered_over_one():
    parts = [np.full(4, rank + 1.0) for rank in range(4)]
    assert on_every_rank(run(lambda a: a, (parts, "_/sum:x+y"), mesh="x=2,y=2", out_layouts="y")) == [[10, 10]] * 4


def test_a_row_parallel_bias_counts_once():
    assert float(run(lambda a, b: a @ b + 100, (np.ones((1, 4)), "_,x"), (np.ones((4, 1)), "x,_"))) == 104


def test_a_partial_sum_is_reduced_before_a_cast():
    parts = [np.array([0.5, 1.0]), np.array([0.5, -1.0])], "_/sum:x"
    assert np.asarray(run(lambda a: a.astype(int), parts)).tolist() == [1, 0]
    assert np.asarray(run(lambda a: a.astype(bool), parts)).tolist() == [True, False]


@pytest.mark.parametrize(("rows", "mean"), [(3, 5.5), (1, 1.5)], ids=["uneven", "empty"])
def test_a_mean_weighs_blocks_by_their_size(rows, mean):
    assert float(run(np.mean, (np.arange(4.0 * rows).reshape(rows, 4), "x,_"))) == mean


def test_the_mean_loss_weighs_ranks_by_their_valid_tokens():
    losses, labels = np.array([2.0] * 9 + [10.0] * 9), np.array([0] + [-100] * 8 + [0] * 9)
    logits = np.stack([np.zeros(18), np.log(np.expm1(losses))], 1)
    assert float(run(nn.cross_entropy, (logits, "x,_"), (labels, "x"))) == pytest.approx(9.2)


def test_the_global_norm_counts_a_replicated_gradient_once():
    assert (
        float(run(lambda a, b: global_norm({"a": a, "b": b}), (np.ones(16), "x"), (np.ones(9), "_"), mesh="x=4")) == 5
    )


def test_the_global_norm_counts_a_gradient_on_two_stages_once():
    def norm(tied):
        first = spmd.constrain(tied / 2, "_", spmd.ProcessMesh([0], x=1))
        last = spmd.constrain(tied / 2, "_", spmd.ProcessMesh([1], x=1))
        return global_norm({"tied": spmd.constrain(first + last, "_")})

    assert float(run(norm, (np.ones(800), "_"))) == pytest.approx(28.28, abs=0.01)


def test_cross_entropy_over_a_split_vocabulary():
    smoothed = run(lambda x: nn.cross_entropy(x, np.array([2]), label_smoothing=0.1), (np.arange(8.0)[None], "_,x"))
    assert on_every_rank(smoothed) == pytest.approx([5.3083] * 2, abs=1e-4)
    uneven = run(lambda x: nn.cross_entropy(x, np.array([6])), (np.zeros((1, 7)), "_,x"))
    assert float(uneven) == pytest.approx(np.log(7))


@pytest.mark.parametrize(
    ("mesh", "layout"), [("x=1", "_,_"), ("x=2", "x,_"), ("x=4", "_,x"), ("x=2,y=2", "y,(2)(4:x)")]
)
def test_random_numbers_do_not_depend_on_the_layout(mesh, layout):
    def draw(x):
        random = nn.Random(7)
        return random.dropout(x, 0.5), random.normal((8, 8))

    expected = draw(np.ones((8, 8)))
    assert 16 < np.count_nonzero(expected[0]) < 48
    for actual, wanted in zip(run(draw, (np.ones((8, 8)), layout), mesh=mesh, out_layouts=(layout, layout)), expected):
        np.testing.assert_array_equal(actual, wanted)


def test_the_bias_gradient_of_layer_norm_sums_over_all_ranks():
    def bias_gradient(x, dy):
        return spmd.grad(lambda bias: (nn.layer_norm(x, np.ones(2), bias) * dy).sum())(np.zeros(2))

    rows = np.arange(8.0).reshape(4, 2), "x,_"
    assert on_every_rank(run(bias_gradient, rows, rows)) == [[12, 16]] * 2


def test_a_tied_table_gets_both_gradients():
    gradient = run(spmd.grad(lambda e: (e[[0]] @ e.T).sum()), (np.ones((4, 2)), "x,_"))
    assert np.asarray(gradient).tolist() == [[5, 5], [1, 1], [1, 1], [1, 1]]


def test_a_tied_table_has_one_optimizer_state():
    state = Recipe().step(GPT2.from_config(Config(PRESETS["demo"] | {"vocab_size": 7}, "demo"))).first_state
    assert [name for name, moment in state["first"].items() if 7 in moment.shape] == ["transformer.wte.weight"]


@pytest.mark.parametrize("mesh", ["x=1", "x=4"])
def test_a_fused_weight_is_loaded_in_order(tmp_path, mesh):
    fused = spmd.from_local([np.array([0, 1, 4, 5]), np.array([2, 3, 6, 7])], "x=2", "(2)(4:x)")
    spmd.save(tmp_path, {"w": fused}, step=0, mesh="x=2")
    loaded = spmd.load(tmp_path, {"w": np.arange(8)}, mesh=mesh, layouts={"w": "x"})["w"]
    assert np.concatenate(on_every_rank(loaded)).tolist() == list(range(8))


def test_flattening_with_an_empty_block():
    a = np.arange(6.0 * 256).reshape(6, 256)
    np.testing.assert_array_equal(run(lambda a: a.reshape(-1), (a, "x,_"), mesh="x=4"), a.reshape(-1))


def test_a_split_sequence_passes_through_a_flattened_product():
    args = np.ones((2, 8, 4)), np.ones((4, 4))
    plan = spmd.plan(lambda a, w: (a.reshape(16, 4) @ w).reshape(2, 8, 4), *args, mesh="x=2", layouts={"a": "_,x,_"})
    assert (str(plan.out_layouts), kinds(plan)) == ("_,x,_", [])
    plan.check(*args)


def test_an_uneven_constraint_is_kept():
    y = run(lambda a: spmd.constrain(a, "x,_"), (np.ones((17, 16)), "_,_"), mesh="x=8")
    assert [len(block) for block in y.blocks.values()] == [3, 3, 3, 3, 3, 2, 0, 0]


def test_several_axes_on_one_dim():
    assert on_every_rank(run(lambda a: a, (np.arange(8), "y+x"), mesh="x=2,y=2")) == [[0, 1], [4, 5], [2, 3], [6, 7]]
    a = np.arange(15).reshape(5, 3)
    y = run(lambda a: a, (a, "x+y,_"), mesh="x=2,y=2")
    assert [len(block) for block in y.blocks.values()] == [2, 1, 1, 1]
    np.testing.assert_array_equal(y, a)


def test_a_reshard_moves_only_the_missing_elements():
    spec = spmd.ArraySpec((16, 16, 16), "int8")
    assert (
        spmd.plan(lambda a: a, spec, mesh="x=4,y=2", layouts={"a": "y,_,x"}, out_layouts="_,x+y,_").bytes_received
        == 448
    )


def test_planning_allocates_nothing():
    spec = spmd.ArraySpec((1, 131072, 28672))
    tracemalloc.start()
    plan = spmd.plan(lambda a, b: a * b + np.zeros(a.shape, a.dtype), spec, spec, mesh="x=2", layouts={"a": "_,x,_"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert str(plan.out_layouts) == "_,x,_"
    assert peak < 20e6


def test_a_partial_float16_stays_float16():
    total = np.asarray(run(lambda a: a, ([np.float16([1]), np.float16([2])], "_/sum:x")))
    assert (total.dtype, total.tolist()) == (np.float16, [3])
