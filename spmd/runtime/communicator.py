"""What carries data between ranks, and the checks by which ranks make sure that they agree."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.process_mesh import ProcessMesh
from spmd.runtime.commands import AT_ONCE, Tape

# One array for each of this process's ranks that takes part.
Blocks = Mapping[int, Array]
# Messages are cut into chunks, which keeps counts below MPI's 2**31 and packed copies in cache.
CHUNK_BYTES = 1 << 19


class Message(NamedTuple):
    """`array` is the sender's data, or the receiver's place for it. Either may be strided.

    A receiver of at most a chunk may give `take`. It is handed the data where it arrives, to put calls on the
    tape that read it there, and `array` gives only its shape and dtype.
    """

    sender: int
    receiver: int
    array: Array
    take: Callable[[Array], None] | None = None


class Meetings(Protocol):
    """The checks, among ranks in several processes, that all have come for the same thing. `held` counts them."""

    held: int

    def meet(self, occasion: str, key: str = "", advice: str = "") -> None:
        """Raises on every rank unless they all give the same occasion and key."""

    def compare(self, occasion: str, checksum: int, whole: Callable[[], int] | None = None) -> bool:
        """A meeting whose checksum stands for all the data that will move. Returns whether the ranks' are equal.

        If it is only of a sample, `whole` gives that of everything.
        """

    def serials(self, count: int) -> int:
        """The first of `count` new numbers, which are the same on all ranks."""


class Transport(Protocol):
    # One thread at a time moves data, or runs a plan in its arena.
    lock: threading.RLock

    @property
    def meetings(self) -> Meetings | None:
        """None if all the ranks are in this process, and so cannot disagree."""

    @property
    def ranks(self) -> Sequence[int]:
        """The ranks that run in this process: one under MPI, all of them when simulated."""

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message], tape: Tape = AT_ONCE) -> None:
        """Delivers the messages. Between two ranks they match in order, and in shape."""

    def all_reduce(
        self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str, tape: Tape = AT_ONCE
    ) -> None:
        """Gives every member of the group the same combination of their parts. `totals` are in C order."""

    def announce(self, sender: int, text: str) -> str:
        """The sender's text, on every rank. Those who wait for it leave the cores free."""


def meet(transport: Transport, occasion: str, key: str = "", advice: str = "") -> None:
    """Raises on every rank unless all have come for the same occasion, in words, and have the same key.

    Hold the transport's lock from here until the data that follows has moved.
    """
    if transport.meetings:
        with transport.lock:
            transport.meetings.meet(occasion, key, advice)


class Turn:
    """Holds the transport's lock for a call. If that fails before it meets the other ranks, it fails on them too.

    They would otherwise take this rank's next call for this one.
    """

    __slots__ = ("_held", "_transport")

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def __enter__(self) -> None:
        self._transport.lock.acquire()
        self._held = meetings.held if (meetings := self._transport.meetings) else 0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, Exception) and (meetings := self._transport.meetings) and meetings.held == self._held:
                with suppress(Error):
                    meetings.compare(f"a call that failed ({getattr(error, 'message', None) or repr(error)})", 0)
        finally:
            self._transport.lock.release()


def summed(part: Array, mesh: ProcessMesh, transport: Transport, occasion: str) -> Array:
    """The sum of each process's `part`. Every rank must call this."""
    if len(transport.ranks) == mesh.size:
        return part
    (rank,), total = transport.ranks, np.empty_like(part)
    with transport.lock:
        meet(transport, occasion, str(part.shape))
        transport.all_reduce(tuple(mesh.ranks), {rank: part}, {rank: total}, "sum")
    return total


def shared_rows(
    own: Mapping[int, Sequence[int]], mesh: ProcessMesh, transport: Transport, occasion: str
) -> dict[int, list[int]]:
    """`own` has an equally long row for each rank in this process. Every rank must call this."""
    if len(own) == mesh.size:
        return {rank: list(own[rank]) for rank in mesh.ranks}
    ((rank, row),) = own.items()
    table = np.zeros((mesh.size, len(row)), np.int64)
    table[mesh.ranks.index(rank)] = row
    return dict(zip(mesh.ranks, summed(table, mesh, transport, occasion).tolist()))
