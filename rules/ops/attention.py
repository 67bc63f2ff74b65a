"""Attention on `[batch, seq, heads, dim]`, in which query heads may share a key head, and rotary positions."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.factors import DimLayout, latest_centre
from spmd.mesh.reductions import DType, accumulator
from spmd.rules.counter import bits, drop_below
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, op
from spmd.rules.ops.random import dropout
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule
from spmd.rules.symbols import same
from spmd.rules.value import Value

QUERY, KEY, VALUE, OUT, LOG_TOTAL = "b s (h g) d", "b t h d", "b t h e", "b s (h g) e", "b (h g) s"


def _extras(seed: Shape, *masks: Shape) -> str:
    """The seed, and masks that may be broadcast along any dim."""
    dims = ([("1" if same(n, 1) else d) for d, n in zip(("b", "(h g)", "s", "t"), mask)] for mask in masks)
    return ", ".join([str(seed[0]), *map(" ".join, dims)])


def _rule(q: Shape, k: Shape, v: Shape, seed: Shape, *mask: Shape) -> Rule:
    return Rule(f"{QUERY}, {KEY}, {VALUE}, {_extras(seed, *mask)} -> {OUT}, {LOG_TOTAL}", whole="e")


def _flops(over_d: int, over_e: int) -> Any:
    """Each product spans only one of the factors d and e, while the grid has both, and the seed's dim."""

    def per_point(*, causal: bool, sizes: Mapping[str, int], splits: Mapping[str, DimLayout], mesh: Any) -> float:
        # Under a causal mask the rank with the latest queries sees the most keys.
        seen = 1 if not causal else latest_centre(splits["s"], mesh) if "s" in splits else 0.5
        return 2 * seen * (over_d / max(sizes["e"], 1) + over_e / max(sizes["d"], 1)) / (sizes.get("2") or sizes["3"])

    return per_point


def _example(d: Draw) -> Example:
    batch, seq, heads, groups = d.integer(1, 3), d.size(), d.integer(1, 3), d.integer(1, 3)
    keys = seq + d.choice((0, 0, 2))
    q, k, v = (d.floats((batch, *shape, 3)) for shape in ((seq, heads * groups), (keys, heads), (keys, heads)))
    mask = d.floats(tuple(d.choice((1, n)) for n in (batch, heads * groups, seq, keys)))
    attrs = {"causal": d.choice((True, False)), "rate": d.choice((0.0, 0.3)), "scale": 0.6, "fill": -1.0}
    return example(q, k, v, d.seed(), *[mask, d.floats(mask.shape) > 0][: d.integer(0, 2)], **attrs)


def visible_keys(query: Block, keys: int, causal: bool) -> Array:
    """How many keys each local query sees. Under a causal mask the last query sees them all."""
    if not causal:
        return np.full(query.shape[1], keys)
    return np.clip(query.indices(1) + 1 + keys - query.global_shape[1], 0, keys)


def score_grid(query: Block, keys: int) -> tuple[list[Array], Shape]:
    """The global indices and shape of the scores `[batch, heads, seq, keys]` that dropout draws for."""
    return [query.indices(0), query.indices(2), query.indices(1), np.arange(keys)], score_shape(query, keys)


def score_shape(query: Block, keys: int) -> Shape:
    batch, seq, heads, _ = query.global_shape
    return batch, heads, seq, keys


def _per_query_head(x: Array, q: Array) -> Array:
    """`[batch, heads, seq, dim]`, with each key head repeated for its queries."""
    return x.repeat(q.shape[2] // max(x.shape[2], 1), 2).swapaxes(1, 2)


def _scores(
    q: Array, k: Array, mask: tuple[Array, ...], query: Block, causal: bool, scale: float, fill: float
) -> Array:
    scores = (scale * q).swapaxes(1, 2) @ _per_query_head(k, q).mT
    for each in mask:
        scores = np.where(each, scores, fill) if each.dtype == bool else scores + each
    return np.where(np.arange(k.shape[1]) < visible_keys(query, k.shape[1], causal)[:, None], scores, -np.inf)


def _softmax(scores: Array, safe: bool) -> tuple[Array, Array]:
    """The weights, and the log of their sum before it is divided out."""
    top = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    total = np.where(total == 0, 1, total) if safe else total
    return weights / total, (top + np.log(total))[..., 0]


def _dropped(weights: Array, seed: Array, query: Block, rate: float, key: int) -> Array:
    if not rate:
        return weights
    if isinstance(weights, Value):
        return dropout(weights, seed, rate=rate, key=key)
    kept = bits(seed, key, *score_grid(query, weights.shape[-1])) >= drop_below(rate)
    return np.where(kept, weights / (1 - rate), 0)


@op(
    _rule,
    dtypes=lambda q, *others: (q, accumulator(q)),
    flops=_flops(over_d=1, over_e=1),
    precise=True,
    saved=1,
    example=_example,
)
def attention(
    q: Array, k: Array, v: Array, seed: Array, *mask: Array,
    causal: bool, scale: float, fill: float = -np.inf, safe: bool = False, rate: float = 0.0, key: int = 0, at: Site,
) -> tuple[Array, Array]:  # fmt: skip
    """Masks are added to the scores. The last may be boolean, and then the score is `fill` where it is False.

    A query whose scores are all -inf gives zero if `safe`, and otherwise NaN, as a softmax written out does.
    """
    weights, log_total = _softmax(_scores(q, k, mask, at.inputs[0], causal, scale, fill), safe)
    out = _dropped(weights, seed, at.inputs[0], rate, key) @ _per_query_head(v, q)
    return out.swapaxes(1, 2), log_total


@attention.gradient
def _(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, seed: Tensor, *mask: Tensor, out: Tensor, **attrs: Any) -> Any:
    operands = (dy[0], *out, q, k, v, seed, *mask)
    d_mask = [None if each.dtype == bool else attention_score_grad(*operands, **attrs) for each in mask]
    return *attention_grad(*operands, **attrs), None, *d_mask


def _grad_operands(shapes: tuple[Shape, ...]) -> str:
    return f"{OUT}, {OUT}, {LOG_TOTAL}, {QUERY}, {KEY}, {VALUE}, {_extras(*shapes[6:])}"


def _grad_example(d: Draw) -> Example:
    operands, attrs = _example(d)
    out, log_total = attention(*operands, **attrs)
    return example(d.floats(out.shape), out, log_total, *operands, **attrs)


def _weights_and_score_grad(
    dy: Array, out: Array, log_total: Array, q: Array, k: Array, v: Array, seed: Array, *mask: Array,
    causal: bool, scale: float, fill: float, safe: bool, rate: float, key: int, at: Site,
) -> tuple[Array, Array]:  # fmt: skip
    query = at.inputs[3]
    # The op's results are too rounded to serve: under a mask as large as -1e9, the log total has lost the sum.
    weights, _ = _softmax(_scores(q, k, mask, query, causal, scale, fill), safe)
    d_weights = _dropped(dy.swapaxes(1, 2) @ _per_query_head(v, q).mT, seed, query, rate, key)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    if mask and mask[-1].dtype == bool:
        d_scores = np.where(mask[-1], d_scores, 0)
    return _dropped(weights, seed, query, rate, key), d_scores


@op(
    lambda *shapes: Rule(f"{_grad_operands(shapes)} -> {QUERY}, {KEY}, {VALUE}", reduced="s g"),
    flops=_flops(over_d=3, over_e=2),
    traceable=True,
    precise=True,
    example=_grad_example,
)
def attention_grad(
    *operands: Array,
    causal: bool, scale: float, fill: float = -np.inf, safe: bool = False, rate: float = 0.0, key: int = 0, at: Site,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The gradients of q, k and v, from dy, the op's results and its operands."""
    dy, _, _, q, k = operands[:5]
    weights, d_scores = _weights_and_score_grad(
        *operands, causal=causal, scale=scale, fill=fill, safe=safe, rate=rate, key=key, at=at
    )

    def per_key_head(x: Array) -> Array:
        groups = q.shape[2] // max(k.shape[2], 1)
        return x.reshape(x.shape[0], k.shape[2], groups, *x.shape[2:]).sum(2).swapaxes(1, 2)

    dq = scale * (d_scores @ _per_query_head(k, q)).swapaxes(1, 2)
    return (
        dq,
        scale * per_key_head(d_scores.mT @ q.swapaxes(1, 2)),
        per_key_head(weights.mT @ dy.swapaxes(1, 2)),
    )


@op(
    lambda *shapes: Rule(f"{_grad_operands(shapes)} -> b (h g) s t", whole="t"),
    traceable=True,
    precise=True,
    example=_grad_example,
)
def attention_score_grad(
    *operands: Array,
    causal: bool, scale: float, fill: float = -np.inf, safe: bool = False, rate: float = 0.0, key: int = 0, at: Site,
) -> Array:  # fmt: skip
    """The gradient of the scores. It is computed only for a mask that is itself trained."""
    return _weights_and_score_grad(
        *operands, causal=causal, scale=scale, fill=fill, safe=safe, rate=rate, key=key, at=at
    )[1]


@op(
    Rule("... s t -> ... s t", whole="t"),
    precise=True,
    example=lambda d: example(d.floats(d.shape(2, 3)), scale=0.6),
)
def causal_softmax(scores: Array, *, scale: float, at: Site) -> Array:
    """The weights of attention that writes its scores out. Query i sees the keys up to i."""
    masked = np.where(np.arange(scores.shape[-1]) <= at.inputs[0].indices(-2)[:, None], scale * scores, -np.inf)
    weights = np.exp(masked - masked.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


@op(Rule("... t, ... t -> ... t", whole="t"), linear="dy", precise=True, traceable=True)
def causal_softmax_grad(dy: Array, weights: Array, *, scale: float = 1.0) -> Array:
    return scale * weights * (dy - (dy * weights).sum(-1, keepdims=True))


causal_softmax.gradient(lambda dy, scores, *, out, scale: causal_softmax_grad(dy, out, scale=scale))


@lru_cache(maxsize=64)
def turns(block: Block, frequencies: tuple[float, ...], inverse: bool, dtype: DType) -> tuple[Array, Array]:
    """The cosine and sine of each local position's angles."""
    angles = np.outer(block.indices(1), frequencies) * (-1 if inverse else 1)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def _rotary_example(d: Draw) -> Example:
    frequencies = tuple(d.floats((d.integer(1, 3),), 0.1, 1).tolist())
    x = d.floats((*d.shape(3, 3), 2 * len(frequencies)))
    return example(x, frequencies=frequencies, inverse=d.choice((False, True)))


@op(
    lambda x, *, frequencies: Rule("b s h (2 d) -> b s h (2 d)", whole="d", sizes={"d": len(frequencies)}),
    linear="x",
    precise=True,
    example=_rotary_example,
)
def rotary(x: Array, *, frequencies: tuple[float, ...], inverse: bool = False, at: Site) -> Array:
    """Turns elements i and i + dim/2 by the position, which is the global index, times frequency i."""
    cos, sin = (table[:, None] for table in turns(at.inputs[0], frequencies, inverse, x.dtype))
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


rotary.gradient(lambda dy, x, *, frequencies, inverse: rotary(dy, frequencies=frequencies, inverse=not inverse))


def _rotate_example(d: Draw) -> Example:
    lead, width = d.shape(1, 3), 2 * d.integer(1, 3)
    tables = (d.floats((*d.broadcastable(lead), width)) for _ in range(2))
    return example(d.floats((*lead, width)), *tables, transposed=d.choice((False, True)))


def _crossed(x: Tensor) -> Tensor:
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


@op(Rule("... d, ... d, ... d -> ... d", whole="d"), linear="x", precise=True, example=_rotate_example)
def rotate(x: Array, cos: Array, sin: Array, *, transposed: bool = False) -> Array:
    """As `rotary`, from tables that are as wide as `x`. If `transposed`, it is the gradient of that."""
    return x * cos - _crossed(x * sin) if transposed else x * cos + _crossed(x) * sin


@rotate.gradient
def _(dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *, transposed: bool) -> tuple[Tensor, ...]:
    d_sin = _crossed(dy) * x if transposed else dy * _crossed(x)
    return rotate(dy, cos, sin, transposed=not transposed), dy * x, d_sin
