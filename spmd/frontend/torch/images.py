"""ATen's convolutions, pooling and resampling, over the last one, two or three dims."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from spmd.frontend.torch.aten import ATEN, aten, tensor, unsupported
from spmd.mesh.reductions import is_float
from spmd.rules.ops.activation import widened
from spmd.rules.ops.contraction import einsum
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.window import Sliding, fold, unfold
from spmd.rules.recorder import Tensor
from spmd.rules.value import TensorType


def _slidings(first: int, counts: Sequence[int], size: Any, stride: Any, padding: Any, dilation: Any) -> list[Sliding]:
    """For the dims from `first` on. A setting may be one number for all."""
    settings = zip(
        counts, *(np.broadcast_to(n, len(counts)).tolist() for n in (size, stride or size, padding, dilation))
    )
    return [
        Sliding(axis, count, width, -pad, step, gap)
        for axis, (count, width, step, pad, gap) in enumerate(settings, first)
    ]


@aten("convolution")
def _convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any,
    groups: int, *, out: TensorType,
) -> Tensor:  # fmt: skip
    """A product with the taps of each window. Transposed, it makes the taps, and adds them back."""
    places, taps, (rows, channels, *sizes) = "xyz"[: x.ndim - 2], "ijk"[: x.ndim - 2], x.shape
    slidings = _slidings(2, sizes if transposed else out.shape[2:], weight.shape[2:], stride, padding, dilation)
    x, weight = (cast(each, out.dtype) for each in (x, weight))
    for sliding in () if transposed else slidings:
        x = unfold(x, sliding=sliding)
    x, weight = x.reshape(rows, groups, channels // groups, *x.shape[2:]), weight.reshape(groups, -1, *weight.shape[1:])
    terms = f"bgc{places},gcf{taps}->bgf{places}{taps}" if transposed else f"bgc{places}{taps},gfc{taps}->bgf{places}"
    y = einsum(x, weight, equation=terms)
    y = y.reshape(*out.shape[:2], *y.shape[3:])
    for sliding in reversed(slidings) if transposed else ():
        y = fold(y, sliding=sliding, size=out.shape[sliding.axis])
    return y if bias is None else y + cast(bias, out.dtype).reshape(-1, *[1] * len(places))


aten("unfold")(
    lambda x, dim, size, step, *, out: unfold(x, sliding=Sliding(dim % x.ndim, out.shape[dim % x.ndim], size, 0, step))
)


def _windows(x: Tensor, counts: Sequence[int], size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Tensor:
    """With the taps as one new dim. Taps outside `x` are zero."""
    for sliding in _slidings(x.ndim - len(counts), counts, size, stride, padding, dilation):
        x = unfold(x, sliding=sliding)
    return x.reshape(*x.shape[: -len(counts)], math.prod(x.shape[-len(counts) :]))


def _max_pool(dims: int, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, *, out: Any) -> Any:
    """Of equal values, the first gets the gradient."""
    settings, sizes = (out[0].shape[-dims:], size, stride, padding, dilation), x.shape[-dims:]
    places = _windows(tensor(np.arange(1, math.prod(sizes) + 1)).reshape(sizes), *settings) - 1
    lowest = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    taps: Tensor = np.where(places >= 0, _windows(x, *settings), tensor(lowest, x.dtype))
    best = np.argmax(taps, -1, keepdims=True)
    return [np.take_along_axis(np.broadcast_to(y, taps.shape), best, -1)[..., 0] for y in (taps, places)]


def _mean_pool(
    dims: int, x: Tensor, size: Any, stride: Any, padding: Any, _: bool, counts_padding: bool, divisor: Any,
    *, out: TensorType,
) -> Tensor:  # fmt: skip
    wide, margins, counts = widened(x), np.broadcast_to(padding, dims) * counts_padding, out.shape[-dims:]
    counted = tensor(np.ones((x.shape[-dims:] + 2 * margins).tolist(), wide.dtype))
    divisor = divisor or _windows(counted, counts, size, stride, np.asarray(padding) * (not counts_padding)).sum(-1)
    return _windows(wide, counts, size, stride, padding).sum(-1) / divisor


def _mixed(x: Tensor, axis: int, weights: Any) -> Tensor:
    """`weights` is `[old, new]`. Each new element reads only those that it has a weight for."""
    taps = np.argsort(weights == 0, 0, kind="stable")[: max(np.count_nonzero(weights, 0).max(), 1)]
    shares = np.take_along_axis(weights, taps, 0)
    if len(taps) == 1 and (shares == 1).all():
        return np.take(x, taps[0], axis)
    taken = np.take(widened(x), np.where(shares == 0, taps[0], taps), axis)
    return (taken * tensor(shares.reshape(*shares.shape, *[1] * (x.ndim - axis - 1)), taken.dtype)).sum(axis)


def _adaptive_mean_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    if {*sizes} == {1}:
        return x.mean(tuple(range(-len(sizes), 0)), keepdims=True)
    for axis, new in enumerate(sizes, x.ndim - len(sizes)):
        starts, places = np.arange(new) * (old := x.shape[axis]), np.arange(old)[:, None]
        inside = (starts // new <= places) & (places < -(-(starts + old) // new))
        x = _mixed(x, axis, inside / inside.sum(0))
    return x


for _dims in (2, 3):
    ATEN[f"max_pool{_dims}d_with_indices"] = partial(_max_pool, _dims)
    ATEN[f"avg_pool{_dims}d"] = partial(_mean_pool, _dims)
    # PyTorch would take the public op apart into `as_strided`, where the channels lie last in memory.
    aten(f"adaptive_avg_pool{_dims}d _adaptive_avg_pool{_dims}d")(_adaptive_mean_pool)


def _resampled(op: Any, *operands: Any, out: TensorType) -> Tensor:
    """It works on each dim apart. PyTorch itself says how, by what it makes of a unit matrix."""
    x, sizes, *options, factors = operands
    if not is_float(x.dtype) and options:
        raise unsupported("interpolation of integers")
    dtype = torch.float64 if x.dtype == np.float64 else torch.float32
    for dim, old in enumerate(x.shape[2:]):
        # The other dims keep a size of 2, since some kernels treat a size of 1 as a special case.
        def along(own: Any, others: Any, dim: int = dim) -> list[Any]:
            return [own if each == dim else others for each in range(len(out.shape) - 2)]

        basis = torch.eye(old, dtype=dtype, device="cpu").view(1, old, *along(old, 1)).expand(1, old, *along(old, 2))
        with torch.autocast("cpu", enabled=False):
            found = op(
                basis.contiguous(), sizes and along(sizes[dim], 2), *options, factors and along(factors[dim], 1.0)
            )
        x = _mixed(x, dim + 2, found[0, :, *along(slice(None), 0)].numpy())
    return x


_RESAMPLINGS = (
    *(f"{kind}{dims}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
)
ATEN |= {f"{name}.vec": partial(_resampled, getattr(torch.ops.aten, name).vec) for name in _RESAMPLINGS}


@aten("grid_sampler_2d")
def _sampled(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    if mode > 1 or padding > 1:
        raise unsupported("grid_sample that is bicubic, or reflects")
    sides = []
    for size, place in zip(x.shape[2:], (widened(grid)[..., 1], widened(grid)[..., 0])):
        place = (place + 1) / 2 * (size - 1) if aligned else ((place + 1) * size - 1) / 2
        place = np.where(place <= 0, 0, np.where(place >= size - 1, size - 1, place)) if padding else place
        low = np.rint(place) if mode else np.floor(place)
        taps = [(low, 1)] if mode else [(low, 1 - (place - low)), (low + 1, place - low)]
        sides.append([(np.where(inside := (at >= 0) & (at < size), at, 0), np.where(inside, y, 0)) for at, y in taps])
    flat, total = widened(x).reshape(*x.shape[:2], -1), 0
    for (row, first), (column, second) in itertools.product(*sides):
        places = (cast(row, np.int64) * x.shape[3] + cast(column, np.int64)).reshape(len(x), 1, -1)
        total = total + np.take_along_axis(flat, places, 2) * cast(first * second, flat.dtype).reshape(places.shape)
    return np.reshape(total, (*x.shape[:2], *grid.shape[1:3]))
