"""Norms, the cross-entropy and Adam."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from spmd.mesh.block import Block
from spmd.rules.op import Site
from spmd.rules.ops import gemm, loss, normalization
from spmd.rules.ops.optimizer import LIMITS, AdamScalars, adam
from spmd.runtime.torch.registry import kernel, located, require, rows_of, strips, wide

aten = torch.ops.aten


def _alike(*tensors: Any) -> list[Any]:
    """The fused norms take one dtype. On a CPU they would also round their statistics to it."""
    is_fit = len({x.dtype for x in tensors}) == 1 and not tensors[0].is_cpu
    return [x.contiguous() if is_fit else wide(x).contiguous() for x in tensors]


@kernel(normalization.layer_norm)
def _layer_norm(x: Any, scale: Any, bias: Any, *, eps: float) -> Any:
    x, scale, bias = _alike(x, scale, bias)
    y, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], scale, bias, eps)
    return y, mean[..., 0], rstd[..., 0]


@kernel(normalization.layer_norm_grad)
def _layer_norm_grad(dy: Any, x: Any, scale: Any, mean: Any, rstd: Any, wanted: Sequence[bool] = (True,) * 3) -> Any:
    if not x.numel():
        return x, x.new_zeros(()), x.new_zeros(())
    (dy, x, scale), statistics = _alike(dy, x, scale), (each[..., None].contiguous() for each in (mean, rstd))
    return aten.native_layer_norm_backward(dy, x, x.shape[-1:], *statistics, scale, scale, wanted)


@kernel(normalization.rms_norm)
def _rms_norm(x: Any, scale: Any, *, eps: float, out: Sequence[Any]) -> Any:
    y, rstd = out
    torch.linalg.vector_norm(x, dim=-1, dtype=rstd.dtype, out=rstd).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    if x.is_cpu or scale.dtype != x.dtype:
        return torch.mul(x, rstd[..., None], out=y if y.dtype == rstd.dtype else None).mul_(scale), rstd
    return torch.rms_norm(x, x.shape[-1:], scale, eps), rstd


@kernel(normalization.rms_norm_grad)
def _rms_norm_grad(dy: Any, x: Any, scale: Any, rstd: Any, *, out: Sequence[Any]) -> Any:
    """That of a layer norm around zero, which also takes the mean of its result off. This puts it back."""
    dx, d_scale, _ = _layer_norm_grad(dy, x, scale, torch.zeros_like(rstd), rstd, (True, True, False))
    mean = dy.to(dx.dtype) @ scale.to(dx.dtype) * (rstd / x.shape[-1])
    return torch.add(dx, mean[..., None], out=out[0]), d_scale


def _label_places(labels: Any, ignore_index: int, logits: Block) -> tuple[Any, Any]:
    classes, counted = logits.global_shape[-1], labels != ignore_index
    message = f"A label is not one of the {classes} classes. To skip it, pass ignore_index."
    require(~counted | ((labels >= 0) & (labels < classes)), message)
    places, held = located(logits, -1, labels)
    return places, held & counted


@kernel(loss.sum_exp)
def _sum_exp(x: Any, shift: Any) -> Any:
    parts = strips(rows_of(x), wide(shift).expand(x.shape[:-1]).reshape(-1, 1))
    return torch.cat([(rows - top).exp_().sum(-1) for rows, top in parts]).view(x.shape[:-1])


@kernel(loss.target_logit)
def _target_logit(logits: Any, labels: Any, *, smoothing: float, ignore_index: int, at: Site) -> Any:
    places, held = _label_places(labels, ignore_index, at.inputs[0])
    if not logits.numel():
        return logits.new_zeros(())
    picked = torch.where(held, wide(logits.gather(-1, places[..., None])[..., 0]), 0)
    if not smoothing:
        return picked
    return (1 - smoothing) * picked + smoothing / at.inputs[0].global_shape[-1] * logits.sum(-1, dtype=picked.dtype)


@kernel(loss.cross_entropy)
def _cross_entropy(logits: Any, labels: Any, *, smoothing: float, ignore_index: int, at: Site) -> Any:
    total = _sum_exp(logits, top := wide(logits.amax(-1)))
    given = logits - top[..., None] if smoothing else logits
    target = _target_logit(given, labels, smoothing=smoothing, ignore_index=ignore_index, at=at)
    return torch.where(labels != ignore_index, (-target if smoothing else top - target) + total.log(), 0), top, total


@kernel(loss.cross_entropy_grad)
def _cross_entropy_grad(
    dy: Any, logits: Any, labels: Any, top: Any, total: Any, *, smoothing: float, ignore_index: int, at: Site, out: Any
) -> Any:
    (places, held), dy = _label_places(labels, ignore_index, at.inputs[1]), wide(dy)
    dy, spread = torch.where(labels != ignore_index, dy, 0), smoothing / at.inputs[1].global_shape[-1]
    by_row = (x.reshape(-1, 1) for x in (top, dy / total, places, -(1 - smoothing) * dy * held, dy))
    for rows, new, shift, factor, place, label, each in strips(rows_of(logits), rows_of(out), *by_row):
        own = torch.sub(rows, shift, out=new if new.dtype == shift.dtype else None).exp_().mul_(factor)
        new.copy_((own.sub_(spread * each) if smoothing else own).scatter_add_(1, place, label.to(own.dtype)))
    return out


@kernel(gemm.projected_loss)
def _projected_loss(
    x: Any, weight: Any, labels: Any, dy: Any, *total: Any,
    inputs_first: bool, grad: str, smoothing: float, ignore_index: int,
) -> Any:  # fmt: skip
    table, parts, sums = weight.T if inputs_first else weight, list[Any](), [wide(each).clone() for each in total]
    height = max(gemm.loss_rows(labels.numel(), x.shape[-1]), 1)
    for rows, own, each in zip(*(y.split(height) for y in (rows_of(x), labels.flatten(), dy.flatten()))):
        block = Block.whole((logits := rows @ table.T).shape)
        options: Any = {"smoothing": smoothing, "ignore_index": ignore_index, "at": Site((block, block), (), (), ())}
        losses, *statistics = _cross_entropy(logits, own, **options)
        _cross_entropy_grad(each, logits, own, *statistics, **options, out=logits)
        parts.append((losses, logits @ table))
        if grad:
            product = logits.T @ rows if grad == "v k" else rows.T @ logits
            sums = [sums[0].add_(product) if sums else wide(product)]
    losses, dx = map(torch.cat, zip(*parts))
    return losses.view(labels.shape), dx.view(x.shape), *sums


@kernel(adam)
def _adam(*operands: Any, out: Sequence[Any]) -> Any:
    """PyTorch's fused Adam takes its settings as Python numbers, which only a wait for the device could give."""
    s = AdamScalars(*operands[-1])
    for name, limit in LIMITS.items():
        value = getattr(s, name)
        require((value >= 0) & (value < limit), f"{name} must be at least 0{' and less than 1' * (limit < math.inf)}.")
    skips = s.skip != 0
    rate, shares = s.lr.masked_fill(skips, 0), [(1 - beta).masked_fill(skips, 0) for beta in (s.beta1, s.beta2)]
    scale, step = (x.masked_fill(skips, 0) for x in (1 / (1 - s.beta2_power), -s.lr / (1 - s.beta1_power)))
    decay, epsilon = 1 - rate * s.weight_decay, s.epsilon.masked_fill(skips, 1)
    for own, new in zip(zip(*[iter(operands[:-1])] * 4), zip(*[iter(out)] * 3)):
        for param, grad, first, second, *places in strips(*map(torch.atleast_1d, (*own, *new))):
            grad = (wide(grad) * s.grad_scale).to(wide(param).dtype).addcmul_(param, s.l2).masked_fill_(skips, 0)
            first = torch.lerp(wide(first), grad, shares[0].to(grad.dtype), out=_unless_half(places[1]))
            second = torch.lerp(wide(second), grad.square_(), shares[1].to(grad.dtype), out=_unless_half(places[2]))
            update = torch.div(first, torch.mul(second, scale, out=grad).sqrt_().add_(epsilon), out=grad).mul_(step)
            for place, result in zip(places, (update.addcmul_(param, decay), first, second)):
                place.copy_(result)
    return out


def _unless_half(place: Any) -> Any:
    return place if place.itemsize > 2 else None
