"""What ranks do together outside a plan's steps: make sure that they agree, and share a few numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.transport import Transport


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
