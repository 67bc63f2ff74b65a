"""Waits for other ranks without keeping a core busy.

MPI itself spins. That keeps the awaited rank from running if it needs the same core, and uses up a CPU quota,
for which a rank can be stopped for a tenth of a second.
"""

from __future__ import annotations

import os
import time

from mpi4py import MPI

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
