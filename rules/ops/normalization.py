"""Normalization over the last dim. The statistics are extra results, kept for the gradient."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import accumulator
from spmd.rules.op import op, tuned_in
from spmd.rules.signature import Rule
from spmd.rules.value import Tensor


@op(
    Rule("... n, n, n -> ... n, ..., ...", staged="n"),
    dtypes=lambda x, scale, bias: (x, accumulator(x), accumulator(x)),
    precise=True,
    saved=2,
    tuned=tuned_in("normalization", "layer_norm"),
)
def layer_norm(x: Array, scale: Array, bias: Array, *, eps: float = 1e-5) -> tuple[Array, Array, Array]:
    mean = x.mean(-1)
    centred = x - mean[..., None]
    rstd = 1 / np.sqrt(np.square(centred).mean(-1) + eps)
    return centred * rstd[..., None] * scale + bias, mean, rstd


@layer_norm.gradient
def _(dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, out: Tensor) -> Tensor:
    return layer_norm_grad(dy[0], x, scale, *out[1:])


@op(
    Rule("... n, ... n, n, ..., ... -> ... n, n, n", reduced="...", staged="n"),
    linear="dy",
    precise=True,
    tuned=tuned_in("normalization", "layer_norm_grad"),
)
def layer_norm_grad(dy: Array, x: Array, scale: Array, mean: Array, rstd: Array) -> tuple[Array, Array, Array]:
    rows = tuple(range(x.ndim - 1))
    normal, scaled = (x - mean[..., None]) * rstd[..., None], dy * scale
    dx = scaled - scaled.mean(-1, keepdims=True) - normal * (scaled * normal).mean(-1, keepdims=True)
    return dx * rstd[..., None], (dy * normal).sum(rows), dy.sum(rows)


@op(
    Rule("... n, n -> ... n, ...", staged="n"),
    dtypes=lambda x, scale: (x, accumulator(x)),
    precise=True,
    saved=1,
    tuned=tuned_in("normalization", "rms_norm"),
)
def rms_norm(x: Array, scale: Array, *, eps: float = 1e-6) -> tuple[Array, Array]:
    rstd = 1 / np.sqrt(np.square(x).mean(-1) + eps)
    return x * rstd[..., None] * scale, rstd


@rms_norm.gradient
def _(dy: Tensor, x: Tensor, scale: Tensor, *, out: Tensor) -> Tensor:
    return rms_norm_grad(dy[0], x, scale, out[1])


@op(
    Rule("... n, ... n, n, ... -> ... n, n", reduced="...", staged="n"),
    linear="dy",
    precise=True,
    tuned=tuned_in("normalization", "rms_norm_grad"),
)
def rms_norm_grad(dy: Array, x: Array, scale: Array, rstd: Array) -> tuple[Array, Array]:
    normal, scaled = x * rstd[..., None], dy * scale
    dx = scaled - normal * (scaled * normal).mean(-1, keepdims=True)
    return dx * rstd[..., None], (dy * normal).sum(tuple(range(x.ndim - 1)))
