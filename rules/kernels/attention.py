"""Attention in tiles of queries. It never holds all the scores, and skips the keys that a tile cannot see."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.rules.counter import stream_of
from spmd.rules.kernels.dropout import drop_in_place
from spmd.rules.kernels.simd import exact, exp, flat, kernel, normalize
from spmd.rules.op import Site, Writer
from spmd.rules.ops.attention import score_grid, visible_keys

QUERIES_PER_TILE = 64
SCORES_PER_TILE = 1 << 16


@kernel
def _softmax(scores: Array, visible: Array, log_total: Array) -> None:
    for head in range(len(scores)):
        for query in range(len(visible)):
            row = scores[head, query]
            log_total[head, query] = normalize(row[: visible[query]])
            row[visible[query] :] = 0


@exact
def _weights(scores: Array, visible: Array, log_total: Array) -> None:
    for head in range(len(scores)):
        for query in range(len(visible)):
            row, shift = scores[head, query], log_total[head, query]
            for i in range(visible[query]):
                row[i] = exp(row[i] - shift)
            row[visible[query] :] = 0


@exact
def _score_grad(weights: Array, d_weights: Array, mean: Array) -> None:
    for head in range(len(weights)):
        for query in range(weights.shape[1]):
            row, d_row, shift = weights[head, query], d_weights[head, query], mean[head, query]
            for i in range(len(row)):
                d_row[i] = row[i] * (d_row[i] - shift)


class _Tiles:
    """A tile is one batch row, some key heads with one query head each, and a run of queries."""

    def __init__(self, query: Block, key: Block, causal: bool, fill: float, rate: float) -> None:
        batch, seq, heads, _ = query.shape
        self.keys, self.groups, self.fill, self.rate = key.shape[1], heads // key.shape[2], fill, rate
        self.visible = visible_keys(query, self.keys, causal)
        self.indices, self.shape = score_grid(query, self.keys)
        self.at_once = max(1, SCORES_PER_TILE // (min(seq, QUERIES_PER_TILE) * self.keys))
        self.starts = range(batch), range(0, key.shape[2], self.at_once), range(self.groups)

    def __iter__(self) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """Indices into `[batch, heads, seq]` of each tile's queries, and of the keys that they see."""
        for row, head, member in itertools.product(*self.starts):
            heads = slice(head * self.groups + member, (head + self.at_once) * self.groups, self.groups)
            for start in range(0, len(self.visible), QUERIES_PER_TILE):
                queries = slice(start, start + QUERIES_PER_TILE)
                seen = slice(self.visible[queries][-1])
                yield (row, heads, queries), (row, slice(head, head + self.at_once), seen)

    def scores(self, q: Array, k: Array, masks: list[Array], queries: Any, keys: Any) -> Array:
        scores = np.matmul(q[queries], k[keys].mT, order="C")
        for mask in masks:
            if mask.dtype == bool:
                np.copyto(scores, self.fill, where=~self.part(mask, q, queries, keys))
            else:
                scores += self.part(mask, q, queries, keys)
        return scores

    def part(self, mask: Array, q: Array, queries: Any, keys: Any) -> Array:
        return np.broadcast_to(mask, (*q.shape[:3], self.keys))[(*queries, keys[2])]

    def drop(self, x: Array, queries: Any, stream: np.uint64) -> None:
        row, heads, run = queries
        picks = (slice(row, row + 1), heads, run, slice(x.shape[-1]))
        drop_in_place(x, [index[pick] for index, pick in zip(self.indices, picks)], self.shape, stream, self.rate)


def _heads_first(*arrays: Array) -> list[Array]:
    return [x.swapaxes(1, 2) for x in arrays]


def attention(site: Site, *, causal: bool, scale: float, fill: float, rate: float, key: int) -> Writer | None:
    tiles = _Tiles(site.inputs[0], site.inputs[1], causal, fill, rate)

    def write(q: Array, k: Array, v: Array, seed: Array, *rest: Array) -> None:
        *masks, out, log_total = rest
        q, k, v, out = _heads_first(q * scale, k, v, out)
        stream = stream_of(seed, key) if rate else np.uint64()
        for queries, keys in tiles:
            weights = tiles.scores(q, k, masks, queries, keys)
            logs = np.empty(weights.shape[:2], weights.dtype)
            _softmax(weights, tiles.visible[queries[2]], logs)
            log_total[queries] = logs
            if rate:
                tiles.drop(weights, queries, stream)
            np.matmul(weights, v[keys], out=out[queries])

    return write if tiles.visible.all() else None


def attention_grad(site: Site, *, causal: bool, scale: float, fill: float, rate: float, key: int) -> Writer | None:
    tiles = _Tiles(site.inputs[3], site.inputs[4], causal, fill, rate)

    def write(dy: Array, out: Array, log_total: Array, q: Array, k: Array, v: Array, *rest: Array) -> None:
        seed, *masks, dq_out, dk_out, dv_out = rest
        mean = np.einsum("bshe,bshe->bhs", dy, out)
        dy, q, k, v, dq = _heads_first(dy, q * scale, k, v, dq_out)
        # Sums are kept head by head, so that a tile adds to consecutive memory.
        dk, dv = np.zeros(k.shape, k.dtype), np.zeros(v.shape, v.dtype)
        stream = stream_of(seed, key) if rate else np.uint64()
        for queries, keys in tiles:
            weights = tiles.scores(q, k, masks, queries, keys)
            rows = weights.shape[:2]
            if masks:
                # Under a mask as large as -1e9, rounding has taken the sum out of the log total.
                _softmax(weights, tiles.visible[queries[2]], np.empty(rows, weights.dtype))
            else:
                _weights(weights, tiles.visible[queries[2]], flat(log_total[queries]).reshape(rows))
            d_scores = np.matmul(dy[queries], v[keys].mT, order="C")
            if rate:
                tiles.drop(d_scores, queries, stream)
            _score_grad(weights, d_scores, flat(mean[queries]).reshape(rows))
            if masks and masks[-1].dtype == bool:
                d_scores *= tiles.part(masks[-1], q, queries, keys)
            if rate:
                tiles.drop(weights, queries, stream)
            np.matmul(d_scores, k[keys], out=dq[queries])
            dk[keys] += d_scores.mT @ q[queries]
            dv[keys] += weights.mT @ dy[queries]
        dq_out *= scale
        dk_out[...], dv_out[...] = _heads_first(dk, dv)

    return write if tiles.visible.all() else None
