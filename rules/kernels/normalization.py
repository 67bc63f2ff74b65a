"""Layer norm and RMS norm, one row at a time while the row is in cache."""

from __future__ import annotations

from spmd.mesh.block import Array
from spmd.rules.native.flow import count, lanes, summed
from spmd.rules.native.functions import sqrt
from spmd.rules.native.grids import Grid
from spmd.rules.native.kernel import Kernel
from spmd.rules.native.numbers import Number
from spmd.rules.op import Function, Site, Writer
from spmd.rules.tape import Tape


def _mean(x: Grid, term: Function) -> Number:
    return summed(x.shape[1], term, x.dtype) / x.shape[1].to(x.dtype)


@Kernel
def _norm(xs: Grid, scale: Grid, bias: Grid | None, eps: Number, y: Grid, means: Grid | None, rstds: Grid) -> None:
    """With no bias and no means it is the RMS norm."""

    def one(row: Number) -> None:
        x, mean = xs.at(row), 0 if means is None else _mean(xs, lambda i: xs[row, i])
        rstds[row] = rstd = 1 / sqrt(_mean(xs, lambda i: (x[i] - mean) * (x[i] - mean)) + eps)
        for i in lanes(xs.shape[1]):
            scaled = (x[i] - mean) * rstd * scale[i]
            y[row, i] = scaled if bias is None else scaled + bias[i]
        if means is not None:
            means[row] = mean

    for row in count(xs.shape[0]):
        one(row)


def layer_norm(site: Site, *, eps: float) -> Writer:
    def write(tape: Tape, x: Array, scale: Array, bias: Array, y: Array, mean: Array, rstd: Array) -> None:
        _norm(tape, tape.rows(x), scale, bias, float(eps), tape.rows(y), tape.flat(mean), tape.flat(rstd))

    return write


def rms_norm(site: Site, *, eps: float) -> Writer:
    def write(tape: Tape, x: Array, scale: Array, y: Array, rstd: Array) -> None:
        _norm(tape, tape.rows(x), scale, None, float(eps), tape.rows(y), None, tape.flat(rstd))

    return write


@Kernel
def _norm_grad(
    dys: Grid, xs: Grid, scale: Grid, means: Grid | None, rstds: Grid, dx: Grid, d_scale: Grid, d_bias: Grid | None
) -> None:
    def one(row: Number) -> None:
        dy, x, mean, rstd = dys.at(row), xs.at(row), 0 if means is None else means[row], rstds[row]
        plain = 0 if means is None else _mean(xs, lambda i: dy[i] * scale[i])
        weighted = _mean(xs, lambda i: dy[i] * scale[i] * (x[i] - mean)) * rstd * rstd
        for i in lanes(xs.shape[1]):
            centred, given = x[i] - mean, dy[i]
            dx[row, i] = rstd * (given * scale[i] - plain - centred * weighted)
            d_scale[i] += given * centred * rstd
            if d_bias is not None:
                d_bias[i] += given

    for i in lanes(xs.shape[1]):
        for total in filter(None, (d_scale, d_bias)):
            total[i] = 0
    for row in count(xs.shape[0]):
        one(row)


def _nothing_is_broadcast(site: Site) -> bool:
    dy, x, _, *statistics = (block.shape for block in site.inputs)
    return dy == x and all(shape == x[:-1] for shape in statistics)


def layer_norm_grad(site: Site) -> Writer | None:
    def write(tape: Tape, dy: Array, x: Array, scale: Array, mean: Array, rstd: Array, dx: Array, *rest: Array) -> None:
        _norm_grad(tape, tape.rows(dy), tape.rows(x), scale, tape.flat(mean), tape.flat(rstd), tape.rows(dx), *rest)

    return write if _nothing_is_broadcast(site) else None


def rms_norm_grad(site: Site) -> Writer | None:
    def write(tape: Tape, dy: Array, x: Array, scale: Array, rstd: Array, dx: Array, d_scale: Array) -> None:
        _norm_grad(tape, tape.rows(dy), tape.rows(x), scale, None, tape.flat(rstd), tape.rows(dx), d_scale, None)

    return write if _nothing_is_broadcast(site) else None
