"""What a process sees of its host: other processes, through Linux's /proc, and the signals that ask it to stop."""

from __future__ import annotations

import os
import re
import signal
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spmd.launch.environment import launch, launched_rank, parent_of

_LEAVING = "spmd: leaving"


def unlink_shared_memory() -> None:
    """MPI libraries remove their files at their end, which a killed job never reaches. A mapping outlives its name.

    Call this only when the host's other ranks have started MPI too, or when the job is ending.
    """
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for path in {*re.findall(r" (/dev/shm/(?:mpich_shm_|osc_sm\.)\S+)$", maps, re.MULTILINE)}:
            Path(path).unlink(missing_ok=True)


def show_as_leaving() -> None:
    """Renames this process, for `absent_neighbour` in those ranks that cannot be sent a message yet."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(_LEAVING)


def absent_neighbour() -> str | None:
    """A rank on this host that has left or is leaving, in words."""
    expected = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    if not expected or not (given := launch()):
        return None
    present = set()
    with suppress(OSError, ValueError):
        for listing in Path(f"/proc/{_launcher(given.variable)}/task").glob("*/children"):
            for process in (Path("/proc", pid) for pid in listing.read_text().split()):
                with suppress(FileNotFoundError, ProcessLookupError):
                    if (rank := _rank_of(process, given.variable)) is not None:
                        present.add(rank)
                        if (process / "comm").read_text().strip() == _LEAVING:
                            return f"rank {rank}"
        if ("PMI_FD" in os.environ or given.variable == "PMI_ID") and 0 < len(present) < int(expected):
            is_only_host = expected == os.environ.get("PMI_SIZE")
            return f"rank {min({*range(int(expected))} - present)}" if is_only_host else "a rank of this host"
    return None


def _rank_of(process: Path, variable: str) -> int | None:
    found = re.search(rf"(?:^|\0){variable}=([0-9]+)".encode(), (process / "environ").read_bytes())
    return int(found[1]) if found else None


def _launcher(variable: str) -> int:
    """The process that started this host's ranks. A script may stand between it and this one."""
    if variable != "PMI_RANK" or "PMI_FD" not in os.environ or not hasattr(socket, "SO_PEERCRED"):
        process = os.getppid()
        while _rank_of(Path(f"/proc/{process}"), variable) is not None:
            process = parent_of(process)
        return process
    with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
        return struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


STOP_SIGNALS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, x)]


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C interrupts at once, except on a rank."""
    received, times = list[int](), dict[int, float]()

    def note(number: int, _: object) -> None:
        # One Ctrl-C may arrive twice, from the terminal and through a launcher or a wrapper.
        is_repeated = time.monotonic() - times.setdefault(number, time.monotonic()) > 0.2
        if number == signal.SIGINT and is_repeated and launched_rank() is None:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as handlers:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            handlers.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received
