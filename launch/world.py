"""Joins the MPI job that this process is a rank of."""

from __future__ import annotations

import os
from functools import cache
from typing import TYPE_CHECKING, Any

from spmd.errors import Error
from spmd.launch.environment import THREAD_VARIABLES, usable_cores
from spmd.launch.mpirun import NO_MPI
from spmd.mesh.process_mesh import ProcessMesh

if TYPE_CHECKING:
    from spmd.launch.transport import MpiTransport

_transports: list[tuple[Any, MpiTransport]] = []


def transport_for(mesh: ProcessMesh, comm: Any = None) -> MpiTransport:
    """The transport on `comm`, or on the whole job. Every rank of it must call this."""
    comm = _mpi().COMM_WORLD if comm is None else comm
    if not isinstance(comm, _mpi().Intracomm) or comm == _mpi().COMM_NULL:
        raise Error(f"comm={comm!r} is no communicator of this rank. Pass an mpi4py one, such as MPI.COMM_WORLD.")
    if sorted(mesh.ranks) != list(range(comm.size)):
        raise Error(
            f"{mesh!r} has {mesh.size} ranks, but the job has {comm.size}. "
            f"Start it with mpirun -n {mesh.size}, or give a mesh whose sizes multiply to {comm.size}."
        )
    for known, transport in _transports:
        if known == comm:
            return transport
    from spmd.launch.transport import MpiTransport

    transport = MpiTransport(comm)
    _share_cores(transport.hosts.count(transport.hosts[comm.rank]))
    _transports.append((comm, transport))
    return transport


def nodes_of_job() -> tuple[int, int]:
    """How many hosts the job has, and how many ranks each. Every rank must call this."""
    hosts = transport_for(ProcessMesh(job=_mpi().COMM_WORLD.size)).hosts
    count = hosts.count(hosts[0])
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(count)]:
        raise Error("The hosts must each have the same number of consecutive ranks. Place the ranks by node.")
    return len(hosts) // count, count


@cache
def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f"MPI cannot be loaded ({str(error).splitlines()[0]}). {NO_MPI}") from None
    return MPI


def _share_cores(neighbours: int) -> None:
    """Ranks of one host divide its cores between their BLAS threads, unless the user has set a number."""
    if not any(name in os.environ for name in THREAD_VARIABLES):
        from threadpoolctl import threadpool_limits

        threadpool_limits(max(1, min(usable_cores(), (os.cpu_count() or 1) // neighbours)))
