"""transformers' experts as routed tensors. Its own implementations sort all the tokens, which no layout can split."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from spmd.frontend.numpy.experts import by_expert
from spmd.frontend.torch.aten import aten, unsupported
from spmd.rules.ops import experts as ops
from spmd.rules.ops.contraction import as_operands
from spmd.rules.ops.creation import arange
from spmd.rules.ops.elementwise import cast
from spmd.rules.recorder import Tensor
from spmd.rules.value import TensorType

# What transformers gives each module of experts, for those who write an implementation.
INTERFACE = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm", "down_proj")


@torch.library.custom_op("spmd::dispatch", mutates_args=())  # type: ignore[untyped-decorator]
def dispatch(x: torch.Tensor, chosen: torch.Tensor, density: float) -> torch.Tensor:
    return torch.where(chosen[..., None], x if x.ndim > 2 else x[:, None], 0)


@torch.library.custom_op("spmd::combine", mutates_args=())  # type: ignore[untyped-decorator]
def combine(routed: torch.Tensor, chosen: torch.Tensor, density: float) -> torch.Tensor:
    return torch.where(chosen[..., None], routed, 0).sum(1)


@torch.library.custom_op("spmd::grouped_matmul", mutates_args=())  # type: ignore[untyped-decorator]
def grouped_matmul(x: torch.Tensor, weight: torch.Tensor, transposed: bool) -> torch.Tensor:
    return (x.transpose(0, 1) @ (weight.mT if transposed else weight)).transpose(0, 1).contiguous()


dispatch.register_fake(lambda x, chosen, density: x.new_empty(*chosen.shape, x.shape[-1]))
combine.register_fake(lambda routed, chosen, density: routed.new_empty(routed.shape[::2]))
grouped_matmul.register_fake(lambda x, weight, transposed: x.new_empty(*x.shape[:2], weight.shape[2 - transposed]))

aten("dispatch")(lambda x, chosen, density: ops.dispatch(x, chosen, density=density))
aten("scaled_swiglu")(lambda x, scale: ops.scaled_swiglu(x, scale))
aten("combine")(lambda routed, chosen, density: ops.combine(routed, chosen, density=density))
aten("grouped_matmul")(
    lambda x, w, transposed, *, out: ops.grouped_matmul(*as_operands(x, w, out.dtype), transposed=transposed)
)


@aten("_grouped_mm")
def _grouped_mm(x: Tensor, w: Tensor, ends: Tensor | None, bias: Tensor | None, *, out: TensorType) -> Tensor:
    """The rows come sorted by group. Those past the last of the `ends`, which PyTorch leaves unset, are zero."""
    if (x.ndim, w.ndim) != (2, 3) or ends is None or bias is not None:
        raise unsupported("a grouped_mm other than of rows and a stack of matrices")
    passed = arange(count=len(x))[:, None] >= ends
    chosen, density = passed.sum(1, keepdims=True) == arange(count=len(w)), 1 / len(w)
    routed = ops.grouped_matmul(*as_operands(ops.dispatch(x, chosen, density=density), w, out.dtype))
    return ops.combine(routed, chosen, density=density)


@aten("histc")
def _histogram(x: Tensor, bins: int, low: float, high: float, *, out: TensorType) -> Tensor:
    if low == high:
        raise unsupported("a histc with no range")
    x, is_counted = cast(x, np.float64).reshape(-1, 1), ((x >= low) & (x <= high)).reshape(-1, 1)
    places = np.minimum((np.where(is_counted, x, low) - low) * bins / (high - low), bins - 1).astype(np.int64)
    return by_expert(is_counted.astype(np.int64), places, bins).sum(0)


def is_experts(module: Any) -> bool:
    return all(hasattr(module, name) for name in INTERFACE) and hasattr(type(module).forward, "__wrapped__")


@contextmanager
def routed_experts(model: Any) -> Iterator[None]:
    found = [module for module in model.modules() if is_experts(module) and "forward" not in vars(module)]
    for module in found:
        module.forward = partial(_forward, module)
    try:
        yield
    finally:
        for module in found:
            del module.forward


def _forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """The gates scale the narrow rows between the two products, so that the wide results need not be kept."""
    name, device, experts = (
        "gate_up_proj" if module.has_gate else "up_proj",
        hidden_states.device,
        len(module.down_proj),
    )
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_cast else module.down_proj.dtype
    zeros, density = top_k_weights.new_zeros(len(hidden_states), experts), min(top_k_index.shape[1] / experts, 1.0)
    chosen, gates = (
        zeros.bool().scatter(1, top_k_index, True),
        zeros.scatter_add(1, top_k_index, top_k_weights).to(dtype),
    )
    rows, scales = (dispatch(x, chosen, density) for x in (hidden_states.to(dtype), gates[..., None]))
    wide = grouped_matmul(rows, getattr(module, name).to(dtype), not module.is_transposed)
    wide = wide + getattr(module, f"{name}_bias").to(dtype) if module.has_bias else wide
    wide = (module._apply_gate if module.has_gate else module.act_fn)(wide).to(dtype)
    down, bias = module.down_proj.to(dtype), module.down_proj_bias.to(dtype) if module.has_bias else None
    if module.has_post_expert_norm:
        rows = grouped_matmul(wide, down, not module.is_transposed)
        rows = module._apply_post_expert_norm(
            rows if bias is None else rows + bias, torch.arange(experts, device=device)
        )
        return combine(rows * scales, chosen, density).to(hidden_states.dtype)
    total = combine(grouped_matmul(wide * scales, down, not module.is_transposed), chosen, density)
    return (total if bias is None else total + gates @ bias).to(hidden_states.dtype)
