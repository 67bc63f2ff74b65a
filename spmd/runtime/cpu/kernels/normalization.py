"""Layer norm, RMS norm and rotary positions, one row at a time while the row is in cache."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.op import Function, Site
from spmd.rules.ops import normalization as ops
from spmd.rules.ops.attention import rotary, turns
from spmd.rules.ops.normalization import shrinking
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.flow import Variable, count, lanes, summed, when
from spmd.runtime.cpu.llvm.functions import sqrt
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.llvm.numbers import Number, larger, number, smaller
from spmd.runtime.cpu.registry import compiled_for, takes_bfloat16

# A mean of more than this many standard deviations is summed a second time.
OFFSET = 4


def _mean(x: Grid, term: Function) -> Number:
    return summed(x.shape[1], term, x.dtype) / x.shape[1].to(x.dtype)


def _statistics(xs: Grid, row: Number, eps: Number, is_centred: bool) -> tuple[Number, Number]:
    """The mean, or else zero, and the reciprocal of the root mean square around it."""
    x, size = xs.at(row), xs.shape[1].to(xs.dtype)
    mean = Variable(_mean(xs, lambda i: x[i]) if is_centred else number(0, xs.dtype))

    def mean_square(term: Function) -> Number:
        centre = mean.value
        return _mean(xs, lambda i: (y := term(x[i] - centre if is_centred else x[i])) * y)

    spread = Variable(mean_square(lambda y: y))
    if is_centred:
        # As `exact_mean`, for the rare row whose mean's rounding error would show, or whose sum has overflowed.
        with when(~(mean.value * mean.value <= OFFSET * OFFSET * spread.value) | ~(spread.value < np.inf)):
            most = np.finfo(xs.dtype).max
            rough = smaller(most, larger(-most, summed(xs.shape[1], lambda i: x[i] / size, xs.dtype)))
            mean.value = rough + summed(xs.shape[1], lambda i: (x[i] - rough) / size, xs.dtype)
            spread.value = mean_square(lambda y: y)
    rstd, small = Variable(1 / sqrt(spread.value + eps)), shrinking(xs.dtype)
    with when(spread.value == np.inf):
        rstd.value = small / sqrt(mean_square(lambda y: y * small) + eps * small * small)
    return mean.value, rstd.value


@Kernel
def _norm(xs: Grid, scale: Grid, bias: Grid | None, eps: Number, y: Grid, means: Grid | None, rstds: Grid) -> None:
    """With no bias and no means it is the RMS norm."""

    def one(row: Number) -> None:
        x, (mean, rstd) = xs.at(row), _statistics(xs, row, eps, means is not None)
        rstds[row] = rstd
        for i in lanes(xs.shape[1]):
            scaled = (x[i] - mean) * rstd * scale[i]
            y[row, i] = scaled if bias is None else scaled + bias[i]
        if means is not None:
            means[row] = mean

    for row in count(xs.shape[0]):
        one(row)


@compiled_for(ops.layer_norm)
def layer_norm(site: Site, *, eps: float) -> Writer:
    def write(commands: CommandBuffer, x: Array, scale: Array, bias: Array, y: Array, mean: Array, rstd: Array) -> None:
        _norm(
            commands,
            commands.rows(x),
            scale,
            bias,
            float(eps),
            commands.rows(y),
            commands.flat(mean),
            commands.flat(rstd),
        )

    return write


@compiled_for(ops.rms_norm)
def rms_norm(site: Site, *, eps: float) -> Writer:
    def write(commands: CommandBuffer, x: Array, scale: Array, y: Array, rstd: Array) -> None:
        _norm(commands, commands.rows(x), scale, None, float(eps), commands.rows(y), None, commands.flat(rstd))

    return write


@Kernel
def _norm_grad(
    dys: Grid, xs: Grid, scale: Grid, means: Grid | None, rstds: Grid, dx: Grid, d_scale: Grid, d_bias: Grid | None
) -> None:
    def one(row: Number) -> None:
        dy, x, mean, rstd = dys.at(row), xs.at(row), 0 if means is None else means[row], rstds[row]
        plain = 0 if means is None else _mean(xs, lambda i: dy[i] * scale[i])
        weighted = _mean(xs, lambda i: dy[i] * scale[i] * ((x[i] - mean) * rstd))
        for i in lanes(xs.shape[1]):
            normal, given = (x[i] - mean) * rstd, dy[i]
            dx[row, i] = rstd * (given * scale[i] - plain - normal * weighted)
            d_scale[i] += given * normal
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


@compiled_for(ops.layer_norm_grad)
def layer_norm_grad(site: Site) -> Writer | None:
    def write(
        commands: CommandBuffer, dy: Array, x: Array, scale: Array, mean: Array, rstd: Array, dx: Array, *rest: Array
    ) -> None:
        _norm_grad(
            commands,
            commands.rows(dy),
            commands.rows(x),
            scale,
            commands.flat(mean),
            commands.flat(rstd),
            commands.rows(dx),
            *rest,
        )

    return write if _nothing_is_broadcast(site) else None


@compiled_for(ops.rms_norm_grad)
def rms_norm_grad(site: Site) -> Writer | None:
    def write(
        commands: CommandBuffer, dy: Array, x: Array, scale: Array, rstd: Array, dx: Array, d_scale: Array
    ) -> None:
        _norm_grad(
            commands,
            commands.rows(dy),
            commands.rows(x),
            scale,
            None,
            commands.flat(rstd),
            commands.rows(dx),
            d_scale,
            None,
        )

    return write if _nothing_is_broadcast(site) else None


@Kernel
def _rotate(x: Grid, cosines: Grid, sines: Grid, out: Grid) -> None:
    half = cosines.shape[1]
    for row in count(x.shape[0]):
        for position in count(x.shape[1]):
            for head in count(x.shape[2]):
                old, new = x.at(row, position, head), out.at(row, position, head)
                for i in lanes(half):
                    first, second, cos, sin = old[i], old[i.shifted(half)], cosines[position, i], sines[position, i]
                    new[i], new[i.shifted(half)] = first * cos - second * sin, second * cos + first * sin


@compiled_for(rotary)
def _rotary(site: Site, *, frequencies: tuple[float, ...], inverse: bool) -> Writer:
    cos, sin = turns(site.inputs[0], frequencies, inverse, site.input_dtypes[0])
    return lambda commands, x, out: _rotate(commands, x, cos, sin, out)


takes_bfloat16(ops.layer_norm, ops.rms_norm, ops.layer_norm_grad, ops.rms_norm_grad, rotary)
