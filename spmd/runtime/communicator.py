"""What carries data between ranks, and the checks by which ranks make sure that they agree."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.cluster import Cluster
from spmd.mesh.process_mesh import ProcessMesh
from spmd.runtime import collectives
from spmd.runtime.collectives import Blocks, Leg, Message
from spmd.runtime.commands import IMMEDIATE, Action, CommandBuffer

NAMED = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")


class ConsistencyChecks(Protocol):
    """The checks, among ranks in several processes, that all have come for the same thing. `held` counts them."""

    held: int

    def require_same(self, occasion: str, key: str = "", advice: str = "") -> None:
        """Raises on every rank unless they all give the same occasion and key."""

    def compare(self, occasion: str, checksum: int, whole: Callable[[], int] | None = None) -> bool:
        """A check whose checksum stands for all the data that will move. Returns whether the ranks' are equal.

        If it is only of a sample, `whole` gives that of everything.
        """

    def serials(self, count: int) -> int:
        """The first of `count` new numbers, which are the same on all ranks."""


class Communicator(ABC):
    """The named collectives are built from `exchange`, unless a communicator has its own.

    Each takes legs that share their messages, and so agree in mesh, axes, dtype and reduction.
    """

    # The ranks that run in this process: one under MPI, all of them when simulated.
    ranks: Sequence[int]
    # None if all the ranks are in this process, and so cannot disagree.
    checks: ConsistencyChecks | None = None
    # One thread at a time moves data, or runs a plan in its arena.
    lock: threading.RLock
    # Whether a collective goes on by itself between its `start` and the wait for it.
    overlaps = False

    @abstractmethod
    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], commands: CommandBuffer = IMMEDIATE
    ) -> None:
        """Delivers the messages. Between two ranks they match in order, and in shape."""

    def combine(
        self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str, commands: CommandBuffer = IMMEDIATE
    ) -> None:
        """Gives every member of the group the same combination of their parts. `totals` are in C order."""
        (rank,) = self.ranks
        part, total = commands.flat(parts[rank]), totals[rank].reshape(-1)
        collectives.combine_by_shares(self.exchange, rank, group, part, total, reduction, commands)

    def announce(self, sender: int, text: str) -> str:
        """The sender's text, on every rank. Those who wait for it leave the cores free. By default all are here."""
        return text

    def start(self, legs: Sequence[Leg], cluster: Cluster) -> Action:
        """Returns the wait after which the targets are filled. The sources may be overwritten at once."""
        self.carry_out(legs, cluster)
        return lambda: None

    def all_reduce(self, legs: Sequence[Leg], cluster: Cluster, commands: CommandBuffer) -> None:
        for group in collectives.groups(legs, commands):
            collectives.all_reduce(legs, group, self.exchange, self.combine, commands)

    def reduce_scatter(self, legs: Sequence[Leg], cluster: Cluster, commands: CommandBuffer) -> None:
        for group in collectives.groups(legs, commands):
            collectives.reduce_scatter(legs, group, self.exchange, commands)

    def send_and_receive(self, legs: Sequence[Leg], cluster: Cluster, commands: CommandBuffer) -> None:
        """Each rank gets what it lacks of its target blocks, straight from a rank that holds it."""
        self.exchange(*collectives.direct(legs, self.ranks, cluster, commands), commands)

    all_gather = all_to_all = send_and_receive

    def carry_out(self, legs: Sequence[Leg], cluster: Cluster, commands: CommandBuffer = IMMEDIATE) -> None:
        if not (hop := legs[0].hop).is_local:
            return getattr(self, hop.kind if hop.kind in NAMED else "send_and_receive")(legs, cluster, commands)
        for leg in legs:
            collectives.local(leg, commands)


def require_same(communicator: Communicator, occasion: str, key: str = "", advice: str = "") -> None:
    """Raises on every rank unless all have come for the same occasion, in words, and have the same key.

    Hold the communicator's lock from here until the data that follows has moved.
    """
    if communicator.checks:
        with communicator.lock:
            communicator.checks.require_same(occasion, key, advice)


class Turn:
    """Holds the communicator's lock for a call. If that fails before its consistency check, it fails on them too.

    They would otherwise take this rank's next call for this one.
    """

    __slots__ = ("_communicator", "_held")

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator

    def __enter__(self) -> None:
        self._communicator.lock.acquire()
        self._held = checks.held if (checks := self._communicator.checks) else 0

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, Exception) and (checks := self._communicator.checks) and checks.held == self._held:
                with suppress(Error):
                    checks.compare(f"a call that failed ({getattr(error, 'message', None) or repr(error)})", 0)
        finally:
            self._communicator.lock.release()


def summed(part: Array, mesh: ProcessMesh, communicator: Communicator, occasion: str) -> Array:
    """The sum of each process's `part`. Every rank must call this."""
    if len(communicator.ranks) == mesh.size:
        return part
    (rank,), total = communicator.ranks, np.empty_like(part)
    with communicator.lock:
        require_same(communicator, occasion, str(part.shape))
        communicator.combine(tuple(mesh.ranks), {rank: part}, {rank: total}, "sum")
    return total


def shared_rows(
    own: Mapping[int, Sequence[int]], mesh: ProcessMesh, communicator: Communicator, occasion: str
) -> dict[int, list[int]]:
    """`own` has an equally long row for each rank in this process. Every rank must call this."""
    if len(own) == mesh.size:
        return {rank: list(own[rank]) for rank in mesh.ranks}
    ((rank, row),) = own.items()
    table = np.zeros((mesh.size, len(row)), np.int64)
    table[mesh.ranks.index(rank)] = row
    return dict(zip(mesh.ranks, summed(table, mesh, communicator, occasion).tolist()))
