"""ATen's products, norms, attention, losses and random numbers, as `spmd.nn`'s."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from spmd.frontend.numpy import layers as nn
from spmd.frontend.torch.aten import ATEN, aten, tensor, unsupported
from spmd.mesh.reductions import accumulator, is_float
from spmd.rules.ops.activation import widened
from spmd.rules.ops.attention import rotate
from spmd.rules.ops.contraction import as_operands, einsum
from spmd.rules.ops.creation import arange
from spmd.rules.ops.elementwise import cast, detach
from spmd.rules.ops.indexing import scatter_sum
from spmd.rules.ops.normalization import exact_mean, rms_norm
from spmd.rules.recorder import Tensor
from spmd.rules.value import TensorType

REDUCTIONS = ("none", "mean", "sum")

aten("mm bmm matmul")(lambda x, y, *, out: tensor(x, out.dtype) @ tensor(y, out.dtype))
aten("_softmax softmax.int")(lambda x, dim, *, out: nn.softmax(cast(x, out.dtype), dim))
aten("_log_softmax log_softmax.int")(lambda x, dim, *, out: nn.log_softmax(cast(x, out.dtype), dim))


@aten("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, out: TensorType) -> Tensor:
    if weight.ndim != 2:
        raise unsupported("a linear layer whose weight is no matrix")
    rows = "abcdefghij"[: x.ndim - 1]
    y = einsum(*as_operands(x, weight, out.dtype), equation=f"{rows}k,nk->{rows}n")
    return y if bias is None else y + cast(bias, out.dtype)


@aten("addmm addmv")
def _addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float, alpha: float) -> Tensor:
    product = x @ y if alpha == 1 else widened(x @ y) * alpha
    return product if not beta else product + (bias if beta == 1 else widened(bias) * beta)


@aten("embedding")
def _embedding(table: Tensor, ids: Tensor, pad: int, by_frequency: bool, sparse: bool) -> Tensor:
    if by_frequency or sparse:
        raise unsupported("an embedding with sparse or scaled gradients")
    rows = nn.embedding(table, ids)
    return rows if pad < 0 else np.where((ids == pad)[..., None], detach(rows), rows)


@aten("_embedding_bag _embedding_bag_forward_only")
def _bags(
    table: Tensor, ids: Tensor, starts: Tensor, by_frequency: bool, mode: int, sparse: bool, weights: Any,
    has_end: bool, pad: int, *, out: Sequence[TensorType],
) -> Any:  # fmt: skip
    if mode == 2:
        raise unsupported("an embedding bag that takes the maximum")
    rows, count = widened(_embedding(table, ids, -1, by_frequency, sparse)), out[0].shape[0]
    # What lies in no bag goes to one more.
    bags = np.where(ids == pad, count, (arange(count=len(ids))[:, None] >= starts).sum(1) - 1)
    total = scatter_sum(rows if weights is None else rows * weights[:, None], bags, sizes=(count + 1,))
    sizes = np.maximum(scatter_sum(np.ones_like(rows[:, :1]), bags, sizes=(count + 1,)), 1) if mode else 1
    return (total / sizes)[:count], None, None, None


aten("one_hot")(lambda ids, *, out: nn.one_hot(ids, out.shape[-1], out.dtype))


def _over_last_dims(norm: Any, x: Tensor, shape: Sequence[int], *weights: Tensor | None, eps: float) -> Tensor:
    flat = (None if weight is None else weight.reshape(-1) for weight in weights)
    return norm(x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape)), *flat, eps).reshape(x.shape)


aten("layer_norm")(lambda x, shape, scale, bias, eps: _over_last_dims(nn.layer_norm, x, shape, scale, bias, eps=eps))
aten("native_layer_norm")(
    lambda x, shape, scale, bias, eps: (ATEN["layer_norm"](x, shape, scale, bias, eps), None, None)
)
aten("native_group_norm")(
    lambda x, scale, bias, n, c, size, groups, eps: (nn.group_norm(x, groups, scale, bias, eps), None, None)
)
aten("group_norm")(lambda x, groups, scale, bias, eps: nn.group_norm(x, groups, scale, bias, eps))


@aten("rms")
def _rms(x: Tensor, scale: Tensor | None, eps: float, *, out: TensorType) -> Tensor:
    x = cast(x, out.dtype) if out.dtype.itemsize > x.dtype.itemsize else x
    scale = np.ones_like(x, shape=x.shape[-1:]) if scale is None else scale
    # Rounded to half precision, a scale such as 1 + weight would lose most of the weight.
    return rms_norm(x, scale if scale.dtype == x.dtype else cast(scale, accumulator(x.dtype)), eps=eps)[0]


def _scaled(x: Tensor, mean: Tensor, variance: Tensor, scale: Any, bias: Any, eps: float) -> Tensor:
    def by_channel(y: Tensor) -> Tensor:
        return widened(y).reshape(-1, *[1] * (x.ndim - 2))

    y = (widened(x) - by_channel(mean)) / np.sqrt(by_channel(variance) + eps)
    y = y if scale is None else y * by_channel(scale)
    return y if bias is None else y + by_channel(bias)


@aten("_native_batch_norm_legit_no_training")
def _frozen_norm(x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float) -> Any:
    return _scaled(x, mean, variance, scale, bias, eps), None, None


@aten("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Tensor, scale: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> Any:
    """The statistics are those of the whole batch, however it is split."""
    if not training:
        return _scaled(x, means, variances, scale, bias, eps), None, None, means, variances
    axes, count = (0, *range(2, x.ndim)), x.size // x.shape[1]
    mean = exact_mean(widened(x), axes)
    variance = np.square(widened(x) - mean).mean(axes)
    news = ((means, mean.reshape(-1)), (variances, variance * (count / max(count - 1, 1))))
    running = (None if old is None else (1 - momentum) * widened(old) + momentum * detach(new) for old, new in news)
    return _scaled(x, mean, variance, scale, bias, eps), None, None, *running


@aten("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(x: Tensor, scale: Any, bias: Any, _: bool, momentum: float, eps: float) -> Any:
    return _batch_norm(x, scale, bias, None, None, True, momentum, eps)[:3]


@aten("scaled_dot_product_attention")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, rate: float, causal: bool, *, scale: Any, random: nn.Random,
    out: TensorType,
) -> Tensor:  # fmt: skip
    lead, (queries, keys) = out.shape[:-2], (q.shape[-2], k.shape[-2])
    if causal and queries != keys:
        # PyTorch's first query sees one key, where our last sees them all.
        mask, causal = np.tri(queries, keys, dtype=bool), False

    def four_dims(x: Tensor, heads: int) -> Tensor:
        shape = (*lead[:-1], heads, *x.shape[-2:])
        return np.broadcast_to(x, shape).reshape(-1, *shape[-3:])

    def heads_of(*xs: Tensor) -> int:
        return max(x.shape[-3] if x.ndim > 2 else 1 for x in xs)

    if mask is not None and len(lead) > 2:
        mask = four_dims(mask, heads_of(mask))
    counts = heads_of(q, k, v), heads_of(k, v), heads_of(k, v)
    q, k, v = (four_dims(cast(x, out.dtype), heads).swapaxes(1, 2) for x, heads in zip((q, k, v), counts))
    mixed = nn.attention(q, k, v, mask, causal=causal, scale=scale, dropout=rate, random=random)
    return mixed.swapaxes(1, 2).reshape(out.shape)


@aten("attention")
def _recognised_attention(
    q: Tensor, k: Tensor, v: Tensor, terms: Sequence[Tensor], window: int, causal: bool, rate: float, scale: Any,
    *, random: nn.Random, out: TensorType,
) -> Tensor:  # fmt: skip
    if window:
        places = arange(count=k.shape[1])
        terms = [*terms, places > places[:, None] - window]
    q, k, v = (cast(x, out.dtype) for x in (q, k, v))
    mask = reduce(operator.and_, terms) if terms else None
    return nn.attention(q, k, v, mask, causal=causal, scale=scale, dropout=rate, random=random)


aten("rotate")(lambda x, cos, sin, *, out: rotate(*(cast(y, out.dtype) for y in (x, cos, sin))))
aten("swiglu")(lambda gate, value: nn.swiglu(gate, value))


@aten("token_loss")
def _token_loss(logits: Tensor, labels: Tensor, reduction: int, ignored: int, smoothing: float) -> Tensor:
    total = nn.cross_entropy(logits, labels, label_smoothing=smoothing, ignore_index=ignored, reduction="sum")
    return total / (labels != ignored).sum(dtype=total.dtype) if REDUCTIONS[reduction] == "mean" else total


@aten("cross_entropy_loss")
def _cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float) -> Tensor:
    """The classes are dim 1. A mean over no labels is NaN."""
    x, reduce = widened(np.moveaxis(x, min(1, x.ndim - 1), -1)), REDUCTIONS[reduction]
    if is_float(target.dtype):
        shares = np.moveaxis(target, min(1, x.ndim - 1), -1) * (1 - smoothing) + smoothing / x.shape[-1]
        losses = -(nn.log_softmax(x) * (shares if weight is None else shares * weight)).sum(-1)
        return losses if reduce == "none" else getattr(np, reduce)(losses)
    counted = target != ignored
    if weight is None:
        losses = nn.cross_entropy(x, target, label_smoothing=smoothing, ignore_index=ignored, reduction="none")
    else:
        counted = counted * nn.embedding(weight[:, None], np.where(counted, target, 0))[..., 0]
        losses = (1 - smoothing) * counted * nn.cross_entropy(x, target, ignore_index=ignored, reduction="none")
        if smoothing:
            losses = losses - smoothing * np.where(target != ignored, (nn.log_softmax(x) * weight).mean(-1), 0)
    return losses if reduce == "none" else losses.sum() / (counted.sum(dtype=x.dtype) if reduce == "mean" else 1)


@aten("native_dropout")
def _dropout(x: Tensor, rate: float, training: bool | None, *, random: nn.Random) -> Any:
    return x if training is False else x * 0 if rate == 1 else random.dropout(x, rate), None


aten("rand rand_like")(lambda *, random, out: random.uniform(out.shape, out.dtype))
aten("randn randn_like")(lambda *, random, out: random.normal(out.shape, out.dtype))
aten("randperm")(lambda *, random, out: np.argsort(random.uniform(out.shape, np.float64)))
aten("uniform")(lambda x, low, high, *, random: low + (high - low) * random.uniform(x.shape, accumulator(x.dtype)))
aten("normal_functional")(lambda x, mean, std, *, random: mean + std * random.normal(x.shape, accumulator(x.dtype)))
aten("bernoulli.p")(lambda x, p, *, random: random.uniform(x.shape) < p)
aten("bernoulli.default")(lambda p, *, random: random.uniform(p.shape) < p)
