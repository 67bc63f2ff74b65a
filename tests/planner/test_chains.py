"""Chains of elementwise ops and reductions, in generated loops."""

import numpy as np
import pytest

import spmd
from spmd.rules.ops.elementwise import UFUNCS
from spmd.runtime.cpu import chains

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RNG = np.random.default_rng(0)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(chains, "SMALL_BLOCK", 1)
    monkeypatch.setattr(chains, "LEAST_ROW", 1)


def loops(plan):
    return [fusion.pattern for fusion in plan.fused].count("elementwise")


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return np.array(
            [0, -0.0, 1, -1, 0.5, 2.5, -7, 88.5, np.inf, -np.inf, np.nan, limits.max, limits.tiny / 4], dtype
        )
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, 65, limits.max, limits.min, limits.min + 1, max(limits.min, -1)], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int64", "bool"])
def test_every_ufunc_gives_numpys_bits_on_awkward_values(any_size, dtype):
    x, y = (np.ascontiguousarray(z) for z in np.meshgrid(awkward(dtype), awkward(dtype)))
    served = []
    for ufunc in UFUNCS:
        try:
            result = ufunc(*(x, y)[: ufunc.nin])
        except (TypeError, ValueError):
            continue
        if ufunc.nout == 1 and result.dtype != np.float16:
            served.append(ufunc)

    def all_of_them(x, y):
        x, y = np.where(x == x, x, x), np.where(x == x, y, y)
        return {ufunc.__name__: ufunc(*(x, y)[: ufunc.nin]) for ufunc in served}

    plan = spmd.plan(all_of_them, x, y, mesh="x=1")
    assert loops(plan)
    for (name, expected), found in zip(all_of_them(x, y).items(), plan(x, y).values()):
        np.testing.assert_array_equal(np.asarray(found), expected, name, strict=True)


def test_casts_give_numpys_values(any_size):
    dtypes = ["bool", "uint8", "int16", "uint64", "int64", "float32", "float64"]
    for dtype in dtypes:
        x = awkward(dtype)
        wanted = dtypes[-2:] + dtypes[:1] if x.dtype.kind == "f" else dtypes
        plan = spmd.plan(lambda x, wanted=wanted: [y.astype(t) for y in [x * x] for t in wanted], x, mesh="x=1")
        assert loops(plan)
        for found, target in zip(plan(x), wanted):
            np.testing.assert_array_equal(np.asarray(found), (x * x).astype(target), strict=True)


def test_a_product_and_a_sum_round_twice_as_in_numpy():
    x, y, z = RNG.normal(size=(3, 300, 301)).astype(np.float32)
    plan = spmd.plan(lambda x, y, z: np.tanh(x * y + z) / np.exp(y.T[:300, :1]) + x, x, y, z, mesh="x=1")
    assert loops(plan) == 1
    np.testing.assert_array_equal(np.asarray(plan(x, y, z)), np.tanh(x * y + z) / np.exp(y.T[:300, :1]) + x)


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), None])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_reductions_join_the_loop_and_keep_nans(any_size, axis, dtype):
    def summaries(x, y):
        z = (x - y) * x
        return z.sum(axis), z.max(axis), z.min(axis, keepdims=True), (z > 0).all(axis)

    x, y = (5 * RNG.normal(size=(5, 7, 19))).astype(dtype), np.arange(19, dtype=dtype)
    if dtype == "float32":
        x[4, 3, 18] = np.nan
    # The last of four ranks holds no row.
    for mesh in ("x=1", "x=4"):
        plan = spmd.plan(summaries, x, y, mesh=mesh, layouts={"x": "x,_,_"})
        assert loops(plan)
        plan.check(x, y)


def test_a_long_float32_sum_is_as_exact_as_numpys():
    x = np.full((2000, 2000), 0.1, np.float32)
    plan = spmd.plan(lambda x: (x * x).sum(), x, mesh="x=1")
    assert loops(plan) == 1
    assert float(plan(x)) == pytest.approx((x * x).sum(dtype=np.float64), rel=1e-7)


def test_a_stencil_is_one_loop_that_writes_into_its_place():
    def heat(u):
        new = u.copy()
        new[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
        return new

    u = RNG.random((400, 300))
    fused, plain = (spmd.plan(heat, u, mesh="x=2", layouts={"u": "x,_"}, fuse=fuse) for fuse in (True, False))
    assert (loops(fused), loops(plain)) == (1, 0)
    assert fused.peak_bytes < plain.peak_bytes
    np.testing.assert_array_equal(np.asarray(fused(u)), heat(u))


@pytest.mark.parametrize("region", [np.s_[::-1], np.s_[1:, ::2], np.s_[2:4, 1:]])
def test_a_loop_does_not_overwrite_what_it_has_yet_to_read(any_size, region):
    def shifted(x):
        x = x + 1
        x[region] = x[::-1, ::-1][region] * 2 + x[region]
        return x * 2 + x.T

    x = RNG.normal(size=(21, 21))
    spmd.plan(shifted, x, mesh="x=1", donate="x").check(x)


def test_an_error_in_one_of_numpys_loops_is_raised(any_size):
    x = np.arange(40)
    plan = spmd.plan(lambda x: 2 ** (x - 1) + 1, x, mesh="x=1")
    assert loops(plan)
    with pytest.raises(ValueError, match="negative integer powers"):
        plan(x)
