"""What a process can tell of its MPI job without starting MPI."""

from __future__ import annotations

import math
import os
import stat
import sys
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from spmd.errors import Error

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
TIMEOUT, DEFAULT_TIMEOUT = "SPMD_TIMEOUT", 600
# The variables with a process's rank, and with the job's size. A launcher may run inside a step of Slurm's, whose
# variables it then inherits, so those that Slurm never sets come first.
_RANK_AND_SIZE = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",  # MVAPICH's mpirun_rsh
    "PMI_ID": "",  # Hydra with -pmi-port
    "PMI_RANK": "PMI_SIZE",  # Hydra, in MPICH, Intel MPI and MVAPICH; Flux; srun --mpi=pmi2
    "PALS_RANKID": "",  # Cray's
    "PMIX_RANK": "",
}
# Set by launchers other than srun.
_NOT_SLURMS = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "MPI_LOCALRANKID", "FLUX_TASK_RANK", "PMI_ID")
TORCHRUN = "TORCHELASTIC_RUN_ID"
# Says which process is the rank. Its children inherit the launcher's variables, but are no ranks.
OWNER = "SPMD_RANK_PROCESS"
# What a job that this process starts must not inherit.
JOB_VARIABLES = (
    *_RANK_AND_SIZE, *filter(None, _RANK_AND_SIZE.values()), *_NOT_SLURMS, TORCHRUN, OWNER,
    "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_SERVER_URI", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_",
    "OMPI_UNIVERSE_SIZE",
)  # fmt: skip
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_importer = os.getpid()


class Launch(NamedTuple):
    """`size` is None if the launcher does not tell it. The rank was read from `variable`."""

    rank: int
    size: int | None
    variable: str


def launched_rank() -> int | None:
    """This process's rank if a launcher started it as one of several, else None."""
    if is_child():
        return None
    if (found := launch()) and found.size != 1:
        return found.rank
    return mpi.COMM_WORLD.rank if (mpi := running_mpi()) and mpi.COMM_WORLD.size > 1 else None


def launch() -> Launch | None:
    """What the launcher says of this process, if one started it."""
    names = [name for name in _RANK_AND_SIZE if number(name) is not None]
    # torchrun's workers are children of the process that any launcher started.
    if not names or TORCHRUN in os.environ or is_child():
        return None
    # A step with PMIx that is started from the shell of one with PMI-2 inherits PMI_RANK, but not its socket.
    name = names[1] if names == ["PMI_RANK", "PMIX_RANK"] and has_lost_socket() else names[0]
    rank, size = int(os.environ[name]), number(_RANK_AND_SIZE[name])
    if any(name in os.environ for name in _NOT_SLURMS):
        return Launch(rank, size, name)
    if name == "PMIX_RANK" and number("SLURM_PROCID") == rank:
        size = number("SLURM_STEP_NUM_TASKS")
    return None if rank == 0 and is_in_slurms_shell() else Launch(rank, size, name)


def parents_rank() -> int | None:
    """The rank that this process works for, as a fork of it or through `multiprocessing`."""
    pools = sys.modules.get("multiprocessing")
    is_worker = os.getpid() != _importer or (pools and pools.current_process().name != "MainProcess")
    return int(os.environ[OWNER].split(":")[0]) if is_worker and is_child() else None


def claim(rank: int) -> None:
    os.environ[OWNER] = f"{rank}:{os.getpid()}:{_job()}:{launchers_socket() or ''}"


def launchers_socket() -> int | None:
    """The inode of the socket that the launcher has handed to this process, if that is still open."""
    with suppress(OSError):
        if (descriptor := number("PMI_FD")) is not None and stat.S_ISSOCK((found := os.fstat(descriptor)).st_mode):
            return found.st_ino
    return None


def has_lost_socket() -> bool:
    return "PMI_FD" in os.environ and not launchers_socket()


def number(variable: str) -> int | None:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else None


def _job() -> str:
    names = (*_RANK_AND_SIZE, "PMI_SIZE", "PMI_PORT", "PMIX_NAMESPACE", "PALS_APID", "SLURM_STEP_ID")
    return str(zlib.crc32(repr([*map(os.environ.get, names)]).encode()))


def is_child() -> bool:
    """Whether a rank started this process, with no launcher in between. One would have set new variables."""
    if len(owner := os.environ.get(OWNER, "").split(":")) != 4 or owner[1] == str(os.getpid()):
        return False
    return owner[2] == _job() and str(launchers_socket() or owner[3]) == owner[3]


def is_in_slurms_shell() -> bool:
    """The shell of `srun --pty` is its step's task 0, and all that is typed there inherits that task's variables.

    A step or a batch job that is started from there inherits SLURM_PTY_PORT too, so the parent processes decide.
    """
    if "SLURM_PTY_PORT" not in os.environ or number("SLURM_TASK_PID") == os.getpid():
        return False
    process = os.getppid()
    with suppress(OSError):
        while process:
            with open(f"/proc/{process}/cmdline", errors="replace") as line:
                program, *words = line.read().rstrip("\0").split("\0")
            process = parent_of(process)
            if program.startswith("slurmstepd"):
                return ".batch" in program or ".interactive" in program
            if os.path.basename(program).lstrip("-") in _SHELLS and all(word.startswith("-") for word in words):
                return True
    return True


def parent_of(process: int) -> int:
    with open(f"/proc/{process}/stat", "rb") as facts:
        return int(facts.read().rpartition(b")")[2].split()[1])


def running_mpi() -> Any:
    """mpi4py's `MPI` between its start and its end, else None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized() else None


def cpu_set() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {*range(os.cpu_count() or 1)}


def usable_cores() -> int:
    return len(cpu_set())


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


# Set on the ranks of a test: the folder that they report to, and the test's id.
TEST_FOLDER, TEST_ID = "SPMD_TEST_FOLDER", "SPMD_TEST"


def ranks_text(count: int) -> str:
    if count == 1:
        return "one process"
    return f"{count} {'virtual' if launched_rank() is None else 'MPI'} ranks"
