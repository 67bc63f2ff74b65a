"""The experts' ops on tensors that are written out. On routed rows, the products run for one expert at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from spmd.rules.ops import experts as ops
from spmd.runtime.torch.registry import kernel


@kernel(ops.dispatch)
def _dispatch(x: Any, chosen: Any) -> Any:
    return torch.where(chosen[..., None], x if x.ndim > 2 else x[:, None], 0)


@kernel(ops.combine, widens=True)
def _combine(routed: Any, chosen: Any, *, summed: bool) -> Any:
    rows = torch.where(chosen[..., None], routed, 0)
    return rows.sum(1) if summed else rows


@kernel(ops.grouped_matmul)
def _grouped_matmul(x: Any, w: Any, *, transposed: bool) -> Any:
    return (x.transpose(0, 1) @ (w.mT if transposed else w)).transpose(0, 1)


@kernel(ops.grouped_outer)
def _grouped_outer(x: Any, y: Any) -> Any:
    return x.permute(1, 2, 0) @ y.transpose(0, 1)


@kernel(ops.grouped_grad_add)
def _grouped_grad_add(total: Any, x: Any, y: Any) -> Any:
    return total + _grouped_outer(x, y)


@kernel(ops.scaled_swiglu, widens=True)
def _scaled_swiglu(x: Any, scale: Any) -> Any:
    gate, value = x.tensor_split(2, -1)
    return functional.silu(gate).mul_(value).mul_(scale)


@kernel(ops.scaled_swiglu_grad, widens=True)
def _scaled_swiglu_grad(dy: Any, x: Any, scale: Any) -> Any:
    gate, value = x.tensor_split(2, -1)
    opened, d_gate = dy * functional.silu(gate), torch.ops.aten.silu_backward(dy * value, gate)
    return torch.cat([d_gate, opened], -1).mul_(scale), (opened * value).sum(-1, keepdim=True)
