"""Attention in tiles of queries. It never holds all the scores, and skips the keys that a tile cannot see.

A tile's queries lie along the lanes of a vector, so the softmax over keys needs no work across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.op import Op, Site, freeze
from spmd.rules.ops import attention as ops
from spmd.rules.ops.attention import score_grid, visible_keys
from spmd.rules.ops.masked_attention import causal_mask, masked_attention, masked_attention_grad
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.kernels.products import times_panel
from spmd.runtime.cpu.kernels.random import Dropping, row_starts
from spmd.runtime.cpu.llvm.flow import Lanes, Variable, count, lanes, ragged_lanes
from spmd.runtime.cpu.llvm.functions import exp, log
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel, lanes_of
from spmd.runtime.cpu.llvm.numbers import Number, larger, number, select, smaller
from spmd.runtime.cpu.registry import compiled_for, kernel_for, takes_bfloat16, tuned_writer


def _pack(x: Grid, out: Grid, start: Any = 0, rows: Any = None) -> None:
    """Copies rows into consecutive memory: those of one head lie so far apart that they share few cache lines."""
    for row in count(x.shape[0] if rows is None else rows):
        for i in lanes(x.shape[1]):
            out[row, i.padded] = x[start + row, i]


class _Head:
    """One key head of one batch row, with the memory for a tile of its queries."""

    def __init__(self, shared: Sequence[Any], memory: Sequence[Grid]) -> None:
        self.q, self.k, self.v, self.masks, self.visible, numbers, dropout = shared
        # `no_total` stands in for the sum of a row that is all hidden.
        self.groups, self.scale, self.fill, self.no_total = numbers
        self.keys, self.values, self.queries, self.weights = memory
        self.dropping, self.starts = Dropping.of(*dropout[1:]) if dropout else None, dropout and dropout[0]
        self.whole, self.dtype = Lanes(number(0)), self.q.dtype

    def each(self) -> Iterator[tuple[Number, Number]]:
        for row in count(self.q.shape[0]):
            for head in count(self.k.shape[2]):
                _pack(self.k.at(row, slice(None), head), self.keys)
                _pack(self.v.at(row, slice(None), head), self.values)
                yield row, head

    def tiles(self, row: Number, head: Number) -> Iterator[_Tile]:
        for member in count(self.groups):
            for at in ragged_lanes(self.q.shape[1]):
                yield _Tile(self, row, head * self.groups + member, at)


class _Tile:
    def __init__(self, head: _Head, row: Number, query_head: Number, at: Lanes) -> None:
        self.head, self.row, self.query_head, self.at = head, row, query_head, at
        self.visible, self.seen = head.visible[at], number(0)
        for query in at.each:
            self.seen = larger(self.seen, head.visible[query].to(np.int64))
        self.transpose(head.q, head.queries, head.scale)

    def own(self, x: Grid) -> Grid:
        """`[seq, dim]` of a `[batch, seq, heads, dim]` array."""
        return x.at(self.row, slice(None), self.query_head)

    def transpose(self, x: Grid, out: Grid, scale: Any = 1) -> None:
        for dim in count(x.shape[3]):
            out[dim, self.head.whole] = self.own(x)[self.at, dim] * scale

    def with_keys(self, rows: Grid, panel: Grid, put: Any) -> None:
        """For each key that is seen, its row times the panel."""
        whole = self.head.whole
        times_panel(self.seen, panel.shape[0], lambda t, d: rows[t, d], lambda d: panel[d, whole], put, rows.dtype)

    def over_keys(self, rows: Grid, weights: Grid, out: Grid, scale: Number) -> None:
        """The keys' rows, summed by each query's weights."""

        def put(dim: Number, total: Number) -> None:
            self.own(out)[self.at, dim] = total * scale

        whole = self.head.whole
        times_panel(out.shape[3], self.seen, lambda d, t: rows[t, d], lambda t: weights[t, whole], put, rows.dtype)

    def mask(self, mask: Grid, key: Number) -> Number:
        return mask[self.row, self.query_head, self.at, key]

    def exponentials(self) -> tuple[Number, Number]:
        """Leaves them in the head's weights. Returns the largest score, which they are relative to, and their sum."""
        head, whole = self.head, self.head.whole
        top, total = (Variable(number(first, head.dtype).spread()) for first in (np.finfo(head.dtype).min, 0))

        def put(key: Number, score: Number) -> None:
            for mask in head.masks:
                given = self.mask(mask, key)
                score = select(given, score, head.fill) if mask.dtype == bool else score + given
            head.weights[key, whole] = score = select(key.to(np.int32) < self.visible, score, -np.inf)
            top.value = larger(score, top.value)

        self.with_keys(head.keys, head.queries, put)
        for key in count(self.seen):
            head.weights[key, whole] = weight = exp(head.weights[key, whole] - top.value)
            total.value += weight
        return top.value, select(total.value == 0, head.no_total, total.value)

    def dropper(self) -> Any:
        """A function from a key and vectors to those vectors after dropout."""
        if not (dropping := self.head.dropping):
            return lambda key, *vectors: vectors
        starts = self.head.starts[self.row, self.query_head, self.at]

        def drop(key: Number, *vectors: Number) -> list[Number]:
            kept = dropping.keeps(starts + key.to(np.uint64))
            return [select(kept, x * dropping.gain, 0) for x in vectors]

        return drop


@Kernel
def _forward(out: Grid, log_total: Grid, shared: Sequence[Any], memory: Sequence[Grid]) -> None:
    head = _Head(shared, memory)
    for row, key_head in head.each():
        for tile in head.tiles(row, key_head):
            top, total = tile.exponentials()
            log_total[row, tile.query_head, tile.at] = top + log(total)
            if head.dropping:
                drop = tile.dropper()
                for key in count(tile.seen):
                    (head.weights[key, head.whole],) = drop(key, head.weights[key, head.whole])
            tile.over_keys(head.values, head.weights, out, 1 / total)


@Kernel
def _backward(
    dy: Grid, results: Sequence[Grid], shared: Sequence[Any], memory: Sequence[Grid], more: Sequence[Grid]
) -> None:
    """The softmax is made anew, since the op's results are too rounded to serve."""
    (dq, dk, dv), (d_keys, d_values, d_outs, d_scores, tile_rows, undropped) = results, more
    head = _Head(shared, memory)
    whole = head.whole

    def add_by_key(tile: _Tile, weights: Grid, x: Grid, totals: Grid) -> None:
        queries = smaller(x.shape[1] - tile.at.start, weights.shape[1])
        _pack(tile.own(x), tile_rows, tile.at.start, queries)

        def columns(at: Lanes) -> None:
            def put(key: Number, total: Number) -> None:
                totals[key, at] += total

            times_panel(tile.seen, queries, lambda t, s: weights[t, s], lambda s: tile_rows[s, at], put, x.dtype)

        for at in ragged_lanes(x.shape[3]):
            columns(at.padded)

    def one(tile: _Tile) -> None:
        inverse, mean, drop = 1 / tile.exponentials()[1], Variable(number(0, dy.dtype).spread()), tile.dropper()
        tile.transpose(dy, d_outs)

        def put(key: Number, d_weight: Number) -> None:
            undropped[key, whole] = weight = head.weights[key, whole] * inverse
            head.weights[key, whole], d_weight = drop(key, weight, d_weight)
            d_scores[key, whole] = d_weight
            mean.value += weight * d_weight

        tile.with_keys(head.values, d_outs, put)
        for key in count(tile.seen):
            d_score = undropped[key, whole] * (d_scores[key, whole] - mean.value)
            if head.masks and head.masks[-1].dtype == bool:
                d_score = select(tile.mask(head.masks[-1], key), d_score, 0)
            d_scores[key, whole] = d_score
        tile.over_keys(head.keys, d_scores, dq, head.scale)
        add_by_key(tile, d_scores, head.q, d_keys)
        add_by_key(tile, head.weights, dy, d_values)

    for row, key_head in head.each():
        for totals in (d_keys, d_values):
            for key in count(totals.shape[0]):
                for i in ragged_lanes(totals.shape[1]):
                    totals[key, i.padded] = 0
        for tile in head.tiles(row, key_head):
            one(tile)
        for totals, result, scale in ((d_keys, dk, head.scale), (d_values, dv, 1)):
            for key in count(result.shape[1]):
                for i in lanes(result.shape[3]):
                    result[row, key, key_head, i] = totals[key, i.padded] * scale


class _Setting:
    """The arguments that both kernels take, for the site of the query `site.inputs[first]`."""

    def __init__(
        self, site: Site, first: int, causal: bool, scale: float, fill: float, safe: bool, rate: float, key: int
    ) -> None:
        query, (_, self.keys, heads, _) = site.inputs[first], site.inputs[first + 1].shape
        self.visible, self.dtype = visible_keys(query, self.keys, causal).astype(np.int32), site.output_dtypes[0]
        self.numbers = [query.shape[2] // heads, float(scale), float(fill), float(safe)]
        indices, shape = score_grid(query, self.keys)
        self.dropout = (row_starts(indices, shape), shape, key, rate) if rate else None
        self.lanes = lanes_of(self.dtype)
        self.dims = [site.inputs[first + offset].shape[3] for offset in (1, 2)]

    def shared(self, q: Array, k: Array, v: Array, seed: Array, *masks: Array) -> list[Any]:
        spread = [np.broadcast_to(mask, (q.shape[0], q.shape[2], q.shape[1], self.keys)) for mask in masks]
        dropout = self.dropout and [self.dropout[0], *Dropping.arguments(seed, *self.dropout[1:])]
        return [q, k, v, spread, self.visible, self.numbers, dropout]

    def memory(self, commands: CommandBuffer, panel_rows: int) -> list[Array]:
        """A row for each key, of both dims, and panels with a row for each dim and each key."""
        by_key = [(self.keys, self.padded(dim)) for dim in self.dims]
        return [
            commands.scratch(shape, self.dtype)
            for shape in (*by_key, (panel_rows, self.lanes), (self.keys, self.lanes))
        ]

    def padded(self, dim: int) -> int:
        return -(-dim // self.lanes) * self.lanes


@compiled_for(ops.attention)
def attention(site: Site, **attrs: Any) -> Writer | None:
    setting = _Setting(site, 0, **attrs)

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        _forward(commands, *arrays[-2:], setting.shared(*arrays[:-2]), setting.memory(commands, setting.dims[0]))

    return write if setting.visible.all() else None


@compiled_for(ops.attention_grad)
def attention_grad(site: Site, **attrs: Any) -> Writer | None:
    setting = _Setting(site, 3, **attrs)

    def write(commands: CommandBuffer, dy: Array, _out: Array, _log_total: Array, *arrays: Array) -> None:
        memory, more = (setting.memory(commands, dim) for dim in setting.dims)
        more.append(commands.scratch((setting.lanes, setting.padded(max(setting.dims))), setting.dtype))
        more.append(commands.scratch((setting.keys, setting.lanes), setting.dtype) if setting.dropout else memory[-1])
        _backward(commands, dy, list(arrays[-3:]), setting.shared(*arrays[:-3]), memory, more)

    return write if setting.visible.all() else None


def _may_skip(q: Array, k: Array, others: tuple[Array, ...], scale: float, fill: float) -> bool:
    """No score exceeds the longest query times the longest key."""
    with np.errstate(all="ignore"):
        lengths = [math.sqrt(np.einsum("...d,...d", x, x).max(initial=0)) for x in (q, k, *others)]
    reach = 2 * abs(scale) * lengths[0] * lengths[1]
    return math.isfinite(sum(lengths)) and fill + reach < math.log(np.finfo(q.dtype).smallest_subnormal) - 1


def _masked(skipping: Op, query: int, site: Site, *, added: bool, **attrs: Any) -> Writer | None:
    """`skipping` is the op without the hidden keys, and its operand number `query` is followed by k and v.

    Skipping those keys is the same only while their weights round to zero and meet no infinity, so each run bounds
    the scores, and computes all of them if it must.
    """
    if not (tiles := tuned_writer(skipping, freeze(skipping.with_defaults(attrs | {"causal": True})), site)):
        return None

    def with_hidden_keys(operands: tuple[Array, ...], outs: tuple[Array, ...]) -> None:
        q, k, v = operands[query : query + 3]
        if not _may_skip(q, k, (v, *operands[:query][:1]), attrs["scale"], attrs["fill"]):
            mask = causal_mask(site.inputs[query], q, k, attrs["fill"], added)
            for out, result in zip(outs, skipping.kernel(*operands, mask, causal=False, at=site, **attrs)):
                out[...] = result

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        tiles(commands, *arrays)
        commands.call(with_hidden_keys, arrays[: len(site.inputs)], arrays[len(site.inputs) :])

    return write


kernel_for(masked_attention)(partial(_masked, ops.attention, 0))
kernel_for(masked_attention_grad)(partial(_masked, ops.attention_grad, 3))


takes_bfloat16(ops.attention, ops.attention_grad)
