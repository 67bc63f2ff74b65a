"""NumPy programs that must give the same on sharded arrays. Each takes a matrix x, another y, and a vector v."""

import copy
import operator
import pickle
import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import spmd


def arguments():
    rng = np.random.default_rng(0)
    return rng.normal(size=(9, 6)), rng.normal(size=(9, 6)), rng.normal(size=11)


def jacobi(x, y, v):
    error, steps = 1.0, 0
    while error > 1e-2:
        old = x.copy()
        x[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        x[0], x[:, -1] = x[1], 0.5
        error, steps = np.abs(x - old).max(), steps + 1
    return steps


def elimination(x, y, v):
    for k in range(5):
        x[k + 1 :, k] /= x[k, k]
        x[k + 1 :, k + 1 :] -= np.outer(x[k + 1 :, k], x[k, k + 1 :])


def growing_windows(x, y, v):
    return [(x[:k, 1] @ x[:k], v[k:].mean(), v[::-1][:k].sum(), (x[k - 1 : k + 1] * k).max(0)) for k in range(1, 9)]


def columns_in_turn(x, y, v):
    for j in range(1, 6):
        x[1:-1, j] = x[1:-1, j - 1] * 0.5 + y[j, 2]
    for i in range(7, -1, -1):
        y[i] = y[i + 1]
        y[i, ::-2] += i


def views_across_cuts(x, y, v):
    row, turned, flat = x[2], x.T[::-1], x.reshape(-1)
    row += x.sum()
    turned[1:3] *= flat[5]
    flat[::7] = row.min()
    x[:] = x[::-1]
    return row, turned, flat, np.diagonal(x), x[1:][1:][:, None, ::2][::-1]


def copies_that_look_like_views(x, y, v):
    copied, viewed = x[1:, 1:].ravel(), x[:, ::2].reshape(27)
    turned = x.T.reshape(-1)
    x += 1
    viewed[4] = 7
    return copied, viewed, turned


def plain_operands_that_change(x, y, v):
    plain = np.ones(6)
    first = x * plain
    plain[:] = 3
    second = x * plain
    plain += x[0]
    plain[:3] = v[:3]
    np.add(x[0], 1, out=plain)
    return first, second, plain


def masks(x, y, v):
    x[x > 0] = y[x > 0]
    y[y < 0] *= 2
    y[v[:9] > 0] = 1
    v[v > 0] = np.arange((v > 0).sum())
    x[x[:, 0] > 0, 2:] = -1
    return x[x > 0.3], x[x > 99], x[y[:, 0] > 0], x[:, y[0] > 0], x[np.arange(9) % 2 == 0], y[y > 0].mean()


def elements(x, y, v):
    for i in range(3):
        for j in range(3):
            x[i, j] = x[j + 5, i] * v[-1 - i] + x.T[i, j] + x[i][j]
    return x.item(7), float(v[2]), x.flat[10], max(v), v[np.argmax(v)], isinstance(x.sum(), float)


def writers(x, y, v):
    np.fill_diagonal(x, [1, 2])
    np.putmask(y, y > 1, 0)
    np.add.at(v, [1, 1, 4], 2.0)
    np.copyto(y[:2], x[2:4])
    np.multiply(x, 2, out=y, where=x > 0)
    x.clip(-1, 1, out=x)
    x[[1, 3], [0, 0]] = 5
    x.flat[::7] = 3
    v.sort()
    y.sort(0)
    y[0].fill(2)


def complex_parts(x, y, v):
    z = x + 1j * y
    z.real[0] = 2
    z.imag *= 3
    return z, z.real, np.abs(z), np.angle(z), z.conj() ** 2


def integers(x, y, v):
    n = (x * 10).astype(np.int8)
    return n + 1, n // 3, n * 2.5, n < 300, n**2, 2 ** (n % 4), ~n & 5, divmod(n, 4), np.bincount(np.abs(n.ravel()))


def setting_the_shape(x, y, v):
    z = x * 2
    z.shape = -1
    return z + 1


def tall(x, y, v):
    a = np.sin(np.tile(x[:, :3], (30, 1)) + np.arange(270.0)[:, None] * [1, 2, 3])
    return *np.linalg.qr(a), np.linalg.qr(a, "r"), *np.linalg.lstsq(a, np.cos(a[:, 0])), *np.linalg.lstsq(a, a * a)


PROGRAMS = {
    **{x.__name__: x for x in (jacobi, elimination, growing_windows, columns_in_turn, views_across_cuts)},
    **{x.__name__: x for x in (copies_that_look_like_views, plain_operands_that_change, masks, elements, writers)},
    **{x.__name__: x for x in (complex_parts, integers, setting_the_shape, tall)},
    "operators": lambda x, y, v: (
        -x + 2 / y,
        abs(x) ** 0.5,
        x @ y.T,
        v[:9] @ x,
        x == y,
        operator.ne(x, None),
        [1] * 6 - x,
    ),
    "dtypes": lambda x, y, v: (
        x.astype("f4") * 2.0,
        x.astype("f4") * np.float64(2),
        (x > 0) + True,
        x.astype("f2").sum(0),
    ),
    "statistics": lambda x, y, v: (x.std(0), np.median(x, 1), np.median(v), np.percentile(v, [10, 75]), np.cov(x.T)),
    "running": lambda x, y, v: (
        np.cumprod(x, 1),
        np.maximum.accumulate(x),
        v.cumsum(),
        np.corrcoef(x),
        np.trapezoid(v),
    ),
    "skipping NaN": lambda x, y, v: [f(np.where(x > 1, np.nan, x), 0) for f in (np.nanmax, np.nanstd, np.nanmedian)],
    "differences": lambda x, y, v: (
        *np.gradient(x, 0.5),
        np.diff(v),
        *(np.convolve(v, y[0], m) for m in ("same", "full")),
    ),
    "joining": lambda x, y, v: (np.hstack([x, y]), np.roll(x, 2, 0), np.pad(v, 2), *np.split(x, 3), np.dstack([x, y])),
    "indexing": lambda x, y, v: (
        x[[1, -1]],
        x[np.argsort(v[:9])],
        x[:, [0, 2]],
        x[2, ..., None],
        np.take(v, [[1], [2]]),
    ),
    "windows": lambda x, y, v: (
        sliding_window_view(v, 3).mean(1),
        np.broadcast_to(v, (2, 11)),
        np.select([x > 0], [y], 2.0),
    ),
    "positions": lambda x, y, v: (*np.nonzero(x > 0), *np.where(v > 0), np.argwhere(x > 1), np.flatnonzero(x > 9)),
    "unique": lambda x, y, v: (
        *np.unique(np.where(x > 1, np.nan, x.round()), True, True, True),
        *np.unique_counts(v > 0),
    ),
    "sorting": lambda x, y, v: (
        np.sort(v),
        np.sort(x, None),
        np.sort(x, 0),
        np.argsort(x.round().ravel(), kind="stable"),
    ),
    "histograms": lambda x, y, v: (
        *np.histogram(x, 4),
        *np.histogram(x, 3, (-1, 1), True, y * y),
        *np.histogram(v, [-1, 0, 2]),
    ),
    "transforms": lambda x, y, v: (np.fft.fft(x), np.fft.fft2(x), np.fft.irfftn(np.fft.rfftn(x)), np.fft.fftshift(x)),
    "batches": lambda x, y, v: (np.linalg.solve(x.reshape(6, 3, 3), y[:3, :2]), np.linalg.det(y.reshape(6, 3, 3))),
    "loops": lambda x, y, v: (
        np.interp(x, [-1, 1], [0, 5]),
        np.quantile(x, [0.2, 0.5], 1),
        np.cross(x[:, :3], y[:, 3:]),
    ),
    "lookups": lambda x, y, v: (
        np.searchsorted(np.sort(v), x),
        np.isin(x.round(), [0, 1]),
        np.apply_along_axis(np.ptp, 1, x),
    ),
    "python": lambda x, y, v: (
        copy.deepcopy(x[1:]),
        pickle.loads(pickle.dumps(x + 1)),
        x.tolist(),
        [*x][3],
        5 in x,
        len(x),
    ),
    "text": lambda x, y, v: [*map(ord, f"{x[:2]} {np.tile(x.round(2), (40, 3))} {v.sum():.3f}")],
    "blocks": lambda x, y, v: (
        np.block([[x, y], [v, 2]]),
        np.block([v, 1, np.arange(2)]),
        np.block([[[x]], [[y]]]),
        np.kron(x, [[1, 2], [3, 4]]),
        np.kron(v, y),
        np.vander(v, 4),
        np.vander((v * 3).astype("i1"), increasing=True),
        *np.meshgrid(v, x[0], sparse=True),
    ),
    "chains": lambda x, y, v: (
        [np.linalg.matrix_power(x[:6], n) for n in (1, 2, 7)],
        np.linalg.multi_dot([v[:9], x, y.T, x, y[0]]),
        np.linalg.multi_dot([x, y.T, x]),
        np.linalg.vecdot(x, y),
        np.linalg.tensordot(x, y),
        np.linalg.trace(x.reshape(3, 3, 6), offset=1),
        np.einsum(x, [30, 1], y, [2, 1]),
        np.einsum(x, [..., 1], y[0], [1], [1, ...]),
    ),
    "neighbours": lambda x, y, v: (
        np.ediff1d(x),
        *np.gradient(x, 0.5, 2, edge_order=2),
        *(np.correlate(v + 1j, y[0, :n] * (1 + 2j), m) for m in ("same", "full", "valid") for n in (3, 4)),
        x[np.triu_indices_from(x, 1)],
        np.size(x, (0, 1)),
    ),
    "overwriting": lambda x, y, v: (
        np.median(x + 1, 1, overwrite_input=True),
        np.percentile(x + 1, 30, 0, overwrite_input=True),
        np.median(v + 1, overwrite_input=True),
    ),
    "answers": lambda x, y, v: (
        np.allclose(x, x) is True,
        np.array_equal(x, y) is False,
        np.array_equal(x * np.nan, y * np.nan, equal_nan=True) is True,
        np.may_share_memory(x[:, 0], x[:, 1]),
        np.isfortran(x.T),
    ),
    "facts": lambda x, y, v: (
        x.strides,
        x[::2].T.flags.c_contiguous,
        np.shares_memory(x[:2], x[1:]),
        np.allclose(x, y),
    ),
}


def flattened(found):
    return [y for x in found for y in flattened(x)] if isinstance(found, tuple | list) else [found]


def check(name, mesh, layouts=(None, None, None)):
    plain, sharded = arguments(), [spmd.asarray(x, mesh, layout) for x, layout in zip(arguments(), layouts)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", spmd.NoRuleWarning)
        warnings.simplefilter("ignore", spmd.SlowLoopWarning)
        sides = [
            [x for x in flattened([PROGRAMS[name](*given), *given]) if x is not None] for given in (sharded, plain)
        ]
    for number, (found, wanted) in enumerate(zip(*sides, strict=True)):
        assert np.isscalar(found) == np.isscalar(wanted), f"{name}, result {number}"
        rounding = {2: 1e-2, 4: 1e-5}.get(np.asarray(wanted).itemsize, 1e-10)
        np.testing.assert_allclose(
            np.asarray(found), wanted, rounding, rounding, err_msg=f"{name} {number}", strict=True
        )
