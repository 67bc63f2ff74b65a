"""Refuses a run that cannot fit this host's memory, before it allocates."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from spmd.errors import Error
from spmd.mesh.profiles import parse_bytes
from spmd.planner.memory import Memory
from spmd.report.text import size_text
from spmd.runtime.communicator import Communicator

HOST_MEMORY = "SPMD_HOST_MEMORY"


def host_memory() -> int:
    """All that the host has, or less where a container or a scheduler has set a limit. Windows does not tell."""
    if given := os.environ.get(HOST_MEMORY):
        return parse_bytes(given, HOST_MEMORY)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{controller}{folder}", name).read_text()))
    return min(limits)


def _address_space() -> int:
    """Negative if there is no limit."""
    try:
        import resource
    except ImportError:
        return -1
    return resource.getrlimit(resource.RLIMIT_AS)[0]


def require_room(needed: float, what: str, processes: int = 1) -> None:
    """`needed` is for that many processes together."""
    room, advice = host_memory(), f"Set {HOST_MEMORY} if it has more"
    if 0 <= (address_space := _address_space()) * processes < room:
        room, advice = address_space * processes, "That is the limit of ulimit -v"
    if needed > room:
        raise Error(
            f"{what} {size_text(needed)} on this host, which has {size_text(room)}. {advice}. "
            "Otherwise use smaller sizes or more hosts; spmd plan shows where the memory goes."
        )


def require_room_for(memory: Memory, communicator: Communicator, shared_arguments: bool = False) -> None:
    """Each rank on this host counts as the fullest one. Virtual ranks may take views of `shared_arguments`."""
    hosts = getattr(communicator, "hosts", None)
    count = hosts.count(hosts[communicator.ranks[0]]) if hosts else len(communicator.ranks)
    shared = memory.peak_by_kind["arguments"] if shared_arguments and not hosts else 0
    what = f"The plan's {count} ranks need" if count > 1 else "The plan needs"
    require_room((memory.peak_bytes - shared) * count + shared, what, count if hosts else 1)
