"""Sharing a host with other ranks: memory that saves messages a copy, and waiting that frees the core."""

from __future__ import annotations

import os
import time

import numpy as np
from mpi4py import MPI

from spmd.launch.environment import cpu_set
from spmd.runtime.collectives import CHUNK_BYTES


class Window:
    """`mailboxes` has, for each rank of this host, a chunk that it writes and the others read. All ranks make it."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._host = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED))
        self._window = MPI.Win.Allocate_shared(CHUNK_BYTES, comm=self._host)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        ranks = self._host.Get_group().Translate_ranks(None, comm.Get_group())
        self.mailboxes = {rank: np.asarray(self._window.Shared_query(n)[0]) for n, rank in enumerate(ranks)}
        # A memory barrier, for both sides of the message that says that a mailbox is full, or empty again.
        self.sync = self._window.Sync

    def share_of_cores(self) -> float:
        """Each core of this rank's CPU set is divided among the host's ranks that may run on it. All must call this."""
        own = sorted(cpu_set())
        self._host.Allreduce(MPI.IN_PLACE, last := np.array(own[-1:]), MPI.MAX)
        users = np.bincount(own, minlength=last[0] + 1)
        self._host.Allreduce(MPI.IN_PLACE, users)
        return round(float((1 / users[own]).sum()), 6)

    def close(self) -> None:
        self.mailboxes = {}
        self._window.Unlock_all()
        self._window.Free()
        self._host.Free()


# A rank spins for longer than a nap takes, or two ranks would put each other to sleep in turn.
SPIN_SECONDS, NAP_SECONDS = 5e-4, 3e-4


def wait(requests: list[MPI.Request], is_crowded: bool = True, may_nap: bool = True) -> None:
    """`is_crowded` says that another rank may need this core. MPI moves no data during a nap."""
    if MPI.Request.Testall(requests):
        return
    sleepy = time.monotonic() + SPIN_SECONDS
    while not MPI.Request.Testall(requests):
        if may_nap and time.monotonic() > sleepy:
            time.sleep(NAP_SECONDS)
        elif is_crowded:
            os.sched_yield()
