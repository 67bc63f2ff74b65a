"""Ends the whole job when one rank fails."""

from __future__ import annotations

import os
import sys
import time
from types import TracebackType
from typing import NoReturn


def abort(status: int) -> NoReturn:
    """Ends every rank. Leaving in the ordinary way would wait for ranks that wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        # The launcher drops output that it has not yet forwarded when the job is aborted.
        time.sleep(0.2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


def end_job_on_exception(rank: int) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        print(f"spmd: rank {rank} failed, which ends the job.", file=sys.stderr)
        previous(kind, error, traceback)
        abort(1)

    sys.excepthook = hook
