"""Memory that the ranks of a host share, through which a large message takes one copy less than through MPI."""

from __future__ import annotations

import numpy as np
from mpi4py import MPI

from spmd.planner.transport import CHUNK_BYTES


class Window:
    """`trays` has, for each rank of this host, a chunk that it writes and the others read. All ranks make it."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._host = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED))
        self._window = MPI.Win.Allocate_shared(CHUNK_BYTES, comm=self._host)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        ranks = self._host.Get_group().Translate_ranks(None, comm.Get_group())
        self.trays = {rank: np.asarray(self._window.Shared_query(n)[0]) for n, rank in enumerate(ranks)}
        # A memory barrier, for both sides of the message that says that a tray is full, or empty again.
        self.sync = self._window.Sync

    def close(self) -> None:
        self.trays = {}
        self._window.Unlock_all()
        self._window.Free()
        self._host.Free()
