"""Carries out a hop on a transport. All that depends on the layouts is worked out once, when it is bound."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.cluster import Cluster
from spmd.mesh.hops import Hop
from spmd.mesh.pieces import chunks, shared_pieces, view
from spmd.mesh.reductions import REDUCTIONS, accumulator, identity
from spmd.mesh.routes import routes
from spmd.planner.transport import Blocks, Message, Transport

# Takes the source blocks, and C-ordered target blocks to fill.
Mover = Callable[[Blocks, Blocks], None]

# A reduction receives this many bytes at a time, from all the other members together.
REDUCTION_BUFFER = 1 << 20


def bind_hop(hop: Hop, transport: Transport, cluster: Cluster) -> Mover:
    if hop.is_local:
        return _local(hop, transport)
    if hop.kind == "all_reduce":
        return _all_reduce(hop, transport)
    if hop.kind == "reduce_scatter":
        return _reduce_scatter(hop, transport)
    return _direct(hop, transport, cluster)


def _members(hop: Hop, transport: Transport) -> list[int]:
    return [rank for rank in transport.ranks if rank in hop.target.mesh]


def _groups(hop: Hop, transport: Transport) -> list[tuple[int, ...]]:
    return sorted({hop.source.mesh.group(rank, hop.axes) for rank in _members(hop, transport)})


def _local(hop: Hop, transport: Transport) -> Mover:
    source, target = hop.source, hop.target
    # Where replicas become parts of a sum or a product, only the first may count.
    counted_once = [a for a in target.partial if a not in source.partial + source.split_axes]
    if target.reduction in ("max", "min"):
        counted_once = []
    pieces = {
        rank: shared_pieces(source.block(rank), target.block(rank))
        if rank in source.mesh and not any(target.mesh.coords(rank)[axis] for axis in counted_once)
        else []
        for rank in _members(hop, transport)
    }

    def run(sources: Blocks, targets: Blocks) -> None:
        for rank, own in pieces.items():
            if hop.kind == "to_partial":
                targets[rank].fill(identity(target.reduction, targets[rank].dtype))
            for piece in own:
                np.copyto(view(targets[rank], piece.target), view(sources[rank], piece.source))

    return run


def _direct(hop: Hop, transport: Transport, cluster: Cluster) -> Mover:
    found, here = routes(hop, transport.ranks, cluster), set(transport.ranks)
    kept = [route for route in found if route.sender == route.receiver]
    sent = [route for route in found if route.sender != route.receiver and route.sender in here]
    awaited = [route for route in found if route.sender != route.receiver and route.receiver in here]

    def run(sources: Blocks, targets: Blocks) -> None:
        transport.exchange(
            [Message(a, b, view(sources[a], piece.source)) for a, b, piece in sent],
            [Message(a, b, view(targets[b], piece.target)) for a, b, piece in awaited],
        )
        for rank, _, piece in kept:
            np.copyto(view(targets[rank], piece.target), view(sources[rank], piece.source))

    return run


def _all_reduce(hop: Hop, transport: Transport) -> Mover:
    groups = _groups(hop, transport)

    def run(sources: Blocks, targets: Blocks) -> None:
        for group in groups:
            transport.all_reduce(group, sources, targets, hop.source.reduction)

    return run


def _reduce_scatter(hop: Hop, transport: Transport) -> Mover:
    groups = _groups(hop, transport)
    pieces = {r: shared_pieces(hop.source.block(r), hop.target.block(r)) for group in groups for r in group}

    def run(sources: Blocks, targets: Blocks) -> None:
        for group in groups:
            here = [rank for rank in group if rank in targets]
            parts = {a: {b: [view(sources[a], piece.source) for piece in pieces[b]] for b in group} for a in here}
            totals = {rank: [view(targets[rank], piece.target) for piece in pieces[rank]] for rank in here}
            reduce_scatter(transport, group, parts, totals, hop.source.reduction, targets[here[0]].dtype)

    return run


def reduce_scatter(
    transport: Transport,
    group: tuple[int, ...],
    parts: Mapping[int, Mapping[int, Sequence[Array]]],
    totals: Mapping[int, Sequence[Array]],
    reduction: str,
    dtype: np.dtype[np.generic],
) -> None:
    """`parts[a][b]` is rank a's share of `totals[b]`. Parts are combined in the group's order, a chunk at a time."""
    limit = max(REDUCTION_BUFFER // (dtype.itemsize * (len(group) - 1)), 1024)
    combine, wide = REDUCTIONS[reduction], accumulator(dtype)

    def cut(arrays: Sequence[Array]) -> list[Array]:
        return [chunk for array in arrays for chunk in chunks(array, limit)]

    outgoing = {(a, b): cut(arrays) for a, row in parts.items() for b, arrays in row.items()}
    places = {rank: cut(arrays) for rank, arrays in totals.items()}
    for turn in range(max(map(len, outgoing.values()))):
        sends = [Message(a, b, x[turn]) for (a, b), x in outgoing.items() if a != b and turn < len(x)]
        due = {rank: x[turn] for rank, x in places.items() if turn < len(x)}
        arrived = {(a, b): np.empty(due[b].shape, dtype) for a, b in itertools.product(group, due) if a != b}
        transport.exchange(sends, [Message(a, b, x) for (a, b), x in arrived.items()])
        for rank, place in due.items():
            first, second, *rest = (outgoing[a, a][turn] if a == rank else arrived[a, rank] for a in group)
            total = combine(first, second, out=place if wide == dtype else np.empty(place.shape, wide), dtype=wide)
            for part in rest:
                combine(total, part, out=total)
            if wide != dtype:
                np.copyto(place, total, casting="unsafe")
