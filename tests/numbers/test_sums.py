"""Partial values give NumPy's floats: near overflow, with infinities and signed zeros, and in half precision."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import spmd
from spmd import nn
from support import kinds, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CANCELLING = np.float32([[1e30] * 4, [-1e30] * 4])
HALF = np.float16([40000, 40000, -40000, -39000])
ODD = [-0.0, 0.0, np.inf, -np.inf, np.nan, -1.5]


def run(function, *args, layouts, mesh="x=2", **options):
    return np.asarray(spmd.plan(function, *args, mesh=mesh, layouts=layouts, **options)(*args))


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{actual} is not {expected}"


@pytest.mark.parametrize("auto", [False, True], ids=["propagated", "searched"])
@pytest.mark.parametrize(
    "scale",
    [
        lambda s, h: s * h,
        lambda s, h: s * 1e10,
        lambda s, h: s / 1e-10,
        lambda s, h: s / (1 / h),
        lambda s, h: s * np.float32([0.5, 1e10, 0.5, 1]),
        lambda s, h: s @ np.full((4, 1), h),
        lambda s, h: np.ldexp(s, 40),
        lambda s, h: np.degrees(np.degrees(np.degrees(np.degrees(np.degrees(s))))),
        lambda s, h: nn.Random(0).dropout(np.broadcast_to(s, (2**12, 4)), 0.9) * h,
    ],
)
def test_large_parts_of_a_small_sum_are_not_scaled_up(scale, auto):
    h = np.float32(1e10)
    assert run(lambda a, h: scale(a.sum(0), h).sum(), CANCELLING, h, layouts={"a": "x,_"}, auto=auto) == 0


@pytest.mark.parametrize("scale", [lambda s: s * np.inf, lambda s: s / 0.0, lambda s: s @ np.full(4, np.inf)])
def test_parts_of_either_sign_do_not_meet_an_infinity(scale):
    a = np.array([[2.0] * 4, [-1.0] * 4])
    assert run(lambda a: scale(a.sum(0)).sum(), a, layouts={"a": "x,_"}) == np.inf


def test_the_parts_of_a_product_are_not_multiplied_further():
    a = np.float32([[1e30] * 4, [1e-30] * 4])
    result = run(lambda a: (a.prod(0) * np.float32([1e20, 1e-20, 1, 1])).prod(), a, layouts={"a": "x,_"})
    assert result == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("negate", [np.negative, lambda s: s * -0.5, lambda s: s * 0.0, lambda s: -0.0 - s])
def test_a_negated_sum_keeps_the_sign_of_its_zero(negate):
    a = np.array([[1.0, 1, 3, 3], [-1, -2, -3, -3]])

    def function(a):
        return negate(a.sum(0))[:2]

    assert_same_bits(run(function, a, layouts={"a": "x,_"}), function(a))


@pytest.mark.parametrize(
    "combine",
    [
        lambda s, t, n: s / 3 + 0.25 * t,
        lambda s, t, n: s - t,
        lambda s, t, n: -s + t,
        lambda s, t, n: s / np.maximum(n, 1) + t,
        lambda s, t, n: s.astype(int) * n + t.astype(int) * 1000,
    ],
    ids=["shrunk", "subtracted", "negated", "counted", "integers"],
)
def test_parts_that_cannot_grow_share_one_reduction(combine):
    dtype = combine(np.ones(1), np.ones(1), np.int64(1)).dtype
    args = np.arange(8, dtype=dtype).reshape(2, 4), np.ones((2, 4), dtype), np.int64(3)
    plan = spmd.plan(lambda a, b, n: combine(a.sum(0), b.sum(0), n), *args, mesh="x=2", layouts={"[ab]": "x,_"})
    assert kinds(plan) == ["all_reduce"]
    plan.check(*args)


def test_a_saved_plan_that_scales_parts_or_halves_them_is_mended_on_loading(tmp_path):
    plan = spmd.load_plan(Path(__file__).with_name("scaled-parts-v1.json"))
    plan.save(tmp_path / "again.json")
    for each in (plan, spmd.load_plan(tmp_path / "again.json")):
        assert [*map(float, each(CANCELLING, np.float32(1e10), HALF))] == [0, 992]


@pytest.mark.parametrize("auto", [False, True], ids=["propagated", "searched"])
@pytest.mark.parametrize(
    "total",
    [
        np.sum,
        lambda x: x.sum() * 0.5 + x[::-1].sum() * 0.5,
        lambda x: np.nansum(x),
        lambda x: x.mean() * 4,
        lambda x: x @ np.ones_like(x),
        lambda x: np.einsum("i,ij->j", x, np.ones((4, 3), x.dtype))[0],
        lambda x: (np.broadcast_to(x, (3, 4)) @ np.ones((4, 3), x.dtype))[0, 0],
        lambda x: np.cumsum(x)[-1],
        lambda x: spmd.grad(lambda b: ((b + np.zeros_like(x)) * x).sum())(np.float16(0)),
        lambda x: spmd.grad(lambda t: (t[np.zeros(4, int)] * x).sum())(np.float16([0]))[0],
    ],
)
def test_float16_is_summed_across_ranks_in_float32(total, auto):
    assert_same_bits(run(lambda x: total(x), HALF, layouts={"x": "x"}, auto=auto), np.float16(992))


@pytest.mark.parametrize("total", [np.sum, lambda x: np.vdot(x, np.ones_like(x))])
def test_bfloat16_is_rounded_once_after_all_its_parts_are_added(total):
    x = np.array([256, 1, -256, 0], ml_dtypes.bfloat16)
    assert run(lambda x: total(x), x, layouts={"x": "x"}) == 1


def test_wide_parts_are_scattered_saved_and_accumulated(tmp_path):
    x = np.tile(HALF[:, None], (3, 1, 4))
    plan = spmd.plan(lambda x: x[0].sum(0), x, mesh="x=2,y=2", layouts={"x": "_,x+y,_"}, out_layouts="x+y")
    plan.save(tmp_path / "plan.json")
    for each in (plan, spmd.load_plan(tmp_path / "plan.json")):
        assert kinds(each) == ["reduce_scatter"]
        assert_same_bits(np.asarray(each(x)), np.float16([992] * 4))
    looped = spmd.plan(lambda x: spmd.optim.accumulate(np.sum, x), x, mesh="x=2", layouts={"x": "_,x,_"})
    assert [collective.count for collective in looped.collectives] == [1]
    assert float(looped(x)) == 12 * 992


def test_a_bfloat16_matrix_product_travels_in_bfloat16():
    x, w = (spmd.ArraySpec(shape, "bfloat16") for shape in ((8, 6), (6, 4)))
    assert spmd.plan(lambda x, w: x @ w, x, w, mesh="x=2", layouts={"x": "_,x"}).bytes_received == 8 * 4 * 2


def test_a_gather_across_ranks_keeps_the_side_of_a_branch_cut():
    z = np.array([1, 1, 1, complex(-4, -0.0)])
    assert run(lambda z, i: np.sqrt(z[i]), z, np.array([3]), layouts={"z": "x", "i": "_"}) == [-2j]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize(
    "move",
    [
        lambda x, i: x[i],
        lambda x, i: x[i, i % 2],
        lambda x, i: np.take_along_axis(x, i[:, None], 0),
        lambda x, i: np.concatenate([x[i], x[:2]]),
        lambda x, i: np.pad(x[i], 1),
        lambda x, i: np.where(i[:, None] > 2, x[i], x[0]),
        lambda x, i: spmd.constrain(x, "_,_/sum:x"),
        lambda x, i: spmd.constrain(x, "_,_/max:x"),
        lambda x, i: spmd.constrain(spmd.constrain(x, "_,_"), "_,_/sum:x"),
    ],
)
def test_moving_elements_keeps_every_bit(move, dtype):
    x = np.array([[complex(a, b) if dtype == "complex64" else a for b in (-0.0, -2)] for a in ODD]).astype(dtype)
    i = np.array([5, 0, 1, 4, 2, 3])
    assert_same_bits(run(move, x, i, layouts={"x": "x,_", "i": "_"}, mesh="x=3"), move(x, i))


@pytest.mark.parametrize("x", [[-0.0] * 400, [-3e38, *[0] * 397, 3e38, 3e38]], ids=["zeros", "large"])
def test_a_running_sum_goes_on_from_the_ranks_before(x):
    assert_same_bits(run(lambda x: np.cumsum(x), np.float32(x), layouts={"x": "x"}), np.cumsum(np.float32(x)))


def test_real_ranks_keep_signed_zeros_and_float32_parts():
    program = """
import numpy as np, spmd
args = np.float32([1, 1, -0.0]), np.array([2]), np.float16([40000, 40000, -40000, -39000, 0, 0])
plan = spmd.plan(lambda x, i, h: (x[i], h.sum()), *args, mesh="x=3", layouts={"x": "x", "i": "_", "h": "x"})
picked, total = plan(*args)
assert np.signbit(np.asarray(picked)).all() and float(total) == 992
"""
    done = run_ranks(3, "-c", program)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("function", [np.linalg.norm, lambda x: np.vecdot(x, x)], ids=["norm", "vecdot"])
def test_bfloat16_is_widened_where_numpy_widens_it(function):
    x = np.array([256, 1, 3, 0], ml_dtypes.bfloat16)
    assert_same_bits(run(lambda x: function(x), x, layouts={"x": "x"}), function(x))


@pytest.mark.parametrize("index", [slice(0, 2), [0, 1]])
@pytest.mark.parametrize("is_number", [False, True])
def test_add_at_takes_a_wider_term_as_it_is(index, is_number):
    def added(x, term):
        x = x.copy()
        np.add.at(x, index, 4e38 if is_number else term)
        return x

    args = np.float32([-np.inf, -3e38, 1]), np.array([4e38, 4e38])
    np.testing.assert_array_equal(
        spmd.plan(added, *args, mesh="x=2", layouts={"x": "x"})(*args), added(*args), strict=True
    )
