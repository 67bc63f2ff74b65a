"""Joins the MPI job that this process is a rank of."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from functools import cache
from typing import TYPE_CHECKING, Any

from spmd.errors import Error
from spmd.launch import exits, watchdog
from spmd.launch.environment import THREAD_VARIABLES, has_lost_socket, launch, running_mpi
from spmd.launch.host import unlink_shared_memory
from spmd.launch.mpirun import NO_MPI
from spmd.mesh.process_mesh import ProcessMesh

if TYPE_CHECKING:
    from spmd.launch.communicator import MpiCommunicator

_members: list[MpiCommunicator] = []
_starting = threading.RLock()
# By handle, for the communicators that a thread is joining. One lock for all could be taken in another order elsewhere.
_joining: dict[int, threading.Lock] = {}


def communicator_for(mesh: ProcessMesh, comm: Any = None) -> MpiCommunicator:
    """The communicator on `comm`, or on the whole job. Every rank of it must call this."""
    with _starting:
        key = _member_key()
    comm = _mpi().COMM_WORLD if comm is None else comm
    if not isinstance(comm, _mpi().Intracomm) or comm == _mpi().COMM_NULL:
        raise Error(f"comm={comm!r} is no communicator of this rank. Pass an mpi4py one, such as MPI.COMM_WORLD.")
    if sorted(mesh.ranks) != list(range(comm.size)):
        raise Error(
            f"{mesh!r} has {mesh.size} ranks, but the job has {comm.size}. "
            f"Start it with mpirun -n {mesh.size}, or give a mesh whose sizes multiply to {comm.size}."
        )
    with _joining.setdefault(comm.handle, threading.Lock()):
        member = comm.Get_attr(key) or _join(comm)
    _joining.pop(comm.handle, None)
    return member


def _join(comm: Any) -> MpiCommunicator:
    from spmd.launch.communicator import MpiCommunicator

    with watchdog.joining(comm.size == job_size()):
        member = MpiCommunicator(comm)
    unlink_shared_memory()
    _limit_threads(member.cores)
    comm.Set_attr(_member_key(), member)
    _members.append(member)
    return member


@cache
def _member_key() -> int:
    """A member is kept on its communicator, and goes when the user frees that."""

    def on_free(comm: Any, key: int, member: MpiCommunicator) -> None:
        if member in _members:
            _members.remove(member)
            member.close()

    # MPI begins its end by freeing COMM_SELF. That is how this rank hears of the user's own call of Finalize.
    _mpi().COMM_SELF.Set_attr(_mpi().Comm.Create_keyval(delete_fn=lambda *_: exits.leave()), True)
    exits.farewells.append(_part)
    return _mpi().Comm.Create_keyval(delete_fn=on_free)


def _part(how: str, status: int, deadline: float) -> bool:
    from spmd.launch.consistency import part

    # A daemon thread may be in a call. It gets to finish that, and never starts another.
    for member in _members:
        while not member.lock.acquire(timeout=0.1):
            if time.monotonic() > deadline:
                return False
    groups = [member.checks for member in _members]
    _members.clear()
    return bool(running_mpi()) and part(groups, how, status, deadline)


def job_size() -> int:
    return _mpi().COMM_WORLD.size


def nodes_of_job() -> tuple[int, int]:
    """How many hosts the job has, and how many ranks each. Every rank must call this."""
    hosts = communicator_for(ProcessMesh(job=job_size())).hosts
    count = hosts.count(hosts[0])
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(count)]:
        raise Error("The hosts must each have the same number of consecutive ranks. Place the ranks by node.")
    return len(hosts) // count, count


@cache
def _mpi() -> Any:
    exits.guard()
    watchdog.start()
    try:
        if "mpi4py.MPI" not in sys.modules:
            _start_mpi()
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f"MPI cannot be loaded ({str(error).splitlines()[0]}). {NO_MPI}") from None
    if (given := launch()) and MPI.COMM_WORLD.size == 1 and (given.rank or (given.size or 1) > 1):
        raise Error(
            "The launcher started several processes, but to MPI each is alone in its job. "
            "They belong to different MPIs; spmd doctor tells which launcher to use."
        )
    return MPI


def _start_mpi() -> None:
    """mpi4py would hold the GIL while it waits for the other ranks to start, and so shut out the watchdog."""
    import mpi4py

    if (given := launch()) and given.variable == "PMI_RANK" and has_lost_socket():
        raise Error(
            "A program between the launcher and this process has closed the launcher's socket, PMI_FD. Let mpirun "
            "start Python itself. If this process is not meant to be a rank, unset PMI_RANK for it."
        )
    mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    if not MPI.Is_initialized():
        level = getattr(MPI, f"THREAD_{mpi4py.rc.thread_level.upper()}")
        with watchdog.joining(True):
            ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int()))
        for comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
            comm.Set_errhandler(MPI.ERRORS_RETURN)


def _limit_threads(cores: float) -> None:
    """Ranks of one host divide their cores between their BLAS threads, unless the user has set a number."""
    if not any(name in os.environ for name in THREAD_VARIABLES):
        from threadpoolctl import threadpool_limits

        threadpool_limits(max(1, int(cores)))
