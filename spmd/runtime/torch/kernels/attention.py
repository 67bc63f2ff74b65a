"""Attention by `scaled_dot_product_attention`, or written out where that cannot serve, and rotary positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from spmd.mesh.block import Block
from spmd.rules.op import Site
from spmd.rules.ops import attention as ops
from spmd.rules.ops.masked_attention import masked_attention, masked_attention_grad
from spmd.runtime.torch.arrays import DeviceArray
from spmd.runtime.torch.kernels import fused_attention
from spmd.runtime.torch.kernels.random import kept
from spmd.runtime.torch.registry import indices, kernel, wide


def _repeated(x: Any, q: Any) -> Any:
    return x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1)


class _Attention:
    """Its q, k and v are `[batch, heads, seq, dim]`. With `added` it has the mask of `masked_attention`."""

    def __init__(
        self, operands: Sequence[Any], query: Block, *, causal: bool = False, scale: float, fill: float,
        safe: bool = False, rate: float, key: int, added: bool | None = None, **_: Any,
    ) -> None:  # fmt: skip
        self.operands, (self.seed, *self.masks) = [x.transpose(1, 2) for x in operands[:3]], operands[3:]
        self.query, self.causal, self.scale, self.fill = query, causal, scale, fill
        self.safe, self.rate, self.key, self.added = safe, rate, key, added
        self.keys, is_empty = operands[1].shape[1], not all(x.numel() for x in operands[:3])
        self.is_fused = safe and not rate and fill == -math.inf and len(self.masks) < 2 and not is_empty
        is_whole = query.shape[1] == query.global_shape[1] == self.keys
        self.needs_mask = bool(self.masks) or (causal and not is_whole)

    def _visible(self) -> Any:
        device, ahead = self.seed.device, self.keys - self.query.global_shape[1]
        return torch.arange(self.keys, device=device) <= indices(self.query, 1, device)[:, None] + ahead

    def arguments(self, q: Any, k: Any, v: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
        """For PyTorch's function."""
        if not self.needs_mask:
            return q, k, v, {"is_causal": self.causal, "scale": self.scale, "enable_gqa": k.shape[1] != q.shape[1]}
        mask = self.masks[0] if self.masks else self._visible()
        if self.causal and self.masks:
            mask = torch.where(self._visible(), mask, mask.dtype != torch.bool and -math.inf)
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
        # The kernels that take a mask need a key head for each query head.
        return q, _repeated(k, q), _repeated(v, q), {"attn_mask": mask, "scale": self.scale}

    def written_out(self, q: Any, k: Any, v: Any, *, shift: Any = 0) -> tuple[Any, Any]:
        """The result, and the log of each softmax's sum."""
        scores, masks, query = self.scale * wide(q) @ _repeated(wide(k), q).mT + shift, self.masks, self.query
        if self.added is not None:
            shown = self._visible()
            masks = [scores.new_full(shown.shape, self.fill).masked_fill_(shown, 0) if self.added else shown]
        for mask in masks:
            scores = torch.where(mask, scores, self.fill) if mask.dtype == torch.bool else scores + mask
        scores = torch.where(self._visible(), scores, -math.inf) if self.causal else scores
        lowest = torch.finfo(scores.dtype).min
        top = scores.detach().amax(-1, keepdim=True).clamp_min(lowest) if self.keys else lowest
        total = (weights := (scores - top).exp()).sum(-1, keepdim=True)
        weights = weights / (total := torch.where(total == 0, 1, total) if self.safe else total)
        if self.rate:
            grid = [*(indices(query, dim, q.device) for dim in (0, 2, 1)), torch.arange(self.keys, device=q.device)]
            is_kept = kept(self.seed, self.key, grid, ops.score_shape(query, self.keys), self.rate)
            weights = torch.where(is_kept, weights / (1 - self.rate), 0)
        return weights @ _repeated(wide(v), q), (top + total.log())[..., 0]


@kernel(ops.attention, masked_attention)
def _attention(*operands: Any, at: Site, **attrs: Any) -> Any:
    call, totals = _Attention(operands, at.inputs[0], **attrs), None
    if call.is_fused:
        mixed, totals = fused_attention.forward(*call.arguments(*call.operands))
    if totals is None:
        mixed, totals = call.written_out(*call.operands)
    return mixed.transpose(1, 2), totals


@kernel(ops.attention_grad, masked_attention_grad)
def _attention_grad(dy: Any, mixed: Any, totals: Any, *operands: Any, at: Site, **attrs: Any) -> Any:
    call, dy, grads = _Attention(operands, at.inputs[3], **attrs), dy.transpose(1, 2), None
    if call.is_fused and not call.needs_mask:
        *tensors, options = call.arguments(*call.operands)
        grads = fused_attention.backward(dy, [*tensors, mixed.transpose(1, 2), totals.to(wide(dy[:0]).dtype)], options)
    if not grads:
        with torch.enable_grad():
            q, k, v = sources = [x.detach().requires_grad_() for x in call.operands]
            if call.is_fused:
                *tensors, options = call.arguments(q, k, v)
                mixed = functional.scaled_dot_product_attention(*tensors, **options)
            else:
                mixed, _ = call.written_out(q, k, v)
            grads = torch.autograd.grad(mixed, sources, dy.to(mixed.dtype))
    return [x.transpose(1, 2) for x in grads]


@kernel(ops.attention_score_grad)
def _score_grad(dy: Any, _: Any, __: Any, *operands: Any, at: Site, **attrs: Any) -> Any:
    call, shift = _Attention(operands, at.inputs[3], **attrs), wide(dy.new_zeros(at.outputs[0].shape))
    with torch.enable_grad():
        mixed, _ = call.written_out(*call.operands, shift=shift.requires_grad_())
        return torch.autograd.grad(mixed, shift, dy.transpose(1, 2).to(mixed.dtype))


@kernel(ops.causal_softmax, widens=True)
def _causal_softmax(scores: Any, *, scale: float, at: Site, device: Any) -> Any:
    shown = torch.arange(scores.shape[-1], device=device) <= indices(at.inputs[0], -2, device)[:, None]
    return torch.where(shown, scale * scores, -math.inf).softmax(-1)


@kernel(ops.causal_softmax_grad, widens=True)
def _causal_softmax_grad(dy: Any, weights: Any, *, scale: float) -> Any:
    return scale * weights * (dy - (dy * weights).sum(-1, keepdim=True))


@kernel(ops.rotate)
def _rotate(x: Any, cos: Any, sin: Any, *, transposed: bool, out: Any) -> Any:
    (first, second), sines, sign = x.tensor_split(2, -1), sin.tensor_split(2, -1), 1 if transposed else -1
    new_first, new_second = torch.mul(x, cos, out=out).tensor_split(2, -1)
    new_first.addcmul_(second, sines[transposed], value=sign)
    new_second.addcmul_(first, sines[not transposed], value=-sign)
    return out


@lru_cache(maxsize=16)
def _turns(block: Block, frequencies: tuple[float, ...], device: Any, dtype: Any) -> list[Any]:
    tables = ops.turns(block, frequencies, False, np.dtype(np.float64))
    return [DeviceArray.of(np.tile(x, 2)[:, None], device).tensor.to(dtype) for x in tables]


@kernel(ops.rotary)
def _rotary(x: Any, *, frequencies: tuple[float, ...], inverse: bool, at: Site, out: Any) -> Any:
    return _rotate(x, *_turns(at.inputs[0], frequencies, x.device, x.dtype), transposed=inverse, out=out)
