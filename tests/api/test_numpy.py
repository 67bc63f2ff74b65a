"""NumPy as people write it: each snippet must give NumPy's own values, shapes and dtypes."""

# ruff: noqa: E501

import numpy as np
import pytest

import spmd
from spmd import nn
from spmd.rules.ops.elementwise import UFUNCS

RNG = np.random.default_rng(0)
ARGS = (
    RNG.normal(size=(5, 6)),
    RNG.normal(size=(6, 3)).astype(np.float32),
    RNG.integers(0, 5, size=(5, 6)).astype(np.int8),
    np.zeros((0, 4)),
    np.array(1.5),
)
LAYOUTS = [
    {"x": "a,b", "w": "b,_", "i": "_,a", "e": "a,b"},
    {"x": "_,(2)(3:a)/sum:b", "w": "_,a+b", "i": "b+a,_", "e": "_,a", "s": "/sum:a"},
]


def writes_through_views(x, w, i, e, s):
    y = x.copy()
    row, flat, (left, right) = y[1], y.reshape(-1), np.split(y, 2, 1)
    row += 1
    flat[::7] = 0
    right *= left
    y.T[2, 1:] -= s
    return y, row, flat, left, right


def scalars_are_not_views(x, w, i, e, s):
    total, element = x.sum(), x[0, 0]
    same = total
    total += 1
    element += 1
    return total, same, element, x


def out_and_where(x, w, i, e, s):
    y, z = np.zeros_like(x), np.empty((5, 3))
    np.exp(x, out=y, where=x > 0)
    np.matmul(x, w, out=z)
    np.sum(x, axis=1, out=z[:, 0])
    np.clip(y, 0, 2, y)
    x[:, :3].sum(1, None, z[:, 1:2], True)
    return y, z


def accumulates_into_new_arrays(x, w, i, e, s):
    total, counts, most = np.zeros(6), np.array([0, 0, 0, 0, 0]), np.full((5, 6), 2.0)
    for row in x:
        total += row
    for k in np.arange(2):
        total[k] = x[k, k]
    np.add.at(counts, i, 1)
    np.put_along_axis(most, x.argmax(1, keepdims=True), -1, 1)
    return total, counts, most, np.eye(5)[i[0]], np.take(np.linspace(0, 1, 5), i)


def writes_to_a_fresh_reshape(x, w, i, e, s):
    y = (x + 1).T.reshape(-1)
    y += 1
    y.sort()
    return y


def writes_to_its_argument(x, w, i, e, s):
    x[x < 0] = 0
    x[[0, 0, 2], 1:3] = w[:3, :2]
    return x.sum()


CASES = [
    writes_through_views, scalars_are_not_views, out_and_where, accumulates_into_new_arrays,
    writes_to_a_fresh_reshape, writes_to_its_argument,
    lambda x, w, i, e, s: (w * 2.0, w * s, i + 1, i / 2, i // 2, i * w.sum(), i**2, 2**i, -i, i < 300, w**0.5 > 0),
    lambda x, w, i, e, s: (np.sqrt(i), i.sum(), i.mean(), (i > 1).sum(0), (i > 1) & ~(x > 0), divmod(x, 0.7), abs(x)),
    lambda x, w, i, e, s: (x.var(0, ddof=1), x.std((0, -1)), w.mean(keepdims=True), x.prod(-1), x.min(), np.ptp(x, 1)),
    lambda x, w, i, e, s: (x.sum(where=x > 0), x.max(1, initial=1), x.mean(0, where=i < 9), np.average(x, 1, w[:, 0] ** 2)),
    lambda x, w, i, e, s: (x.argmax(), i.argmin(0), i.argmax(-1, keepdims=True), i.all(1), i.any(), np.count_nonzero(i)),
    lambda x, w, i, e, s: [np.linalg.norm(x, o, a) for o, a in ((None, None), (1, None), (np.inf, None), (3, 0), (0, 1))],
    lambda x, w, i, e, s: (nn.logsumexp(x, 0), np.logaddexp.reduce(x, 1), i.cumsum(), x.cumsum(-2), np.add.reduce(x)),
    lambda x, w, i, e, s: (x @ w, x[0] @ w, x @ w[:, 0], x[0] @ x[1], x.dot(w), np.dot(s, x), i @ i.T, (i > 1) @ (i > 2).T),
    lambda x, w, i, e, s: (np.outer(x, w), np.inner(x, x), np.vdot(x, i), np.tensordot(x, x), np.subtract.outer(x, w[0])),
    lambda x, w, i, e, s: [np.einsum(eq, x[:, :5]) for eq in ("ii", "ii->i", "ji", "ij->", "...j->...")],
    lambda x, w, i, e, s: (np.einsum("ij,jk,lk->il", x, w, w), np.einsum("...j,...j", x, x[:1]), np.trace(x, 1)),
    lambda x, w, i, e, s: (x.reshape(3, -1), x.ravel("F"), x.flatten(), np.moveaxis(x[None], 0, -1), x[:1].squeeze()),
    lambda x, w, i, e, s: (np.expand_dims(x, (0, -1)), np.broadcast_to(s, (2, 3)), np.tile(x, (2, 1, 2)), x.repeat(2)),
    lambda x, w, i, e, s: (x.repeat([1, 0, 2, 1, 3], 0), np.split(x, [1, 4], 1), np.array_split(x, 4), np.unstack(w)),
    lambda x, w, i, e, s: (np.concatenate([x, i, w.T]), np.stack([x, i], -1), np.hstack([x, i]), np.vstack([x[0], i[0]])),
    lambda x, w, i, e, s: [np.pad(x, ((1, 7), (2, 0)), m) for m in ("constant", "edge", "reflect", "symmetric", "wrap")],
    lambda x, w, i, e, s: (np.pad(i, 1, constant_values=(1, 2)), np.roll(x, (1, -8), (0, 1)), np.roll(x, 4), np.flip(x)),
    lambda x, w, i, e, s: (np.triu(x, 1), np.tril(i, -1), x.diagonal(2), np.diag(x[0], -1), np.diag(x[1], 2), np.diff(x, 2)),
    lambda x, w, i, e, s: (x[-1], x[::-2, None, 1:], x[..., 2], x[i[0], i[1]], x[:, [0, -1]], x[i[0, 0]], x[4:2], s[...]),
    lambda x, w, i, e, s: (x.reshape(5, 2, 3)[1, :, [0, 2]], x.reshape(5, 2, 3)[[0], :, [1]], x[np.arange(5) != 2]),
    lambda x, w, i, e, s: (x.take(i, 1), np.take(x, i + 28, mode="wrap"), np.take_along_axis(x, i, 0), nn.top_k(x, 2)),
    lambda x, w, i, e, s: (np.where(i > 2, x, 0), np.where(x > 0, 1, 2.5), w.clip(0, 1), i.clip(max=2), x.round(1)),
    lambda x, w, i, e, s: (np.sort(x, None), i.argsort(0, kind="stable"), np.bincount(i[0], x[0], 5), x.astype(np.int32)),
    lambda x, w, i, e, s: (np.ones_like(i), np.full_like(w, s), np.zeros_like(x, bool, shape=3), np.array([s, x[0, 0]])),
    lambda x, w, i, e, s: (e.sum(), e.sum(0), e.prod(1), e.T @ e, e @ e.T, e.reshape(2, 0, 2), np.concatenate([e, x[:, :4]])),
    lambda x, w, i, e, s: (e.max(0, initial=3), e.any(), e.cumsum(0), e[:, ::2] + 1, nn.softmax(e), np.sort(e, 0), np.pad(e, 1)),
    lambda x, w, i, e, s: (s.sum(), s.T, s.reshape(1, 1), s.argmax(), np.asarray(s) * 2, np.isclose(x, s), 3, 2.5),
    lambda x, w, i, e, s: (np.log(x).argmax(0), np.log(x).max(1), np.nan_to_num(np.log(x)), np.nanmean(np.log(x))),
    lambda x, w, i, e, s: (np.lib.stride_tricks.sliding_window_view(x, (2, 3)), np.meshgrid(x[0], w[0])),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layouts", LAYOUTS, ids=["split", "factored-and-partial"])
@pytest.mark.parametrize("function", CASES, ids=lambda f: f"line-{f.__code__.co_firstlineno}")
def test_it_matches_numpy(function, layouts):
    before = [x.copy() for x in ARGS]
    spmd.plan(function, *ARGS, mesh="a=2,b=3", layouts=layouts, strict=True).check(*ARGS)
    assert all(map(np.array_equal, ARGS, before))


def test_every_elementwise_ufunc_of_real_numbers_has_a_rule():
    ufuncs = {x for x in vars(np).values() if isinstance(x, np.ufunc) and x.signature is None}
    assert ufuncs - {*UFUNCS} == {np.isnat}


def test_the_callers_array_changes_only_if_the_function_writes_to_it():
    def function(x, y):
        x += 1
        y = y + 1
        return y

    x, y = np.zeros(5), np.zeros(5)
    spmd.plan(function, x, y, mesh="a=2", layouts={"*": "a"}, donate="y")(x, y)
    assert (x.tolist(), y.tolist()) == ([1] * 5, [0] * 5)


def test_numpy_itself_is_not_changed_by_tracing():
    def function(x):
        # A compiled library that calls np.empty for its result.
        return x + np.random.default_rng(0).permutation(5)

    spmd.plan(function, np.zeros(5), mesh="a=2").check(np.zeros(5))
    assert type(np.zeros(1)) is np.ndarray


@pytest.mark.parametrize("function", [lambda x: np.linalg.solve(x, x[0]), lambda x: np.linalg.inv(x)])
def test_a_function_with_no_rule_runs_gathered_with_a_warning(function):
    x = RNG.normal(size=(4, 4))
    with pytest.warns(spmd.NoRuleWarning, match=r"test_numpy.py:\d+: numpy\.\S+ has no sharding rule.*\(1\d\d bytes\)"):
        plan = spmd.plan(function, x, mesh="a=2", layouts={"x": "a,_"})
    assert plan.check(x) < 1e-12
    with pytest.raises(spmd.Error, match=r"test_numpy.py:\d+: .*no sharding rule. Declare one with spmd.op"):
        spmd.plan(function, x, mesh="a=2", strict=True)


def reads_after_an_ambiguous_write(x):
    y = x + 1
    y.T.reshape(-1)[0] = 5
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot decide a branch.*np.where"),
        (lambda x: float(x[0, 0]), "cannot become a Python number"),
        (lambda x: x[x > 0], r"depends on the mask's values.*np.where"),
        (lambda x: np.unique(x), "depends on the values"),
        (lambda x: np.where(x > 0), "depends on the values"),
        (lambda x: np.bincount(x[0].astype(int)), "Pass minlength"),
        (lambda x: ARGS[0][x.argmax()], r"np.take\(table, ids, 0\)"),
        (lambda x: np.add(x, 1, out=ARGS[0]), "array from outside the function"),
        (lambda x: np.apply_along_axis(lambda y: y.sort() or y, 0, x), "has no rule, and failed on sample operands"),
        (lambda x: x @ x, "do not fit the signature"),
        (lambda x: x.reshape(7), "cannot reshape"),
        (lambda x: x[9], "out of bounds"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (reads_after_an_ambiguous_write, r"Call .copy\(\)"),
    ],
)
def test_what_cannot_be_planned_names_the_line_and_the_way_out(function, message):
    with pytest.raises(spmd.Error, match=rf"test_numpy.py:\d+: .*{message}"):
        spmd.plan(function, ARGS[0], mesh="a=2")


def test_an_index_out_of_bounds_fails_at_run_time_as_in_numpy():
    plan = spmd.plan(lambda x, i: x[i], np.ones(4), np.zeros(2, int), mesh="a=2", layouts={"x": "a"})
    with pytest.raises(IndexError, match=r"test_numpy.py:\d+: Index 4 is out of bounds"):
        plan(np.ones(4), np.array([0, 4]))


@pytest.mark.parametrize("norm", [np.linalg.norm, np.std, lambda x: np.linalg.norm(x, 3)])
def test_the_gradient_of_a_zero_norm_is_zero(norm):
    assert spmd.grad(norm)(np.zeros(3)).tolist() == [0, 0, 0]
