"""A communicator whose ranks all live in this process. It counts what it delivers."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.reductions import REDUCTIONS, accumulator
from spmd.runtime.collectives import Blocks, Message
from spmd.runtime.commands import IMMEDIATE, CommandBuffer
from spmd.runtime.communicator import Communicator

MAX_VIRTUAL_RANKS = 1024


class VirtualCommunicator(Communicator):
    def __init__(self, ranks: Sequence[int]) -> None:
        if len(ranks) > MAX_VIRTUAL_RANKS:
            raise Error(
                f"{len(ranks)} ranks are past the limit of {MAX_VIRTUAL_RANKS} in one process. "
                "The plan can be printed; to run it, use mpirun or a smaller mesh."
            )
        self.ranks, self.lock = ranks, threading.RLock()
        self.bytes_received: Counter[int] = Counter()
        self.bytes_sent: Counter[int] = Counter()

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], commands: CommandBuffer = IMMEDIATE
    ) -> None:
        in_flight: defaultdict[tuple[int, int], deque[Array]] = defaultdict(deque)
        for sender, receiver, array, _ in sends:
            in_flight[sender, receiver].append(array)
        for sender, receiver, place, take in receives:
            array = in_flight[sender, receiver].popleft()
            assert array.shape == place.shape, "a message does not fit its place"
            if take:
                take(array)
            else:
                commands.copy(array, place)
            commands.call(self._count, sender, receiver, place.nbytes)
        assert not any(in_flight.values()), "a message has no receiver"

    def combine(
        self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str, commands: CommandBuffer = IMMEDIATE
    ) -> None:
        commands.call(self._ring, group, parts, totals, reduction)

    def _ring(self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str) -> None:
        """Each chunk goes round once to be combined, and once more to be handed out."""
        flat, count = {rank: parts[rank].reshape(-1) for rank in group}, len(group)
        size, dtype = flat[group[0]].size, flat[group[0]].dtype
        for number in range(count):
            chunk, ring = (
                slice(size * number // count, size * (number + 1) // count),
                group[number:] + group * 2,
            )
            total = flat[ring[0]][chunk].astype(accumulator(dtype))
            for hop in range(1, 2 * count - 1):
                if hop < count:
                    REDUCTIONS[reduction](total, flat[ring[hop]][chunk], out=total)
                self._count(ring[hop - 1], ring[hop], total.size * dtype.itemsize)
            for rank in group:
                totals[rank].reshape(-1)[chunk] = total

    def _count(self, sender: int, receiver: int, size: int) -> None:
        self.bytes_sent[sender] += size
        self.bytes_received[receiver] += size
