"""Work that ranks do side by side. If it fails on one, all of them raise the same error."""

from __future__ import annotations

from collections.abc import Callable

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.process_mesh import ProcessMesh
from spmd.runtime.communicator import Communicator, require_same, shared_rows, summed


class Team:
    def __init__(self, mesh: ProcessMesh, communicator: Communicator) -> None:
        self.mesh, self.communicator, self.first = mesh, communicator, mesh.ranks[0]

    def each(self, work: Callable[[int], int | None], failing: str, occasion: str = "work on files") -> dict[int, int]:
        """Every rank's `work(rank)`, known to all. `failing` is the message for an `OSError`, with `{}` for it."""
        own, faults = {}, {}
        for rank in self.communicator.ranks:
            try:
                own[rank] = [work(rank) or 0, False]
            except (OSError, Error) as error:
                faults[rank] = error.message if isinstance(error, Error) else failing.replace("{}", _cause(error))
                own[rank] = [0, True]
        rows = shared_rows(own, self.mesh, self.communicator, occasion)
        for rank in (rank for rank, (_, failed) in rows.items() if failed):
            raise Error(self.communicator.announce(rank, faults.get(rank, "")))
        return {rank: result for rank, (result, _) in rows.items()}

    def once(self, work: Callable[[], int | None], failing: str) -> int:
        return self.each(lambda rank: work() if rank == self.first else None, failing)[self.first]

    def agree(self, fact: str, advice: str) -> None:
        require_same(self.communicator, fact, advice=advice)

    def summed(self, part: Array, occasion: str) -> Array:
        return summed(part, self.mesh, self.communicator, occasion)


def _cause(error: OSError) -> str:
    return error.strerror or str(error)
