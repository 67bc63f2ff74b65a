"""The built-in rewrites: attention and GELU that are written out by hand become single ops.

Attention that is written out is found in these forms:

- q, k and v: made in any way, such as sliced from one packed array; with 2 to 4 dims; all heads may share one key head
- the two products: `@` or `np.einsum`
- the scale: on q, a factor or a divisor of the scores, or absent
- the mask: up to two that are added, then one `np.where` with a constant
- the softmax: `nn.softmax`, or `exp` over its sum, with or without the maximum taken off
- dropout: `Random.dropout` of the weights

A lone causal mask that the function builds itself (`np.tril`, `np.tri`, `np.triu`, compared `np.arange`s) is never
made, for a fixed length of up to 16,384. Its fill must be -10,000 or less. Each run bounds the scores by the longest
query and key, and skips the hidden keys only if their weights round to zero and all operands are finite. Otherwise it
computes the whole score matrix, and takes the memory for it. Any other mask stays an array, and takes its own memory.

As in NumPy, a row whose scores are all minus infinity gives NaN, and so does a softmax that overflows because its
maximum was not taken off.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.causal import above_the_diagonal
from spmd.graph.patterns import Pattern, pattern
from spmd.mesh.reductions import DType, accumulator, is_float
from spmd.rules.ops import activation
from spmd.rules.ops.activation import GELU_CUBIC, GELU_SCALE
from spmd.rules.ops.attention import attention
from spmd.rules.ops.contraction import terms_of
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.masked_attention import masked_attention
from spmd.rules.recorder import Tensor
from spmd.rules.symbols import same, same_shape

# Beside scores of the usual size, one this low has no weight, so that its key can be skipped.
HIDDEN = -1e4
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
    values = astype(v) | v
    out = narrow @ values | einsum(narrow, values, equation=second)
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
        and is_float(m.v.dtype)
        and m.v.dtype.itemsize <= m.values.dtype.itemsize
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


def _causal(m: Any, masks: list[tuple[Tensor, bool]], fill: float) -> dict[str, Any] | None:
    """How the later keys are hidden, if the only mask is a causal one."""
    if len(masks) != 1 or not same_shape(masks[0][0].shape[-2:], m.product.shape[-2:]):
        return None
    ((mask, hides),) = masks
    if (above := above_the_diagonal(mask)) is None:
        return None
    if mask.dtype == bool:
        return {"fill": fill, "added": False} if above == hides and fill <= HIDDEN else None
    return {"fill": float(above), "added": True} if above <= HIDDEN else None


def _precision(m: Any, has_masks: bool) -> DType:
    """That of the first product, unless what comes later has digits or a range that this would lose."""
    return max((x.dtype for x in (m.product, m.v, *[m.wide] * has_masks)), key=lambda dtype: dtype.itemsize)


def _overflowing(out: Tensor, log_total: Tensor, dtype: DType) -> Tensor:
    """Without the maximum taken off, a softmax is NaN where its exponentials overflow or all vanish."""
    limits = np.finfo(dtype if dtype.kind == "f" else accumulator(dtype))
    fits = (log_total <= math.log(limits.max)) & (log_total >= math.log(limits.smallest_subnormal) - math.log(2))
    return out * cast(np.where(fits, 1, np.nan), out.dtype)[..., None]


@pattern(SOURCE, where=_is_attention)
def flash_attention(**found: Any) -> Tensor:
    m = SimpleNamespace(**found)
    *orders, back = _orders(m)
    given = ((m.bias, False), (m.more, False), (m.shown, False), (m.hidden, True))
    masks = [(mask, hides) for mask, hides in given if mask is not None]
    fill = -math.inf if m.fill is None else float(m.fill.item())
    causal = _causal(m, masks, fill)
    dtype = _precision(m, has_masks=bool(masks and not causal))
    # The op takes [batch, seq, heads, dim], where the pattern holds [batch, heads, seq, dim].
    q, k, v = (_four_dims(cast(x, dtype).transpose(order)).swapaxes(1, 2) for x, order in zip((m.q, m.k, m.v), orders))
    scale = 1.0
    for number, power in ((m.factor, 1), (m.divisor, -1)):
        if number is not None and number.is_constant and number.item():
            scale = float(number.item()) ** power
        elif number is not None:
            q = (np.multiply if power > 0 else np.divide)(q, cast(number, q.dtype).reshape(()))
    seed = np.zeros(2, np.uint64) if m.seed is None else m.seed
    attrs = {"scale": scale, "rate": m.rate or 0.0, "key": m.key or 0}
    if causal:
        out, log_total = masked_attention(q, k, v, seed, **causal, **attrs)
    else:
        arrays = (~x if hides else x if x.dtype == bool else cast(x, accumulator(dtype)) for x, hides in masks)
        out, log_total = attention(q, k, v, seed, *map(_four_dims, arrays), causal=False, fill=fill, **attrs)
    out = cast(out, m.out.dtype).swapaxes(1, 2)
    if m.powers is not None and m.top is None:
        out = _overflowing(out, log_total, m.powers.dtype)
    return out.reshape(out.shape[4 - m.out.ndim :]).transpose(back)


# A NumPy scalar such as np.sqrt(2 / np.pi) widens float32, hence the casts.
@pattern(
    f"""
    cube = x**3 | x * x * x | x**2 * x
    sum = x + ({GELU_CUBIC} * cube | {GELU_CUBIC} * x * x * x)
    gate = 1 + tanh({GELU_SCALE} * (sum | astype(sum)))
    half = 0.5 * x | x / 2
    wide = x | astype(x)
    (half | astype(half)) * gate | wide * (0.5 * gate) | wide * gate * 0.5 | wide * gate / 2
""",
    where=lambda x, gate: is_float(x.dtype) and x.dtype.itemsize <= gate.dtype.itemsize,
)
def gelu(x: Tensor, gate: Tensor) -> Tensor:
    return cast(activation.gelu(x), gate.dtype)


BUILT_IN = (flash_attention, gelu)


def patterns_for(fuse: bool | Iterable[Pattern]) -> tuple[Pattern, ...]:
    """No pattern for False; else the user's own, which have the first pick, and the built-in ones."""
    if isinstance(fuse, bool):
        return BUILT_IN if fuse else ()
    own = tuple(fuse) if isinstance(fuse, Iterable) else (fuse,)
    if not all(isinstance(x, Pattern) for x in own):
        raise Error(f"fuse={fuse!r} is no list of patterns. Give True, False, or functions under @spmd.pattern.")
    return own + BUILT_IN
