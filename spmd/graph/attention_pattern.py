"""Attention written out by hand becomes the tiled op, which never holds the whole score matrix."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from spmd.graph.causal import HIDDEN, is_causal
from spmd.graph.patterns import pattern
from spmd.mesh.reductions import accumulator, is_float
from spmd.rules.ops.attention import attention
from spmd.rules.ops.contraction import terms_of
from spmd.rules.ops.elementwise import cast
from spmd.rules.symbols import same, same_shape
from spmd.rules.value import Tensor

# How q, k and v were made (sliced from a packed array, transposed, scaled) does not matter: those ops stay.
# A NumPy scalar such as np.sqrt(dim) widens float32 scores, hence the casts.
SOURCE = """
    product = q @ k | einsum(q, k, equation=first)
    scores = product | astype(product)
    scaled = scores * factor | scores / divisor | scores
    wide = scaled | astype(scaled)
    biased = wide + bias + more | wide + bias | wide
    masked = where(shown, biased, fill) | where(hidden, fill, biased) | biased
    top = max(masked, axis=axes) | reshape(max(masked, axis=axes))
    powers = exp(masked - top | masked)
    total = sum(powers, axis=axes) | reshape(sum(powers, axis=axes))
    weights = powers / total | softmax(masked, axis=axis)
    dropped = dropout(weights, seed, rate=rate, key=key) | weights
    narrow = dropped | astype(dropped)
    out = narrow @ v | einsum(narrow, v, equation=second)
    out
"""


def _orders(m: Any) -> list[list[int]]:
    """The transposes that take q, k and v to `[..., seq, dim]`, and such a result back. Empty if there are none."""
    lead = "bh"[: m.product.ndim - 2]
    q, k, scores = terms_of(m.first or f"{lead}sd,{lead}dt->{lead}st")
    weights, v, out = terms_of(m.second or f"{lead}st,{lead}te->{lead}se")
    wanted = [
        scores[:-1] + "".join({*q} - {*scores}),
        scores[:-2] + scores[-1] + "".join({*q} - {*scores}),
        weights[:-2] + weights[-1] + "".join({*v} - {*weights}),
    ]
    result = weights[:-1] + "".join({*v} - {*weights})
    pairs = [*zip((q, k, v), wanted), (result, out)]
    if any(sorted(old) != sorted(new) or len(old) != m.product.ndim for old, new in pairs):
        return []
    return [[old.index(letter) for letter in new] for old, new in pairs]


def _is_attention(**found: Any) -> bool:
    m = SimpleNamespace(**found)
    shape, last = m.product.shape, m.product.ndim - 1
    floats = (m.product, m.scores, m.wide, m.weights, m.narrow)
    if not (2 <= len(shape) <= 4 and all(x.ndim == len(shape) for x in (m.q, m.k, m.v)) and (orders := _orders(m))):
        return False
    q, k, v = (tuple(x.shape[axis] for axis in order) for x, order in zip((m.q, m.k, m.v), orders))
    return (
        all(is_float(x.dtype) and x.dtype.itemsize >= m.product.dtype.itemsize for x in floats)
        and (m.product.dtype.itemsize > 2 or m.out.dtype == m.product.dtype)
        and (m.axis == last or m.axes == (last,))
        and same_shape(m.weights.shape, shape)
        and all(x is None or same_shape(x.shape, (*shape[:-1], 1)) for x in (m.top, m.total))
        and all(x is None or same(x.size, 1) for x in (m.factor, m.divisor))
        and (m.fill is None or (m.fill.is_constant and m.fill.size == 1))
        # All the heads may share one key head.
        and (same_shape(q[:-1], shape[:-1]) and same_shape(k[:-1], v[:-1]))
        and (same_shape(k[:-2], shape[:-2]) or same_shape(k[:-2], (*shape[:-3], 1)))
        and not any(same(size, 0) for size in (*q, *k, *v))
    )


def _four_dims(x: Tensor) -> Tensor:
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _masks(m: Any) -> tuple[list[Tensor], bool, float]:
    """The masks to pass, whether a causal one is left out, and the score of what a boolean mask hides."""
    fill, masks, causal = -math.inf if m.fill is None else float(m.fill.item()), [], False
    given = ((m.bias, False), (m.more, False), (m.shown, False), (m.hidden, True))
    given = tuple((mask, hides) for mask, hides in given if mask is not None)  # type: ignore[assignment]
    for mask, hides in given:
        # Beside another mask, a finite fill could be the highest score of a row.
        is_exact = len(given) == 1 and (mask.dtype != bool or fill <= HIDDEN)
        if is_exact and same_shape(mask.shape[-2:], m.product.shape[-2:]) and is_causal(mask, hides):
            causal = True
        else:
            mask = mask if mask.dtype == bool else cast(mask, accumulator(m.product.dtype))
            masks.append(_four_dims(~mask if hides else mask))
    return masks, causal, fill


@pattern(SOURCE, where=_is_attention)
def flash_attention(**found: Any) -> Tensor:
    m = SimpleNamespace(**found)
    *orders, back = _orders(m)
    # The op takes [batch, seq, heads, dim], where the pattern holds [batch, heads, seq, dim].
    q, k, v = (
        _four_dims(cast(x, m.product.dtype).transpose(order)).swapaxes(1, 2)
        for x, order in zip((m.q, m.k, m.v), orders)
    )
    scale = 1.0
    for number, power in ((m.factor, 1), (m.divisor, -1)):
        if number is not None and number.is_constant and number.item():
            scale = float(number.item()) ** power
        elif number is not None:
            q = (np.multiply if power > 0 else np.divide)(q, cast(number, q.dtype).reshape(()))
    masks, causal, fill = _masks(m)
    seed = np.zeros(2, np.uint64) if m.seed is None else m.seed
    out, _ = attention(q, k, v, seed, *masks, causal=causal, scale=scale, fill=fill, rate=m.rate or 0.0, key=m.key or 0)
    out = cast(out, m.out.dtype).swapaxes(1, 2)
    return out.reshape(out.shape[4 - m.out.ndim :]).transpose(back)
