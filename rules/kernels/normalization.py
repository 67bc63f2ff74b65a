"""Layer norm and RMS norm, one row at a time while the row is in cache."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.kernels.simd import alike, flat, kernel, rows
from spmd.rules.op import Site, Writer


@kernel
def _layer_norm(x: Array, scale: Array, bias: Array, eps: float, y: Array, means: Array, rstds: Array) -> None:
    real, width = x.dtype.type, x.shape[1]
    for row in range(len(x)):
        total, squares = real(0), real(0)
        for i in range(width):
            total += x[row, i]
        mean = total / real(width)
        for i in range(width):
            squares += (x[row, i] - mean) * (x[row, i] - mean)
        rstd = real(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            y[row, i] = (x[row, i] - mean) * rstd * scale[i] + bias[i]
        means[row], rstds[row] = mean, rstd


def layer_norm(site: Site, *, eps: float) -> Writer:
    def write(x: Array, scale: Array, bias: Array, y: Array, mean: Array, rstd: Array) -> None:
        _layer_norm(rows(x), flat(scale), flat(bias), float(eps), rows(y), flat(mean), flat(rstd))

    return write


@kernel
def _layer_norm_grad(
    dy: Array, x: Array, scale: Array, means: Array, rstds: Array, dx: Array, d_scale: Array, d_bias: Array
) -> None:
    real, width = x.dtype.type, x.shape[1]
    for row in range(len(x)):
        mean, rstd, plain, weighted = means[row], rstds[row], real(0), real(0)
        for i in range(width):
            plain += dy[row, i] * scale[i]
            weighted += dy[row, i] * scale[i] * (x[row, i] - mean)
        plain, weighted = plain / real(width), weighted * rstd * rstd / real(width)
        for i in range(width):
            dx[row, i] = rstd * (dy[row, i] * scale[i] - plain - (x[row, i] - mean) * weighted)
        for i in range(width):
            d_scale[i] += dy[row, i] * (x[row, i] - mean) * rstd
            d_bias[i] += dy[row, i]


def layer_norm_grad(site: Site) -> Writer | None:
    def write(
        dy: Array, x: Array, scale: Array, mean: Array, rstd: Array, dx: Array, d_scale: Array, d_bias: Array
    ) -> None:
        d_scale[:] = d_bias[:] = 0
        _layer_norm_grad(rows(dy), rows(x), flat(scale), flat(mean), flat(rstd), rows(dx), d_scale, d_bias)

    return write if alike(site, 0, 1) else None


@kernel
def _rms_norm(x: Array, scale: Array, eps: float, y: Array, rstds: Array) -> None:
    real, width = x.dtype.type, x.shape[1]
    for row in range(len(x)):
        squares = real(0)
        for i in range(width):
            squares += x[row, i] * x[row, i]
        rstds[row] = rstd = real(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            y[row, i] = x[row, i] * rstd * scale[i]


def rms_norm(site: Site, *, eps: float) -> Writer:
    return lambda x, scale, y, rstd: _rms_norm(rows(x), flat(scale), float(eps), rows(y), flat(rstd))


@kernel
def _rms_norm_grad(dy: Array, x: Array, scale: Array, rstds: Array, dx: Array, d_scale: Array) -> None:
    real, width = x.dtype.type, x.shape[1]
    d_scale[:] = 0
    for row in range(len(x)):
        rstd, weighted = rstds[row], real(0)
        for i in range(width):
            weighted += dy[row, i] * scale[i] * x[row, i]
        weighted *= rstd * rstd / real(width)
        for i in range(width):
            dx[row, i] = rstd * (dy[row, i] * scale[i] - x[row, i] * weighted)
        for i in range(width):
            d_scale[i] += dy[row, i] * x[row, i] * rstd


def rms_norm_grad(site: Site) -> Writer | None:
    def write(dy: Array, x: Array, scale: Array, rstd: Array, dx: Array, d_scale: Array) -> None:
        _rms_norm_grad(rows(dy), rows(x), flat(scale), flat(rstd), rows(dx), d_scale)

    return write if alike(site, 0, 1) else None
