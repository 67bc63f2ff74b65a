"""A few whole numbers from each rank, made known to all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.transport import Transport


def shared_rows(
    own: Mapping[int, Sequence[int]], mesh: ProcessMesh, transport: Transport, occasion: str
) -> dict[int, list[int]]:
    """`own` has an equally long row for each rank in this process. Every rank must call this."""
    if len(own) == mesh.size:
        return {rank: list(own[rank]) for rank in mesh.ranks}
    ((rank, row),) = own.items()
    table = np.zeros((mesh.size, len(row)), np.int64)
    table[mesh.ranks.index(rank)] = row
    transport.meet(occasion, str(len(row)))
    transport.all_reduce(tuple(mesh.ranks), {rank: table}, {rank: (total := np.empty_like(table))}, "sum")
    return dict(zip(mesh.ranks, total.tolist()))
