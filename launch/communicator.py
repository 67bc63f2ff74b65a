"""The MPI communicator. It sends buffers, never pickles, and holds a bounded amount of data in flight.

A collective of up to 64 KiB is held back until its result is needed, and travels with the others of its kind and axes
in a bucket of up to 512 KiB. `plan.collectives` still lists each.

Between ranks of one host, messages of over 16 KiB pass through an MPI shared-memory window of 512 KiB a rank, and a
reduction adds them where they arrive. Other messages are MPI's own. In an all-reduce of two ranks, each adds the
other's whole part to its own. Collectives block: MPI makes no progress on a core that is computing.

A rank that has waited half a millisecond for such a window, or for a small message, sleeps between looks. Under a CPU
quota, ranks that spin use it up and are stopped; on the virtual machine of our figures that cost 100 ms about once a
second.

- Data travels as raw buffers in chunks of 512 KiB, so strided and Fortran-ordered blocks, any dtype, and messages over
  2 GiB all work. Besides its source and target blocks, a step holds less than 8 MiB.
- Gathers, all-to-alls and reduce-scatters are pairwise exchanges. An all-reduce uses MPI's own, on a sub-communicator
  of its axes, if it is a small sum or crosses hosts. Otherwise it is a reduce-scatter and a gather, which is several
  times faster within a host.
- Blocks of float16 and bfloat16 are summed in float32 and rounded once. A plan keeps most parts in float32 to begin
  with. A max or min keeps NaN.
- `make test` runs the communicator's tests on MPICH and on Open MPI.
"""

from __future__ import annotations

import itertools
import platform
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from spmd.launch.consistency import ConsistencyChecks
from spmd.launch.window import Window, wait
from spmd.mesh.block import Array
from spmd.mesh.pieces import chunks
from spmd.runtime.collectives import CHUNK_BYTES, Blocks, Message, in_chunks
from spmd.runtime.commands import IMMEDIATE, CommandBuffer
from spmd.runtime.communicator import Communicator

BYTES_IN_FLIGHT = 4 << 20
# Within a host, MPI's own messages and all-reduce win only while latency dominates.
SMALL_MESSAGE = 1 << 14
# Says that a mailbox is full, or has been read.
NOTICE = np.empty(0, np.uint8)


class Packet(NamedTuple):
    """At most a chunk, to or from one peer: the messages' arrays, or parts of them, and their `take`s."""

    peer: int
    arrays: list[Array]
    takes: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    @property
    def is_bare(self) -> bool:
        """Whether it travels with no packing."""
        return len(self.arrays) == 1 and self.arrays[0].flags.c_contiguous and not self.takes[0]

    def places(self, packed: Array) -> Iterator[Array]:
        for x, end in zip(self.arrays, itertools.accumulate(x.nbytes for x in self.arrays)):
            yield packed[end - x.nbytes : end].view(x.dtype).reshape(x.shape)


class MpiCommunicator(Communicator):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.checks: ConsistencyChecks = ConsistencyChecks(comm)
        self.checks.introduce(_versions(), "Install the same versions on every host.")
        # A duplicate keeps our messages apart from the user's.
        self.comm, self.lock = comm.Dup(), threading.RLock()
        self.rank, self.ranks = comm.rank, (comm.rank,)
        hosts = np.zeros(comm.size, np.int64)
        self.comm.Allgather(np.array([zlib.crc32(MPI.Get_processor_name().encode())], np.int64), hosts)
        self.hosts: list[int] = hosts.tolist()
        self._groups = {tuple(range(comm.size)): self.comm}
        self._window = Window(self.comm)
        self.cores = self._window.share_of_cores()
        crowded = np.array([self.cores < 1], np.int64)
        self.comm.Allreduce(MPI.IN_PLACE, crowded, MPI.MAX)
        self._is_crowded = bool(crowded[0])

    def close(self) -> None:
        """Every rank must call this."""
        self.checks.close()
        self._window.close()
        for comm in self._groups.values():
            comm.Free()

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], commands: CommandBuffer = IMMEDIATE
    ) -> None:
        # A rank sends to the one k places on while it receives from the one k places back. Every rank
        # takes (k, packet) in ascending order, so the lowest unfinished pair can always finish.
        outgoing, incoming = self._packets(sends), self._packets(receives)
        batch: tuple[list[Packet], list[Packet]] = [], []
        packed = 0
        for turn in sorted({*outgoing, *incoming}):
            for side, packets in zip(batch, (outgoing, incoming)):
                if packet := packets.get(turn):
                    side.append(packet)
                    # A mailbox holds one packet at a time.
                    packed += BYTES_IN_FLIGHT if self._by_mailbox(packet) else 1024 if packet.is_bare else packet.nbytes
            if packed >= BYTES_IN_FLIGHT:
                self._transfer(*batch, commands)
                batch, packed = ([], []), 0
        if any(batch):
            self._transfer(*batch, commands)

    def _packets(self, messages: Sequence[Message]) -> dict[tuple[int, int], Packet]:
        by_pair: defaultdict[tuple[int, int], list[Message]] = defaultdict(list)
        for message in messages:
            by_pair[message.sender, message.receiver].append(message)
        found = {}
        for (sender, receiver), group in by_pair.items():
            takes = {id(message.array): message.take for message in group}
            for number, arrays in enumerate(in_chunks([message.array for message in group])):
                packet = Packet(sender + receiver - self.rank, arrays, [takes.get(id(x)) for x in arrays])
                found[(receiver - sender) % self.comm.size, number] = packet
        return found

    def _by_mailbox(self, packet: Packet) -> bool:
        return packet.nbytes > SMALL_MESSAGE and packet.peer in self._window.mailboxes

    def _transfer(self, sends: list[Packet], receives: list[Packet], commands: CommandBuffer) -> None:
        def home(packet: Packet, sender: int) -> Array:
            if self._by_mailbox(packet):
                return self._window.mailboxes[sender]
            return packet.arrays[0] if packet.is_bare else commands.scratch((packet.nbytes,), np.uint8)

        def wire(packets: list[Packet], homes: list[Array]) -> list[tuple[Any, int]]:
            buffers = (NOTICE if self._by_mailbox(x) else y.reshape(-1).view(np.uint8) for x, y in zip(packets, homes))
            return [([buffer, MPI.BYTE], x.peer) for buffer, x in zip(buffers, packets)]

        def packing(packets: list[Packet], homes: list[Array]) -> Iterator[tuple[Array, Any, Array]]:
            for packet, packed in zip(packets, homes):
                if packed is not packet.arrays[0]:
                    yield from zip(packet.arrays, packet.takes, packet.places(packed))

        is_light = all(x.nbytes <= SMALL_MESSAGE or self._by_mailbox(x) for x in sends + receives)
        with commands.scope():
            sources, targets = [home(x, self.rank) for x in sends], [home(x, x.peer) for x in receives]
            commands.copy_each([(x, place) for x, _, place in packing(sends, sources)])
            commands.call(self._swap, wire(sends, sources), wire(receives, targets), 0, is_light)
            arrivals = [*packing(receives, targets)]
            commands.copy_each([(arrived, x) for x, take, arrived in arrivals if not take])
            for _, take, arrived in arrivals:
                if take:
                    take(arrived)
        receipts = [[([NOTICE, MPI.BYTE], x.peer) for x in side if self._by_mailbox(x)] for side in (receives, sends)]
        if any(receipts):
            commands.call(self._swap, *receipts, 1, True)

    def _swap(self, sends: list[tuple[Any, int]], receives: list[tuple[Any, int]], tag: int, is_light: bool) -> None:
        comm, sync = self.comm, self._window.sync
        sync()
        requests = [comm.Irecv(*each, tag) for each in receives] + [comm.Isend(*each, tag) for each in sends]
        wait(requests, self._is_crowded, may_nap=is_light)
        sync()

    def combine(
        self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str, commands: CommandBuffer = IMMEDIATE
    ) -> None:
        part, total = commands.flat(parts[self.rank]), totals[self.rank].reshape(-1)
        # MPI's max and min may lose a NaN, and it has no half precision or saturating booleans.
        is_plain_sum = reduction == "sum" and total.dtype.kind in "iuf" and total.itemsize in (4, 8)
        # Calls that are made only once are not worth working out our own messages for.
        is_small = total.nbytes <= (CHUNK_BYTES if commands is IMMEDIATE else SMALL_MESSAGE)
        if is_plain_sum and (is_small or len({self.hosts[rank] for rank in group}) > 1):
            limit, part = (64 << 20) // total.itemsize, part if part.flags.c_contiguous else commands.copied(part)
            for source, target in zip(chunks(part, limit), chunks(total, limit)):
                commands.call(self._sum, group, source, target)
            return
        super().combine(group, {self.rank: part}, totals, reduction, commands)

    def _sum(self, group: tuple[int, ...], part: Array, total: Array) -> None:
        if not (is_light := total.nbytes <= SMALL_MESSAGE):
            # No rank may nap once the data moves, so each waits for the latest here.
            wait([self._communicator(group).Ibarrier()], self._is_crowded)
        if is_light or self._is_crowded:
            wait([self._communicator(group).Iallreduce(part, total)], self._is_crowded, may_nap=is_light)
        else:
            self._communicator(group).Allreduce(part, total)

    def _communicator(self, group: tuple[int, ...]) -> MPI.Intracomm:
        """One for each set of mesh axes, made by its members alone when they first need it."""
        if group not in self._groups:
            self._groups[group] = self.comm.Create_group(self.comm.Get_group().Incl(group), tag=2)
        return self._groups[group]

    def announce(self, sender: int, text: str) -> str:
        with self.lock:
            self.checks.require_same(f"word from rank {sender}")
            return self._broadcast(sender, text)

    def _broadcast(self, sender: int, text: str) -> str:
        data = np.frombuffer(text.encode(), np.uint8).copy()
        length = np.array([data.size])
        request = self.comm.Ibcast(length, sender)
        while not request.Test():
            time.sleep(0.002)
        data = data if self.rank == sender else np.empty(length[0], np.uint8)
        self.comm.Bcast(data, sender)
        return data.tobytes().decode()


def _versions() -> str:
    try:
        own = metadata.version("spmd-planner")
    except metadata.PackageNotFoundError:
        own = "(not installed)"
    return f"spmd {own} with NumPy {np.__version__} on Python {'.'.join(platform.python_version_tuple()[:2])}"
