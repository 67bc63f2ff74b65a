"""Collectives on tensors: by `torch.distributed`, over gloo or NCCL, or through the host among virtual ranks."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.hops import Hop
from spmd.mesh.overlap import held
from spmd.mesh.pieces import Piece, shared_pieces, view
from spmd.mesh.reductions import is_float
from spmd.planner.program import Move, Program, walk
from spmd.runtime import collectives
from spmd.runtime.collectives import Blocks, Leg, Message
from spmd.runtime.commands import IMMEDIATE, Action, CommandBuffer
from spmd.runtime.communicator import Communicator
from spmd.runtime.torch import memory
from spmd.runtime.torch.arrays import DeviceArray
from spmd.runtime.torch.devices import join_from, own_device
from spmd.runtime.torch.registry import wide

COMBINED = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "prod": torch.mul}
# Where several tensors share a message, each starts at a multiple of this many bytes.
ALIGNMENT = 16
# A peer, and what goes to it or comes from it.
Post = tuple[int, Any]


class TorchCommunicator(Communicator):
    """Of the default process group. Even collectives are the library's own, and the rest are messages."""

    overlaps = True

    def __init__(self, device: Any) -> None:
        self.rank, self.lock, self.device = dist.get_rank(), threading.RLock(), device
        self.ranks = (self.rank,)
        # gloo's reduce-scatter is an all-reduce, with twice the bytes, and its all-gather is slower than messages.
        self.gathers_and_scatters = device.type != "cpu"
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(dist.get_world_size())): dist.group.WORLD}
        # NCCL wants all ranks in the first call on a group, which messages between pairs would not have.
        dist.all_reduce(torch.zeros(1, device=device))

    def prepare(self, program: Program) -> None:
        """Makes the program's process groups. All ranks must, whether they are members or not."""
        hops = (x.hop for x, _ in walk(program.steps) if isinstance(x, Move) and _is_whole(x.hop))
        for mesh, axes in dict.fromkeys((hop.source.mesh, hop.axes) for hop in hops):
            for group in sorted({tuple(sorted(mesh.group(rank, axes))) for rank in mesh.ranks} - self._groups.keys()):
                self._groups[group] = dist.new_group([*group])

    def start(self, legs: Sequence[Leg], cluster: Cluster) -> Action:
        hop = legs[0].hop
        if hop.kind not in ("all_reduce", "reduce_scatter", "all_gather"):
            return self._direct(legs, cluster)
        if self.rank not in hop.source.mesh:
            return lambda: None
        group, is_whole = tuple(sorted(hop.source.mesh.group(self.rank, hop.axes))), all(_is_whole(x.hop) for x in legs)
        if hop.kind == "all_gather":
            return (
                self._all_gather(legs, group) if is_whole and self.gathers_and_scatters else self._direct(legs, cluster)
            )
        # The libraries' maximum loses NaNs, and they lack some kinds of integers.
        is_native = is_whole and hop.source.reduction == "sum" and is_float(legs[0].targets[self.rank].dtype)
        return (self._all_reduce if hop.kind == "all_reduce" else self._reduce_scatter)(legs, group, is_native)

    def carry_out(self, legs: Sequence[Leg], cluster: Cluster, commands: CommandBuffer = IMMEDIATE) -> None:
        if legs[0].hop.is_local:
            return super().carry_out(legs, cluster, commands)
        commands.call(lambda: self.start(legs, cluster)())

    def _own(self, legs: Sequence[Leg]) -> tuple[list[Any], list[Any]]:
        sides: list[Any] = [(leg.sources[self.rank], leg.targets[self.rank]) for leg in legs]
        return [x for x, _ in sides], [x for _, x in sides]

    def _all_reduce(self, legs: Sequence[Leg], group: tuple[int, ...], is_native: bool) -> Action:
        sources, targets = ([x.tensor for x in side] for side in self._own(legs))
        total = targets[0].copy_(sources[0]).view(-1) if len(legs) == 1 else torch.cat([x.flatten() for x in sources])
        if is_native and len(group) == 2 and not self.gathers_and_scatters:
            wait = self._swapped(total, sum(group) - self.rank)
        elif is_native:
            wait = dist.all_reduce(total, group=self._groups[group], async_op=True).wait
        else:
            shares, reduction = dict(zip(group, total.tensor_split(len(group)))), legs[0].hop.source.reduction
            self._scattered({rank: [x] for rank, x in shares.items()}, [own := shares.pop(self.rank)], reduction)()
            wait = self._posted([(rank, own) for rank in shares], [*shares.items()])
        return _then(wait, [*zip(total.split([x.numel() for x in targets]), targets)] * (len(legs) > 1))

    def _swapped(self, total: Any, peer: int) -> Action:
        """Swapping whole parts moves the bytes of gloo's ring, in one round where that takes several."""
        other = memory.empty(total.shape, total.dtype, self.device)
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, other, peer), dist.P2POp(dist.isend, total, peer)])

        def finish() -> None:
            for work in works:
                work.wait()
            total.add_(other)

        return finish

    def _all_gather(self, legs: Sequence[Leg], group: tuple[int, ...]) -> Action:
        sources, targets = self._own(legs)
        own, copies = torch.cat([x.tensor.flatten() for x in sources]), list[tuple[Any, Any]]()
        if len(legs) == 1 and _is_stacked(legs[0].hop.source, legs[0].hop.target, group):
            whole = targets[0].tensor.view(-1)
        else:
            whole = own.new_empty(len(group) * len(own))
            for rank, row in zip(group, whole.view(len(group), -1)):
                for leg, x, part, target in zip(legs, sources, row.split([x.size for x in sources]), targets):
                    block, pieces = DeviceArray(part.view(x.shape), x.dtype), _pieces(leg.hop, rank, self.rank)
                    copies += [(_view(block, piece.source), _view(target, piece.target)) for piece in pieces]
        ends = whole.view(torch.uint8), own.view(torch.uint8)
        return _then(dist.all_gather_single(*ends, group=self._groups[group], async_op=True).wait, copies)

    def _reduce_scatter(self, legs: Sequence[Leg], group: tuple[int, ...], is_native: bool) -> Action:
        sources, targets = self._own(legs)
        pieces = {rank: [_pieces(leg.hop, self.rank, rank) for leg in legs] for rank in group}
        parts = {rank: [_view(x, y.source) for x, own in zip(sources, pieces[rank]) for y in own] for rank in group}
        totals = [_view(x, y.target) for x, own in zip(targets, pieces[self.rank]) for y in own]
        if not (is_native and self.gathers_and_scatters):
            return self._scattered(parts, totals, legs[0].hop.source.reduction)
        whole = torch.cat([x.flatten() for rank in group for x in parts[rank]])
        own = whole.new_empty(len(whole) // len(group))
        work = dist.reduce_scatter_single(own, whole, group=self._groups[group], async_op=True)
        return _then(work.wait, [*zip(own.split([x.numel() for x in totals]), totals)])

    def _scattered(self, parts: Mapping[int, Sequence[Any]], totals: Sequence[Any], reduction: str) -> Action:
        """`parts` has this rank's share of each member's `totals`. Half precision is rounded once."""
        others, arrived = [rank for rank in parts if rank != self.rank], list[Any]()
        sends = [(rank, x) for rank in others for x in parts[rank]]
        wait = self._posted(sends, [(rank, x) for rank in others for x in totals], arrived)
        for total, own in zip(totals, parts[self.rank]):
            total.copy_(own)

        def finish() -> None:
            wait()
            for number, total in enumerate(totals if others else ()):
                *firsts, last = arrived[number :: len(totals)]
                so_far = reduce(COMBINED[reduction], firsts, wide(total) if firsts else total)
                COMBINED[reduction](so_far, last, out=total)

        return finish

    def _direct(self, legs: Sequence[Leg], cluster: Cluster) -> Action:
        return self._posted(*map(self._posts, collectives.direct(legs, self.ranks, cluster, IMMEDIATE)))

    def _posts(self, messages: Sequence[Any]) -> list[Post]:
        return [(x.sender + x.receiver - self.rank, x.array.tensor) for x in messages]

    def _posted(self, sends: Sequence[Post], receives: Sequence[Post], arrived: list[Any] | None = None) -> Action:
        """One message for each peer. What is received is copied to its place, or else is listed in `arrived`."""
        (outgoing, packed), (incoming, places) = self._packed(sends), self._packed(receives)
        for (_, x), place in zip(sends, packed):
            place.copy_(x)
        sides = (dist.irecv, incoming), (dist.isend, outgoing)
        posts = [dist.P2POp(kind, x, peer) for kind, side in sides for peer, x in side.items() if len(x)]
        works = dist.batch_isend_irecv(posts) if posts else []

        def wait() -> None:
            for work in works:
                work.wait()

        if arrived is None:
            return _then(wait, [(place, x) for place, (_, x) in zip(places, receives)])
        arrived += places
        return wait

    def _packed(self, posts: Sequence[Post]) -> tuple[dict[int, Any], list[Any]]:
        """A buffer for each peer, and each tensor's place."""
        ends, spans = defaultdict[int, int](int), []
        for peer, x in posts:
            start = -(-ends[peer] // ALIGNMENT) * ALIGNMENT
            ends[peer] = start + x.nbytes
            spans.append(slice(start, ends[peer]))
        buffers = {peer: memory.empty((size,), torch.uint8, self.device) for peer, size in ends.items()}
        return buffers, [buffers[peer][span].view(x.dtype).view(x.shape) for (peer, x), span in zip(posts, spans)]

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], commands: CommandBuffer = IMMEDIATE
    ) -> None:
        commands.call(lambda: self._posted(self._posts(sends), self._posts(receives))())

    def announce(self, sender: int, text: str) -> str:
        dist.broadcast_object_list(texts := [text], sender)
        return texts[0]


def _then(wait: Action, copies: Sequence[tuple[Any, Any]]) -> Action:
    def finish() -> None:
        wait()
        for source, target in copies:
            target.copy_(source.view(target.shape) if source.shape != target.shape else source)

    return finish


def _view(x: Any, selection: Any) -> Any:
    found: Any = view(x, selection)
    return found.tensor


@lru_cache(maxsize=1 << 14)
def _pieces(hop: Hop, sender: int, receiver: int) -> list[Piece]:
    return shared_pieces(hop.source.block(sender), hop.target.block(receiver))


@lru_cache(maxsize=1 << 12)
def _is_whole(hop: Hop) -> bool:
    """Whether it is one of the libraries' collectives, with blocks of one size, and moves no more than the plan."""
    if hop.kind not in ("all_gather", "reduce_scatter"):
        return hop.kind == "all_reduce"
    part, whole = (hop.source, hop.target) if hop.kind == "all_gather" else (hop.target, hop.source)
    is_even = not np.ptp(held(part)) and part.largest_block > 0
    return is_even and (hop.kind == "reduce_scatter" or part.gathered(hop.axes) == whole)


@lru_cache(maxsize=1 << 12)
def _is_stacked(part: DistAttr, whole: DistAttr, group: tuple[int, ...]) -> bool:
    """Whether the members' blocks follow each other in the memory of the whole."""
    blocks, own = [part.block(rank) for rank in group], whole.block(group[0])
    if not own.dims or any(block.dims[1:] != own.dims[1:] for block in blocks):
        return False
    return np.array_equal(np.concatenate([block.indices(0) for block in blocks]), own.indices(0))


class ThroughHost(Communicator):
    """For ranks that are all in this process."""

    def __init__(self, host: Communicator) -> None:
        self.host, self.ranks, self.lock = host, host.ranks, host.lock

    def carry_out(self, legs: Sequence[Leg], cluster: Cluster, commands: CommandBuffer = IMMEDIATE) -> None:
        if legs[0].hop.is_local:
            return super().carry_out(legs, cluster, commands)
        commands.call(self._carry_out, legs, cluster)

    def _carry_out(self, legs: Sequence[Any], cluster: Cluster) -> None:
        def on_host(blocks: Mapping[int, DeviceArray]) -> Blocks:
            return {rank: x.on_host() for rank, x in blocks.items()}

        self.host.carry_out(own := [Leg(x.hop, on_host(x.sources), on_host(x.targets)) for x in legs], cluster)
        for leg, done in zip(legs, own):
            for rank, x in leg.targets.items():
                x[...] = DeviceArray.of(done.targets[rank], "cpu")

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], commands: CommandBuffer = IMMEDIATE
    ) -> None:
        self.host.exchange(sends, receives, commands)


@cache
def _for_group(group: Any, device: Any) -> TorchCommunicator:
    return TorchCommunicator(device)


def of_default_group(device: Any) -> TorchCommunicator:
    return _for_group(dist.group.WORLD, device)


def communicator_on(host: Communicator, program: Program, kind: str) -> tuple[Communicator, Any]:
    """For the ranks of a `host` communicator, with this process's device. Under MPI they form a process group."""
    device, mesh = own_device(kind, host.ranks[0]), program.mesh
    if len(host.ranks) == mesh.size:
        return ThroughHost(host), device
    if not dist.is_initialized():
        join_from(host, mesh.size, device)
    (own := of_default_group(device)).prepare(program)
    return own, device
