"""Attention under a causal mask that a function writes out. Its hidden keys have a low score, but are still there.

The tiled kernels skip those keys. That is the same only while their weights round to zero and meet no infinity, so
each run bounds the scores, and computes all of them if it must.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Op, Site, Writer, freeze, op
from spmd.rules.ops.attention import attention, attention_grad, visible_keys
from spmd.rules.tape import Tape
from spmd.rules.value import Tensor


def _mask(query: Block, q: Array, k: Array, fill: float, added: bool) -> Array:
    shown = np.arange(k.shape[1]) < visible_keys(query, k.shape[1], causal=True)[:, None]
    return np.where(shown, 0, fill).astype(q.dtype) if added else shown


def _may_skip(q: Array, k: Array, others: tuple[Array, ...], scale: float, fill: float) -> bool:
    """No score exceeds the longest query times the longest key."""
    with np.errstate(all="ignore"):
        lengths = [math.sqrt(np.einsum("...d,...d", x, x).max(initial=0)) for x in (q, k, *others)]
    reach = 2 * abs(scale) * lengths[0] * lengths[1]
    return math.isfinite(sum(lengths)) and fill + reach < math.log(np.finfo(q.dtype).smallest_subnormal) - 1


def _tiled(skipping: Op, query: int, site: Site, *, added: bool, **attrs: Any) -> Writer | None:
    """`skipping` is the op without the hidden keys, and its operand number `query` is followed by k and v."""
    if not (tiles := skipping.writer(freeze(skipping.with_defaults(attrs | {"causal": True})), site)):
        return None

    def with_hidden_keys(operands: tuple[Array, ...], outs: tuple[Array, ...]) -> None:
        q, k, v = operands[query : query + 3]
        if not _may_skip(q, k, (v, *operands[:query][:1]), attrs["scale"], attrs["fill"]):
            mask = _mask(site.inputs[query], q, k, attrs["fill"], added)
            for out, result in zip(outs, skipping.kernel(*operands, mask, causal=False, at=site, **attrs)):
                out[...] = result

    def write(tape: Tape, *arrays: Array) -> None:
        tiles(tape, *arrays)
        tape.call(with_hidden_keys, arrays[: len(site.inputs)], arrays[len(site.inputs) :])

    return write


def _example(d: Draw) -> Example:
    shape = d.integer(1, 3), d.size(), d.integer(1, 3), 3
    attrs = {"fill": d.choice((-1.0, -1e4)), "added": d.choice((False, True)), "rate": d.choice((0.0, 0.3))}
    return example(*(d.floats(shape) for _ in "qkv"), d.seed(), scale=0.6, **attrs)


def _like(skipping: Op, query: int) -> dict[str, Any]:
    assert callable(skipping.flops)
    shared = {name: getattr(skipping, name) for name in ("rule", "dtypes", "precise", "saved")}
    return shared | {"flops": partial(skipping.flops, causal=True), "tuned": partial(_tiled, skipping, query)}


@op(**_like(attention, query=0), example=_example)
def masked_attention(
    q: Array, k: Array, v: Array, seed: Array, *, scale: float, fill: float, added: bool,
    rate: float = 0.0, key: int = 0, at: Site,
) -> tuple[Array, Array]:  # fmt: skip
    """`fill` takes the place of a hidden key's score, or is `added` to it."""
    mask = _mask(at.inputs[0], q, k, fill, added)
    return attention.kernel(q, k, v, seed, mask, causal=False, scale=scale, fill=fill, rate=rate, key=key, at=at)


@masked_attention.gradient
def _(dy: Tensor, *operands: Tensor, out: Tensor, **attrs: Any) -> Any:
    return *masked_attention_grad(dy[0], *out, *operands, **attrs), None


def _grad_example(d: Draw) -> Example:
    operands, attrs = _example(d)
    out, log_total = masked_attention(*operands, **attrs)
    return example(d.floats(out.shape), out, log_total, *operands, **attrs)


@op(**_like(attention_grad, query=3), example=_grad_example)
def masked_attention_grad(
    *operands: Array, scale: float, fill: float, added: bool, rate: float = 0.0, key: int = 0, at: Site
) -> tuple[Array, Array, Array]:
    mask = _mask(at.inputs[3], operands[3], operands[4], fill, added)
    return attention_grad.kernel(*operands, mask, causal=False, scale=scale, fill=fill, rate=rate, key=key, at=at)
