"""`spmd.scan` against the Python loop that it stands for."""

import dataclasses

import numpy as np
import pytest

import spmd
from spmd import nn
from support import ROOT, kinds, run_ranks

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(6, 6)) / 3, "u": RNG.normal(size=(3, 6)), "b": RNG.normal(size=6)}
H, XS = RNG.normal(size=(4, 6)), RNG.normal(size=(5, 4, 3))


def unrolled(f, carry, xs=None, length=None):
    ys = []
    for index in range(length or len(xs)):
        carry, y = f(carry, None if xs is None else xs[index])
        ys.append(y)
    return carry, None if y is None else np.stack(ys)


def cell(params, wrap=lambda f: f):
    @wrap
    def step(h, x):
        h = np.tanh(h @ params["w"].T + x @ params["u"] + np.exp(params["b"]))
        return h, (h * h).sum(1)

    return step


def plain(scan, params, h, xs):
    h, ys = scan(cell(params), h, xs)
    return (h * h).sum() + (ys * np.arange(5.0)[:, None]).sum()


def recomputed_rounds(scan, params, h, xs):
    return scan(cell(params, spmd.recompute), h, xs)[1].sum()


def recomputed_whole(scan, params, h, xs):
    return np.sin(spmd.recompute(lambda h: scan(cell(params), h, xs)[0] * 2)(h)).sum()


def nested(scan, params, h, xs, wrap=lambda f: f):
    def outer(h, x):
        last, ys = scan(lambda h, _: cell(params)(h, np.cos(x)), h, length=3)
        return last * h, ys

    h, ys = scan(wrap(outer), h, xs)
    return h.sum() + np.sin(ys).sum()


def nested_and_recomputed(scan, params, h, xs):
    return nested(scan, params, h, xs, spmd.recompute)


def swapped(scan, params, h, xs):
    (a, b), ys = scan(lambda pair, x: ((pair[1], np.sin(pair[0]) * params["b"]), pair[0]), (h, np.zeros((4, 6))), xs)
    return (a * b).sum() + (ys**2).sum() + xs.sum()


def second_order(scan, params, h, xs):
    return (spmd.grad(lambda h: plain(scan, params, h, xs))(h) ** 2).sum()


def assert_close(ours, theirs):
    for a, b in zip(*(spmd.graph.tree.leaves(x).values() for x in (ours, theirs)), strict=True):
        assert np.asarray(a).dtype == np.asarray(b).dtype
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-9, atol=1e-11)


LOSSES = [plain, recomputed_rounds, recomputed_whole, nested, nested_and_recomputed, swapped, second_order]
PLANNING = [{"layouts": {"h": "x,_"}}, {"layouts": {"params.w": "x,_", "xs": "x,_,_"}, "fuse": False}, {"auto": True}]


@pytest.mark.parametrize("loss", LOSSES, ids=lambda f: f.__name__)
def test_values_and_gradients_are_those_of_the_unrolled_loop(loss):
    def both(params, h, xs, scan=spmd.scan):
        return spmd.value_and_grad(lambda *args: loss(scan, *args), (0, 1, 2))(params, h, xs)

    expected = both(PARAMS, H, XS, unrolled)
    assert_close(loss(spmd.scan, PARAMS, H, XS), expected[0])
    assert_close(both(PARAMS, H, XS), expected)
    for planning in PLANNING:
        plan = spmd.plan(both, PARAMS, H, XS, mesh="x=3", time_limit=0.3, **planning)
        assert_close(plan(PARAMS, H, XS), expected)


def test_recomputing_keeps_less():
    def peak(loss):
        args = PARAMS, H, spmd.ArraySpec((200, 4, 3), "float64")
        return spmd.plan(spmd.grad(lambda *args: loss(spmd.scan, *args)), *args, mesh="x=1").peak_bytes

    assert peak(nested_and_recomputed) < 0.7 * peak(nested)


def heat(u, steps):
    def step(u, _):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return u, None

    return spmd.scan(step, u, length=steps)[0]


def test_a_stencil_has_the_same_program_for_any_number_of_steps():
    u = RNG.normal(size=(12, 10))
    few, many = (spmd.plan(heat, u, n, mesh="x=2,y=2", layouts={"u": "x,y"}) for n in (10, 100_000))
    assert len(str(few).splitlines()) == len(str(many).splitlines()) and few.peak_bytes == many.peak_bytes
    assert {*kinds(many)} == {"exchange"} and {x.count for x in many.collectives} == {100_000}
    before = u.copy()
    assert_close(few(u, 10), heat(u, 10))
    assert (u == before).all()


def test_a_long_scan_holds_each_stack_once():
    def total(x):
        return spmd.scan(lambda c, row: (np.sin(c + row), c), np.zeros(8), x)[1].sum()

    x = RNG.normal(size=(2000, 8))
    plan = spmd.plan(spmd.grad(total), x, mesh="x=1")
    assert plan.peak_bytes < 4.2 * x.nbytes
    assert_close(plan(x), spmd.grad(total)(x))


@dataclasses.dataclass
class State:
    total: np.ndarray
    count: int


@pytest.mark.parametrize("length", [0, 1, 4])
def test_python_numbers_take_the_dtype_that_a_round_gives_them(length):
    def function(xs):
        return spmd.scan(lambda s, x: (State(s.total + x["a"].sum(), s.count + 1), {"y": x["a"] * 2}), State(0, 0), xs)

    xs = {"a": np.arange(length * 3, dtype=np.float32).reshape(length, 3)}
    expected = State(xs["a"].sum(), np.int64(length)), {"y": xs["a"] * 2}
    assert_close(function(xs), expected)
    assert_close(spmd.plan(function, xs, mesh="x=2")(xs), expected)


def test_each_round_draws_numbers_of_its_own():
    def noise(x):
        random = nn.Random(3)
        return spmd.scan(lambda x, _: (x, x + random.normal((4,))), x, length=3)[1], random.normal((4,))

    x = np.zeros(4, np.float32)
    rows, after = noise(x)
    assert len({*rows[:, 0].tolist(), after[0]}) == 4
    np.testing.assert_allclose(np.vstack(spmd.plan(noise, x, mesh="x=2")(x)), np.vstack([rows, after]), rtol=1e-5)


def test_the_length_may_be_symbolic_and_the_plan_saved(tmp_path):
    function = spmd.grad(lambda params, xs: spmd.scan(cell(params), H, xs)[0].sum())
    plan = spmd.plan(function, PARAMS, spmd.ArraySpec(("t", 4, 3), "float64"), mesh="x=2", layouts={"xs": "_,x,_"})
    for xs in (XS, XS[:2], XS[:0]):
        assert_close(plan(PARAMS, xs), function(PARAMS, xs))
    plan.save(tmp_path / "plan.json", {"t": 5})
    assert_close(spmd.load_plan(tmp_path / "plan.json")(PARAMS, XS), function(PARAMS, XS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: spmd.scan(lambda c, _: (c, None), x), "needs xs or a length"),
        (lambda x: spmd.scan(lambda c, _: (c, None), x, (x, x[1:])), "4 rounds, but its xs.1 3"),
        (lambda x: spmd.scan(lambda c, _: (c, None), x, length=-1), "not negative"),
        (lambda x: spmd.scan(lambda c, _: c, x, length=2), "must return a pair"),
        (lambda x: spmd.scan(lambda c, _: (c[1:], None), x, length=2), r"as float64\[4\], but leaves it as float64\[3"),
        (lambda x: spmd.scan(lambda c, _: ((c, c), None), x, length=2), "only one of them has carry"),
        (lambda x: spmd.scan(lambda c, _: (c, "text"), x, length=2), "y of a scan is a str"),
    ],
)
def test_mistakes_are_refused_in_a_plan_and_outside(call, message):
    for run in (call, lambda x: spmd.plan(call, x, mesh="x=2")):
        with pytest.raises(spmd.Error, match=message):
            run(np.ones(4))


def test_a_side_effect_of_a_round_is_refused():
    seen = []
    with pytest.raises(spmd.Error, match="traced once for all its rounds"):
        spmd.plan(lambda x: spmd.scan(lambda c, _: (c, seen.append(1)), x, length=3), H, mesh="x=2")
    assert not seen


def test_an_rnns_gradient_passes_the_check_on_two_ranks():
    done = run_ranks(2, "-m", "spmd", "check", f"{ROOT}/examples/rnn.py:gradient", "--mesh", "dp=2")
    assert done.returncode == 0 and "on 2 MPI ranks" in done.stdout, done.stdout + done.stderr
