"""Attention under a causal mask that a function writes out. Its hidden keys have a low score, but are there."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Op, Site, op
from spmd.rules.ops.attention import attention, attention_grad, visible_keys
from spmd.rules.recorder import Tensor


def causal_mask(query: Block, q: Array, k: Array, fill: float, added: bool) -> Array:
    shown = np.arange(k.shape[1]) < visible_keys(query, k.shape[1], causal=True)[:, None]
    return np.where(shown, 0, fill).astype(q.dtype) if added else shown


def _example(d: Draw) -> Example:
    shape = d.integer(1, 3), d.size(), d.integer(1, 3), 3
    attrs = {"fill": d.choice((-1.0, -1e4)), "added": d.choice((False, True)), "rate": d.choice((0.0, 0.3))}
    return example(*(d.floats(shape) for _ in "qkv"), d.seed(), scale=0.6, **attrs)


def _like(skipping: Op) -> dict[str, Any]:
    assert callable(skipping.flops)
    shared = {name: getattr(skipping, name) for name in ("rule", "dtypes", "precise", "saved", "traceable")}
    return shared | {"flops": partial(skipping.flops, causal=True)}


@op(**_like(attention), example=_example)
def masked_attention(
    q: Array, k: Array, v: Array, seed: Array, *, scale: float, fill: float, added: bool,
    rate: float = 0.0, key: int = 0, at: Site,
) -> tuple[Array, Array]:  # fmt: skip
    """`fill` takes the place of a hidden key's score, or is `added` to it."""
    mask = causal_mask(at.inputs[0], q, k, fill, added)
    return attention.kernel(q, k, v, seed, mask, causal=False, scale=scale, fill=fill, rate=rate, key=key, at=at)


@masked_attention.gradient
def _(dy: Tensor, *operands: Tensor, out: Tensor, **attrs: Any) -> Any:
    return *masked_attention_grad(dy[0], *out, *operands, **attrs), None


def _grad_example(d: Draw) -> Example:
    operands, attrs = _example(d)
    out, log_total = masked_attention(*operands, **attrs)
    return example(d.floats(out.shape), out, log_total, *operands, **attrs)


@op(**_like(attention_grad), example=_grad_example)
def masked_attention_grad(
    *operands: Array, scale: float, fill: float, added: bool, rate: float = 0.0, key: int = 0, at: Site
) -> tuple[Array, Array, Array]:
    mask = causal_mask(at.inputs[3], operands[3], operands[4], fill, added)
    return attention_grad.kernel(*operands, mask, causal=False, scale=scale, fill=fill, rate=rate, key=key, at=at)
