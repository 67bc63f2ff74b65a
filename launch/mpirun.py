"""Starts a Python command on several MPI ranks."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence

from spmd.errors import Error
from spmd.launch.environment import JOB_VARIABLES, THREAD_VARIABLES, usable_cores

NO_MPI = "Install MPI with: pip install 'spmd-planner[mpich]'. Or use your own MPI with pip install mpi4py."
MAX_RANKS_PER_CORE = 32


def find_launcher() -> list[str]:
    """`SPMD_MPIRUN` if it is set; else the launcher beside this Python, which matches its MPI; else PATH's."""
    try:
        chosen = shlex.split(os.environ.get("SPMD_MPIRUN", ""))
    except ValueError as error:
        raise Error(f"SPMD_MPIRUN cannot be read as a command ({error}). Correct its quotes, or unset it.") from None
    if chosen:
        if not shutil.which(chosen[0]):
            raise Error(f"SPMD_MPIRUN names {chosen[0]!r}, which is not a program. Correct or unset it.")
        return chosen
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    found = shutil.which("mpirun", path=folders) or shutil.which("mpiexec", path=folders)
    if not found or not importlib.util.find_spec("mpi4py"):
        raise Error(f"Running on several ranks needs mpirun and mpi4py. {NO_MPI}")
    return [found]


def command(ranks: int, python_args: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment."""
    if ranks > (limit := MAX_RANKS_PER_CORE * usable_cores()):
        raise Error(
            f"{ranks} ranks are too many for this machine, which gets at most {limit}. "
            "Use a smaller mesh, or start mpirun yourself on more hosts."
        )
    defaults = {
        # Open MPI refuses more ranks than cores, and refuses root, unless told.
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    if not any(name in os.environ for name in THREAD_VARIABLES):
        defaults |= dict.fromkeys(THREAD_VARIABLES, str(max(1, usable_cores() // ranks)))
    inherited = {name: x for name, x in os.environ.items() if not name.startswith(JOB_VARIABLES)}
    return [*find_launcher(), "-n", str(ranks), sys.executable, *python_args], defaults | inherited


def mpirun(ranks: int, python_args: Sequence[str], environment: dict[str, str]) -> int:
    """Runs the job to its end, and returns its exit status."""
    from spmd.launch.supervisor import supervise

    line, inherited = command(ranks, python_args)
    # Open MPI's one-sided layer for UCX complains on every rank, although our shared window never uses it.
    return supervise(ranks, line, {"OMPI_MCA_osc": "^ucx"} | inherited | environment)
