"""Who sends which piece to whom in a hop that moves data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spmd.mesh.cluster import Cluster
from spmd.mesh.hops import BROADCAST, SEND, Hop
from spmd.mesh.pieces import Piece, shared_pieces


class Route(NamedTuple):
    sender: int
    receiver: int
    piece: Piece


def routes(hop: Hop, ranks: Sequence[int], cluster: Cluster) -> list[Route]:
    """Every route that starts or ends at one of `ranks`, in an order that all ranks agree on."""
    mine, found = set(ranks), []
    receivers: Sequence[int] = hop.target.mesh.ranks
    if hop.source.mesh == hop.target.mesh:
        groups = (hop.source.mesh.group(rank, hop.axes) for rank in mine if rank in hop.source.mesh)
        receivers = sorted({rank for group in groups for rank in group})
    for receiver in receivers:
        for sender in _senders(hop, receiver, cluster):
            if sender in mine or receiver in mine:
                pieces = shared_pieces(hop.source.block(sender), hop.target.block(receiver))
                found += [Route(sender, receiver, piece) for piece in pieces]
    return found


def _senders(hop: Hop, receiver: int, cluster: Cluster) -> Iterator[int]:
    """One holder of each source block that the receiver may need."""
    mesh = hop.source.mesh
    if hop.kind in (SEND, BROADCAST):
        yield mesh.rank_at(hop.target.mesh.coords(receiver) | dict.fromkeys(hop.axes, 0))
        return
    if mesh != hop.target.mesh:
        yield from _senders_across_meshes(hop, receiver, cluster)
        return
    own = mesh.coords(receiver)
    split = [axis for axis in hop.axes if axis not in hop.spread]
    for position, block in enumerate(itertools.product(*(range(mesh[axis]) for axis in split))):
        coords = own | dict(zip(split, block))
        # Receivers that want the same block differ along `split`, so this turns each to another replica.
        replica = mesh.position(own, hop.spread) + mesh.position(own, split) - position
        for axis in reversed(hop.spread):
            replica, coords[axis] = divmod(replica, mesh[axis])
        yield mesh.rank_at(coords)


def _senders_across_meshes(hop: Hop, receiver: int, cluster: Cluster) -> Iterator[int]:
    mesh, target = hop.source.mesh, hop.target
    replicas = tuple(axis for axis in mesh.names if axis not in hop.source.split_axes)
    # Receivers of one target block count as neighbours, so that they take turns over the holders.
    order = target.split_axes + tuple(axis for axis in target.mesh.names if axis not in target.split_axes)
    turn = target.mesh.position(target.mesh.coords(receiver), order)
    for first in mesh.group(mesh.ranks[0], hop.source.split_axes):
        holders = mesh.group(first, replicas)
        near = [rank for rank in holders if cluster.node(rank) == cluster.node(receiver)] or holders
        yield receiver if receiver in holders else near[turn % len(near)]
