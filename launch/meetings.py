"""Before ranks exchange data, they make sure that they have come for the same thing. Leaving is one such thing.

Without that, a rank that makes one call more than the others would take their next message for its own.
"""

from __future__ import annotations

import hashlib
import time
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mpi4py import MPI

from spmd.errors import Error, user_line
from spmd.launch import roll_call
from spmd.launch.failures import fail
from spmd.launch.waiting import wait
from spmd.launch.watchdog import whereabouts
from spmd.launch.wording import who_says_what

SAME_CALLS = "Every rank must make the same calls in the same order, with the same functions, shapes and layouts."


@lru_cache(maxsize=256)
def _ballot(key: str) -> array[int]:
    """The maximum of all the ranks' ballots is one's own only if they are all alike."""
    number = int.from_bytes(hashlib.blake2b(key.encode(errors="replace"), digest_size=7).digest())
    return array("q", [number, -number])


class Meetings:
    """They have a communicator of their own, so that a meeting is never matched with data."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm.Dup()
        self._channel = roll_call.Channel(self.comm, whereabouts)
        roll_call.add(self._channel)

    def close(self) -> None:
        roll_call.remove(self._channel)
        self.comm.Free()

    def meet(self, occasion: str, key: str = "", advice: str = "") -> None:
        """Raises on every rank unless they all give the same occasion and key."""
        request, result = self._vote(ballot := _ballot(occasion + key))
        wait([request])
        if result != ballot:
            own = f"{occasion} at {line}" if (line := user_line()) else occasion
            raise Error(f"{self._disagreement(own)} {advice or SAME_CALLS}")

    def _vote(self, ballot: array[int]) -> tuple[MPI.Request, array[int]]:
        result = array("q", ballot)
        return self.comm.Iallreduce(ballot, result, MPI.MAX), result

    def _disagreement(self, own: str) -> str:
        text, sizes = own.encode(errors="replace"), array("q", [0] * self.comm.size)
        self.comm.Allgather(array("q", [len(text)]), sizes)
        texts: Any = bytearray((width := max(sizes)) * self.comm.size)
        self.comm.Allgather(text.ljust(width), texts)
        said = [texts[index * width : index * width + size].decode() for index, size in enumerate(sizes)]
        return f"The ranks disagree; {who_says_what(dict(zip(self._channel.world_ranks, said)))}."


def part(groups: Sequence[Meetings], how: str, status: int, deadline: float) -> bool:
    """The last meeting of each group. Returns whether all the job's ranks have come, by the deadline."""
    ballot = _ballot(f"leaving with status {status}")
    pending = [(group, *group._vote(ballot)) for group in groups]
    while pending and time.monotonic() < deadline:
        for group, request, result in pending:
            if request.Test() and result != ballot:
                fail(f"{group._disagreement(how)} A rank may not leave before the others.", status or 1)
        if pending := [entry for entry in pending if entry[1] != MPI.REQUEST_NULL]:
            time.sleep(0.002)
    if pending:
        return False
    # The watchdog must be out of MPI before that ends.
    for group in groups:
        roll_call.remove(group._channel)
    return any(group.comm.size == MPI.COMM_WORLD.size for group in groups)
