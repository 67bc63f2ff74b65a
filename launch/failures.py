"""Ends the whole job when one rank fails, with one message."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from spmd.launch import lifeline, roll_call
from spmd.launch.environment import launch, launched_rank, launchers_socket, running_mpi
from spmd.launch.host import unlink_shared_memory

# How long a rank that leaves the report to another waits for that one to end the job.
SILENCE_SECONDS = 4


def _print_error(message: str) -> None:
    print(f"spmd: {message}", file=sys.stderr)


# The commands put their own form of an error here.
report_error: Callable[[str], None] = _print_error


def fail(message: str, status: int = 1) -> NoReturn:
    end_job(lambda _: report_error(message), status)


def end_job(report: Callable[[dict[int, str]], None], status: int = 1) -> NoReturn:
    """Of the ranks that fail at about the same time, one calls `report`, with where each other rank is."""
    try:
        if (others := roll_call.call()) is None:
            time.sleep(SILENCE_SECONDS)
        elif not others:
            # Before MPI runs the ranks cannot agree on who speaks, so the lower ones go first.
            time.sleep(min(1.5 * (launched_rank() or 0), SILENCE_SECONDS + 2))
        report(others or {})
    finally:
        abort(status)


def abort(status: int) -> NoReturn:
    """Ends every rank. Leaving in the ordinary way would wait for ranks that wait for this one."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    lifeline.say_failed(status)
    unlink_shared_memory()
    # The launcher drops output that it has not yet forwarded when the job is aborted.
    time.sleep(0.2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # On a dead link, MPI may not get as far as ending this process.
    faulthandler.dump_traceback_later(2, file=2, exit=True)
    if not _tell_launcher(status) and (mpi := running_mpi()):
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


def _tell_launcher(status: int) -> bool:
    """MPICH's launcher overlooks a rank that leaves before it starts MPI, and the others wait for it forever.

    Starting MPI here could hang too, so this sends the abort of the PMI-1 protocol on the launcher's socket.
    """
    message, given = f"cmd=abort exitcode={status}\n".encode(), launch()
    with contextlib.suppress(OSError, ValueError):
        if launchers_socket():
            os.write(int(os.environ["PMI_FD"]), message)
            time.sleep(1)
            return True
        if given and given.variable == "PMI_ID" and not running_mpi():
            host, port = os.environ.get("PMI_PORT", "").rsplit(":", 1)
            with socket.create_connection((host, int(port)), timeout=0.5) as link:
                link.sendall(f"cmd=initack pmiid={given.rank}\n".encode())
                link.recv(1024)
                link.sendall(message)
                time.sleep(1)
            return True
    return False
