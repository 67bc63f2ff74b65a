"""Normalization over the last dim. The statistics are extra results, kept for the gradient."""

from __future__ import annotations

import math

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, accumulator
from spmd.rules.op import op
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule


def shrinking(dtype: DType) -> float:
    """A power of two. The square of any number times it is far from overflow."""
    return 2.0 ** -(np.finfo(dtype).maxexp // 2 + 14)


def _row_mean(x: Tensor) -> Tensor:
    """Unlike NumPy's, it does not warn of rows that are empty."""
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def exact_mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """It cannot overflow, and that of equal values is that value. An ulp off, they would be normalized to 1."""
    count, most = math.prod(x.shape[axis] for axis in axes), np.finfo(x.dtype).max
    rough = np.clip((x / count).sum(axes, keepdims=True), -most, most)
    return rough + ((x - rough) / count).sum(axes, keepdims=True)


def normalized(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square, and the reciprocal of that root. Huge values are shrunk before squaring."""
    small, count = shrinking(x.dtype), math.prod(x.shape[axis] for axis in axes)
    is_huge = (np.abs(x) > 2.0**-28 / small).any(axes, keepdims=True)
    unit = np.where(is_huge, x.dtype.type(small), x.dtype.type(1))
    x = x * unit
    inverse = 1 / np.sqrt(np.square(x).sum(axes, keepdims=True) / count + eps * unit * unit)
    return x * inverse, unit * inverse


@op(
    Rule("... n, n, n -> ... n, ..., ...", staged="n"),
    dtypes=lambda x, scale, bias: (x, accumulator(x), accumulator(x)),
    precise=True,
    traceable=True,
    saved=2,
)
def layer_norm(x: Array, scale: Array, bias: Array, *, eps: float = 1e-5) -> tuple[Array, Array, Array]:
    mean = exact_mean(x, (-1,))
    normal, rstd = normalized(x - mean, (-1,), eps)
    return normal * scale + bias, mean[..., 0], rstd[..., 0]


@layer_norm.gradient
def _(dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, out: Tensor) -> Tensor:
    return layer_norm_grad(dy[0], x, scale, *out[1:])


@op(
    Rule("... n, ... n, n, ..., ... -> ... n, n, n", reduced="...", staged="n"),
    linear="dy",
    precise=True,
    traceable=True,
)
def layer_norm_grad(dy: Array, x: Array, scale: Array, mean: Array, rstd: Array) -> tuple[Array, Array, Array]:
    rows = tuple(range(x.ndim - 1))
    normal, scaled = (x - mean[..., None]) * rstd[..., None], dy * scale
    dx = scaled - _row_mean(scaled) - normal * _row_mean(scaled * normal)
    return dx * rstd[..., None], (dy * normal).sum(rows), dy.sum(rows)


@op(
    Rule("... n, n -> ... n, ...", staged="n"),
    dtypes=lambda x, scale: (x, accumulator(x)),
    precise=True,
    traceable=True,
    saved=1,
)
def rms_norm(x: Array, scale: Array, *, eps: float = 1e-6) -> tuple[Array, Array]:
    normal, rstd = normalized(x, (-1,), eps)
    return normal * scale, rstd[..., 0]


@rms_norm.gradient
def _(dy: Tensor, x: Tensor, scale: Tensor, *, out: Tensor) -> Tensor:
    return rms_norm_grad(dy[0], x, scale, out[1])


@op(
    Rule("... n, ... n, n, ... -> ... n, n", reduced="...", staged="n"),
    linear="dy",
    precise=True,
    traceable=True,
)
def rms_norm_grad(dy: Array, x: Array, scale: Array, rstd: Array) -> tuple[Array, Array]:
    normal, scaled = x * rstd[..., None], dy * scale
    dx = scaled - normal * _row_mean(scaled * normal)
    return dx * rstd[..., None], (dy * normal).sum(tuple(range(x.ndim - 1)))
