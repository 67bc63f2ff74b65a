"""What a process can tell of its MPI job without starting MPI."""

from __future__ import annotations

import math
import os
import sys
from typing import Any

from spmd.errors import Error

# Set by the launchers of MPICH and Intel MPI, of Open MPI, by those that speak PMIx, and by Cray's.
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PALS_RANKID")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
TIMEOUT, DEFAULT_TIMEOUT = "SPMD_TIMEOUT", 600


def launched_rank() -> int | None:
    """This process's rank if a launcher started it, else None."""
    for name in _RANK_VARIABLES:
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return mpi.COMM_WORLD.rank if (mpi := running_mpi()) and mpi.COMM_WORLD.size > 1 else None


def running_mpi() -> Any:
    """mpi4py's `MPI` between its start and its end, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized() else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def wait_limit() -> float:
    """How many seconds a rank waits for the others before it ends the job."""
    text = os.environ.get(TIMEOUT, "").strip()
    try:
        seconds = float(text or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise Error(f"{TIMEOUT} is {text!r}. Give a number of seconds, or 0 for no limit.")
    return seconds or math.inf
