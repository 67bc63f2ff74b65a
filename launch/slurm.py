"""Notices a task that Slurm started beside others, but with no MPI to join them."""

from __future__ import annotations

import os

from spmd.launch.environment import launched_rank


def lone_task() -> str | None:
    """What is wrong and what to do, if this is such a task."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if not tasks.isdecimal() or int(tasks) < 2 or launched_rank() is not None:
        return None
    # An interactive shell inherits the variable, but is its step's only process.
    if "SLURM_PTY_PORT" in os.environ:
        return None
    return (
        f"srun started {tasks} tasks with no MPI to join them. Give srun --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI)."
    )
