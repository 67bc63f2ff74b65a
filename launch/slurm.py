"""Notices a process that Slurm or torchrun started beside others, but with no MPI to join them."""

from __future__ import annotations

import os

from spmd.launch.environment import TORCHRUN, is_child, is_in_slurms_shell, launch, launched_rank, number


def lone_task() -> str | None:
    """What is wrong and what to do, if this process was started beside others, but with no MPI to join them."""
    if is_child() or launched_rank() is not None:
        return None
    if TORCHRUN in os.environ and (workers := number("WORLD_SIZE") or 0) > 1:
        return f"torchrun started {workers} processes, but it is no launcher for MPI. Use mpirun -n {workers}."
    if (tasks := number("SLURM_STEP_NUM_TASKS") or 0) < 2 or launch():
        return None
    if not number("SLURM_PROCID") and is_in_slurms_shell():
        return None
    return (
        f"srun started {tasks} tasks with no MPI to join them. Give srun --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI)."
    )
