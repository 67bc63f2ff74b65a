"""Ends the whole job when one rank fails."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from types import TracebackType
from typing import NoReturn


def abort(status: int) -> NoReturn:
    """Ends every rank. Leaving in the ordinary way would wait for ranks that wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    # The launcher drops output that it has not yet forwarded when the job is aborted.
    time.sleep(0.2)
    mpi = sys.modules.get("mpi4py.MPI")
    if not (mpi and mpi.Is_initialized()):
        _tell_launcher(status)
    elif not mpi.Is_finalized():
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


def _tell_launcher(status: int) -> None:
    """MPICH's launcher overlooks a rank that leaves before it starts MPI, and the others wait for it forever.

    Starting MPI here could hang too, so this sends the abort of the PMI-1 protocol on the launcher's socket.
    """
    descriptor = os.environ.get("PMI_FD", "")
    with contextlib.suppress(OSError):
        if descriptor.isdigit() and stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
            os.write(int(descriptor), f"cmd=abort exitcode={status}\n".encode())
            time.sleep(1)


def end_job_on_exception(rank: int) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        print(f"spmd: rank {rank} failed, which ends the job.", file=sys.stderr)
        previous(kind, error, traceback)
        abort(1)

    sys.excepthook = hook
