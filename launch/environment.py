"""What a process can tell of its MPI job without starting MPI."""

from __future__ import annotations

import os
import sys

# Set by the launchers of MPICH and Intel MPI, of Open MPI, by those that speak PMIx, and by Cray's.
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PALS_RANKID")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def launched_rank() -> int | None:
    """This process's rank if a launcher started it, else None."""
    for name in _RANK_VARIABLES:
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD.rank if mpi and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1 else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
