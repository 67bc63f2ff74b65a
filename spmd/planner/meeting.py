"""What ranks do together outside a plan's steps: make sure that they agree, and share a few numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.transport import Transport


def meet(transport: Transport, occasion: str, key: str = "", advice: str = "") -> None:
    """Raises on every rank unless all have come for the same occasion, in words, and have the same key."""
    # Ranks in one process cannot disagree, so their transport holds no meetings.
    if meetings := getattr(transport, "meetings", None):
        meetings.meet(occasion, key, advice)


def summed(part: Array, mesh: ProcessMesh, transport: Transport, occasion: str) -> Array:
    """The sum of each process's `part`. Every rank must call this."""
    if len(transport.ranks) == mesh.size:
        return part
    (rank,), total = transport.ranks, np.empty_like(part)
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
