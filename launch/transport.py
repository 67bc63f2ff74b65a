"""The MPI transport. It sends buffers, never pickles, and holds a bounded amount of data in flight."""

from __future__ import annotations

import itertools
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from spmd.mesh.block import Array
from spmd.mesh.pieces import chunks
from spmd.planner.moves import reduce_scatter
from spmd.planner.transport import Blocks, Message

# Messages are cut into chunks, which keeps counts below MPI's 2**31 and packed copies in cache.
CHUNK_BYTES = 1 << 20
BYTES_IN_FLIGHT = 4 << 20
# Within a host, MPI's own all-reduce wins only while latency dominates.
SMALL_REDUCTION = 1 << 16


def _as_bytes(array: Array) -> list[Any]:
    return [array.reshape(-1).view(np.uint8), MPI.BYTE]


class MpiTransport:
    def __init__(self, comm: MPI.Intracomm) -> None:
        # A duplicate keeps our messages apart from the user's.
        self.comm = comm.Dup()
        self.rank, self.ranks = comm.rank, (comm.rank,)
        hosts = np.zeros(comm.size, np.int64)
        self.comm.Allgather(np.array([zlib.crc32(MPI.Get_processor_name().encode())], np.int64), hosts)
        self.hosts: list[int] = hosts.tolist()
        self._groups = {tuple(range(comm.size)): self.comm}

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        # A rank sends to the one k places on while it receives from the one k places back. Every rank
        # takes (k, chunk) in ascending order, so the lowest unfinished pair can always finish.
        turns: defaultdict[tuple[int, int], list[tuple[bool, int, Array]]] = defaultdict(list)
        for is_send, messages in ((False, receives), (True, sends)):
            counters: defaultdict[int, itertools.count[int]] = defaultdict(itertools.count)
            for sender, receiver, array in messages:
                distance = (receiver - sender) % self.comm.size
                for chunk in chunks(array, CHUNK_BYTES // array.itemsize):
                    turns[distance, next(counters[distance])].append((is_send, receiver if is_send else sender, chunk))
        batch: list[tuple[bool, int, Array]] = []
        size = 0
        for turn in sorted(turns):
            batch += turns[turn]
            size += sum(chunk.nbytes for _, _, chunk in turns[turn] if not chunk.flags.c_contiguous) + 1024
            if size >= BYTES_IN_FLIGHT:
                self._transfer(batch)
                batch, size = [], 0
        self._transfer(batch)

    def _transfer(self, batch: list[tuple[bool, int, Array]]) -> None:
        requests, unpack = [], []
        for is_send, peer, chunk in batch:
            if is_send:
                requests.append(self.comm.Isend(_as_bytes(np.ascontiguousarray(chunk)), peer))
                continue
            if not chunk.flags.c_contiguous:
                unpack.append((chunk, chunk := np.empty(chunk.shape, chunk.dtype)))
            requests.append(self.comm.Irecv(_as_bytes(chunk), peer))
        MPI.Request.Waitall(requests)
        for place, packed in unpack:
            np.copyto(place, packed)

    def all_reduce(self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str) -> None:
        part, total = parts[self.rank].reshape(-1), totals[self.rank].reshape(-1)
        # MPI's max and min may lose a NaN, and it has no half precision or saturating booleans.
        is_plain_sum = reduction == "sum" and total.dtype.kind in "iuf" and total.itemsize in (4, 8)
        if is_plain_sum and (total.nbytes <= SMALL_REDUCTION or len({self.hosts[rank] for rank in group}) > 1):
            limit = 64 * CHUNK_BYTES // total.itemsize
            for source, target in zip(chunks(part, limit), chunks(total, limit)):
                self._communicator(group).Allreduce(np.ascontiguousarray(source), target)
            return
        edges = [total.size * number // len(group) for number in range(len(group) + 1)]
        shares = {rank: slice(*ends) for rank, ends in zip(group, itertools.pairwise(edges))}
        own, others = total[shares[self.rank]], [rank for rank in group if rank != self.rank]
        outgoing = {self.rank: {rank: [part[share]] for rank, share in shares.items()}}
        reduce_scatter(self, group, outgoing, {self.rank: [own]}, reduction, total.dtype)
        self.exchange(
            [Message(self.rank, rank, own) for rank in others],
            [Message(rank, self.rank, total[shares[rank]]) for rank in others],
        )

    def _communicator(self, group: tuple[int, ...]) -> MPI.Intracomm:
        """One for each set of mesh axes, made by its members alone when they first need it."""
        if group not in self._groups:
            self._groups[group] = self.comm.Create_group(self.comm.Get_group().Incl(group), tag=1)
        return self._groups[group]

    def announce(self, sender: int, text: str) -> str:
        data = np.frombuffer(text.encode(), np.uint8).copy()
        length = np.array([data.size])
        request = self.comm.Ibcast(length, sender)
        while not request.Test():
            time.sleep(0.002)
        data = data if self.rank == sender else np.empty(length[0], np.uint8)
        self.comm.Bcast(data, sender)
        return data.tobytes().decode()
