"""Collectives as messages between pairs of ranks. All that depends on the layouts is worked out once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.cluster import Cluster
from spmd.mesh.hops import Hop
from spmd.mesh.pieces import chunks, shared_pieces, view
from spmd.mesh.reductions import REDUCTIONS, accumulator, neutral
from spmd.mesh.routes import routes
from spmd.runtime.commands import CommandBuffer

_routes = lru_cache(maxsize=1 << 10)(routes)
# One array for each of this process's ranks that takes part.
Blocks = Mapping[int, Array]
# Messages are cut into chunks, which keeps counts below MPI's 2**31 and packed copies in cache.
CHUNK_BYTES = 1 << 19


class Message(NamedTuple):
    """`array` is the sender's data, or the receiver's place for it. Either may be strided.

    A receiver of at most a chunk may give `take`. It is handed the data where it arrives, to put calls on the
    command buffer that read it there, and `array` gives only its shape and dtype.
    """

    sender: int
    receiver: int
    array: Array
    take: Callable[[Array], None] | None = None


Exchange = Callable[[Sequence[Message], Sequence[Message], CommandBuffer], None]


class Leg(NamedTuple):
    """A hop, its source blocks, and C-ordered target blocks to fill."""

    hop: Hop
    sources: Blocks
    targets: Blocks


def groups(legs: Sequence[Leg], commands: CommandBuffer) -> Iterator[tuple[int, ...]]:
    """The ranks that reduce together with one of this process's. Each group may use the same scratch memory."""
    hop = legs[0].hop
    for group in sorted({hop.source.mesh.group(rank, hop.axes) for rank in legs[0].targets}):
        with commands.scope():
            yield group


def local(leg: Leg, commands: CommandBuffer) -> None:
    source, target = leg.hop.source, leg.hop.target
    # Where replicas become parts of a sum or a product, only the first may count.
    counted_once = [a for a in target.partial if a not in source.partial + source.split_axes]
    if target.reduction in ("max", "min"):
        counted_once = []
    for rank, block in leg.targets.items():
        counts = rank in source.mesh and not any(target.mesh.coords(rank)[axis] for axis in counted_once)
        if leg.hop.kind == "to_partial" and not (counts and source.block(rank) == target.block(rank)):
            commands.call(block.fill, neutral(target.reduction, block.dtype))
        for piece in shared_pieces(source.block(rank), target.block(rank)) if counts else ():
            commands.copy(view(leg.sources[rank], piece.source), view(block, piece.target))


def direct(
    legs: Sequence[Leg], ranks: Sequence[int], cluster: Cluster, commands: CommandBuffer
) -> tuple[list[Message], list[Message]]:
    """Copies what these ranks keep, and returns what they send and what they receive."""
    sends, receives, kept = [], [], []
    for hop, sources, targets in legs:
        for a, b, piece in _routes(hop, tuple(ranks), cluster):
            if a == b:
                kept += [(view(sources[a], piece.source), view(targets[a], piece.target))] * hop.keeps
                continue
            if a in sources:
                sends.append(Message(a, b, view(sources[a], piece.source)))
            if b in targets:
                receives.append(Message(a, b, view(targets[b], piece.target)))
    commands.copy_each(kept)
    return sends, receives


def all_reduce(
    legs: Sequence[Leg],
    group: tuple[int, ...],
    exchange: Exchange,
    combine: Callable[..., None],
    commands: CommandBuffer,
) -> None:
    reduction, here = legs[0].hop.source.reduction, [rank for rank in group if rank in legs[0].targets]
    if len(group) == 2:
        # Swapping whole parts moves no more bytes than scattering and gathering, in half the steps.
        wholes = {rank: {to: [leg.sources[rank] for leg in legs] for to in group} for rank in here}
        scatter_totals(
            exchange, wholes, {rank: [leg.targets[rank] for leg in legs] for rank in here}, reduction, commands
        )
        return
    if len(legs) == 1:
        combine(group, legs[0].sources, legs[0].targets, reduction, commands)
        return
    parts, totals = {}, {}
    for rank in here:
        sources = tuple(leg.sources[rank] for leg in legs)
        parts[rank], totals[rank] = commands.scratch((2, sum(x.size for x in sources)), sources[0].dtype)
        commands.call(np.concatenate, sources, None, parts[rank])
    combine(group, parts, totals, reduction, commands)
    for rank, total in totals.items():
        targets = [leg.targets[rank] for leg in legs]
        ends = itertools.accumulate(x.size for x in targets)
        commands.copy_each([(total[end - x.size : end], x.reshape(-1)) for x, end in zip(targets, ends)])


def reduce_scatter(legs: Sequence[Leg], group: tuple[int, ...], exchange: Exchange, commands: CommandBuffer) -> None:
    here = [rank for rank in group if rank in legs[0].targets]
    pieces = {
        rank: [(leg, x) for leg in legs for x in shared_pieces(leg.hop.source.block(rank), leg.hop.target.block(rank))]
        for rank in group
    }
    parts = {a: {b: [view(leg.sources[a], x.source) for leg, x in pieces[b]] for b in group} for a in here}
    totals = {rank: [view(leg.targets[rank], x.target) for leg, x in pieces[rank]] for rank in here}
    scatter_totals(exchange, parts, totals, legs[0].hop.source.reduction, commands)


class _Total:
    """Combines the parts of a chunk as they arrive. Half precision is rounded once, at the end."""

    def __init__(
        self, rank: int, own: Array, place: Array, others: list[int], reduction: str, commands: CommandBuffer
    ) -> None:
        self.so_far, self.place, self.combine, self.commands = own, place, REDUCTIONS[reduction], commands
        self.missing, self.is_last, wide = len(others), rank > max(others, default=rank), accumulator(place.dtype)
        self.total = place if wide == place.dtype else commands.scratch(place.shape, wide)

    def take(self, part: Array, count: int) -> None:
        # Two ranks that both make the total must agree in the sign of a zero maximum, and in a NaN's bits.
        first, second = (part, self.so_far) if self.is_last else (self.so_far, part)
        self.commands.combine(self.combine, first, second, self.total, count)
        self.so_far, self.missing = self.total, self.missing - 1
        if not self.missing:
            self.commands.copy(self.total, self.place)


def in_chunks(arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """Cuts large arrays and joins small ones, into lists of at most a chunk. Equal shapes are cut alike."""
    packet, size = list[Array](), 0
    for chunk in (chunk for x in arrays if x.size for chunk in chunks(x, CHUNK_BYTES // x.itemsize)):
        if size + chunk.nbytes > CHUNK_BYTES:
            yield packet
            packet, size = [], 0
        packet.append(chunk)
        size += chunk.nbytes
    if packet:
        yield packet


def scatter_totals(
    exchange: Exchange,
    parts: Mapping[int, Mapping[int, Sequence[Array]]],
    totals: Mapping[int, Sequence[Array]],
    reduction: str,
    commands: CommandBuffer,
) -> None:
    """`parts[a][b]` is rank a's share of `totals[b]`. They travel a chunk at a time."""
    outgoing = {(a, b): list(in_chunks(arrays)) for a, row in parts.items() for b, arrays in row.items()}
    places = {rank: list(in_chunks(arrays)) for rank, arrays in totals.items()}
    for turn in range(max(map(len, outgoing.values()))):
        due = {pair: packets[turn] for pair, packets in outgoing.items() if turn < len(packets)}
        sends, receives = [Message(a, b, x) for (a, b), packet in due.items() if a != b for x in packet], []
        with commands.scope():
            for rank in (rank for rank in places if (rank, rank) in due):
                others = [other for other in parts[rank] if other != rank]
                count = len(places[rank][turn])
                for own, place in zip(due[rank, rank], places[rank][turn]):
                    take = partial(_Total(rank, own, place, others, reduction, commands).take, count=count)
                    receives += [Message(other, rank, place, take) for other in others]
            exchange(sends, receives, commands)


def combine_by_shares(
    exchange: Exchange,
    rank: int,
    group: tuple[int, ...],
    part: Array,
    total: Array,
    reduction: str,
    commands: CommandBuffer,
) -> None:
    """An all-reduce of flat arrays: each rank combines one share, and sends it to the others."""
    edges = [total.size * number // len(group) for number in range(len(group) + 1)]
    shares = {member: slice(*ends) for member, ends in zip(group, itertools.pairwise(edges))}
    own, others = total[shares[rank]], [other for other in group if other != rank]
    scatter_totals(exchange, {rank: {to: [part[x]] for to, x in shares.items()}}, {rank: [own]}, reduction, commands)
    sends = [Message(rank, other, own) for other in others]
    exchange(sends, [Message(other, rank, total[shares[other]]) for other in others], commands)
