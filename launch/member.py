"""This rank as a member of one communicator: the transport, with its meetings."""

from __future__ import annotations

import platform
from importlib import metadata

import numpy as np
from mpi4py import MPI

from spmd.launch.meetings import Meetings
from spmd.launch.transport import MpiTransport


class Member(MpiTransport):
    meetings: Meetings

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.meetings = Meetings(comm)
        self.meetings.introduce(_versions(), "Install the same versions on every host.")
        super().__init__(comm)

    def announce(self, sender: int, text: str) -> str:
        with self.lock:
            self.meetings.meet(f"word from rank {sender}")
            return super().announce(sender, text)

    def close(self) -> None:
        self.meetings.close()
        super().close()


def _versions() -> str:
    try:
        own = metadata.version("spmd-planner")
    except metadata.PackageNotFoundError:
        own = "(not installed)"
    return f"spmd {own} with NumPy {np.__version__} on Python {'.'.join(platform.python_version_tuple()[:2])}"
