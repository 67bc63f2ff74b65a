"""Before ranks exchange data, they make sure that they have come for the same thing. Leaving is one such thing.

Without that, a rank that makes one call more than the others would take their next message for its own. Threads take
turns in an order of their rank's own, so the calls of two threads can be matched only where their data is the same.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

from mpi4py import MPI

from spmd.errors import Error, user_line
from spmd.launch import roll_call
from spmd.launch.failures import fail
from spmd.launch.roll_call import who_says_what
from spmd.launch.watchdog import whereabouts
from spmd.launch.window import wait

SAME_CALLS = "Every rank must make the same calls in the same order, with the same functions, shapes and layouts."
OWN_COMM = (
    "Threads take their turns in another order on each rank. Make all calls from one thread, "
    "or give each thread a communicator of its own, as in spmd.plan(..., comm=MPI.COMM_WORLD.Dup())."
)
# The thread that a rank comes in. Of several besides the main one, the ranks cannot tell which is which.
MAIN, ONLY_OTHER, ONE_OF_SEVERAL = range(3)
_63_BITS = (1 << 63) - 1


@lru_cache(maxsize=256)
def _number(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(errors="replace"), digest_size=7).digest())


def _ballot(key: str, checksum: int = 0, thread: int = MAIN) -> array[int]:
    """The maximum of all the ranks' ballots is one's own only if they are all alike."""
    number, checksum = _number(key), checksum & _63_BITS
    return array("q", (number, -number, checksum, -checksum, thread, -thread))


class ConsistencyChecks:
    """They have a communicator of their own, so that a check is never matched with data."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self._is_shared = comm.Dup(), comm == MPI.COMM_WORLD
        self.held = self._serial = 0
        self._process, self._main = os.getpid(), threading.main_thread().ident
        # Once calls have crossed, the ranks cannot tell how far each thread has come. This kind and later ones stop.
        self._stopped = ONE_OF_SEVERAL + 1
        self._channel = roll_call.Channel(self.comm, whereabouts)
        roll_call.add(self._channel)

    def close(self) -> None:
        roll_call.remove(self._channel)
        self.comm.Free()

    def introduce(self, facts: str, advice: str) -> None:
        """The first check, to which any thread may come."""
        request, result = self._vote(ballot := _ballot(facts))
        wait([request])
        if result != ballot:
            raise Error(f"{self._disagreement(_at_line(facts))} {advice}")

    def require_same(self, occasion: str, key: str = "", advice: str = "") -> None:
        # Nothing shows whose data this is. On a communicator that the user made for a thread, its name must do.
        name = "" if self._is_shared or threading.get_ident() == self._main else threading.current_thread().name
        _, is_ambiguous = self._hold(f"{occasion} in thread {name}" if name else occasion, key, 0, advice)
        if is_ambiguous and self._is_shared:
            self._stop(ONLY_OTHER, f"One of several threads has come for {occasion}.")

    def compare(self, occasion: str, checksum: int, whole: Callable[[], int] | None = None) -> bool:
        is_equal, is_ambiguous = self._hold(occasion, "", checksum, "")
        return self._hold(occasion, "", whole(), "")[0] if whole and is_equal and is_ambiguous else is_equal

    def serials(self, count: int) -> int:
        self._serial += count
        return self._serial - count

    def _hold(self, occasion: str, key: str, checksum: int, advice: str) -> tuple[bool, bool]:
        """Whether the checksums are equal, and whether any rank has come in one of several threads."""
        thread = MAIN if threading.get_ident() == self._main else _other_thread()
        if thread >= self._stopped:
            raise Error(f"The calls of several threads have crossed on these ranks. {OWN_COMM}")
        if os.getpid() != self._process:
            raise Error("This process is a fork of a rank, and cannot use its MPI. Make the call in the rank itself.")
        self.held += 1
        self._serial = self.held << 24
        request, result = self._vote(ballot := _ballot(occasion + key, checksum, thread))
        wait([request])
        if result == ballot:
            return True, thread == ONE_OF_SEVERAL
        is_same_call, is_equal = result[0] == -result[1], result[2] == -result[3]
        highest, lowest = result[4], -result[5]
        if is_same_call and (highest == MAIN or (lowest != MAIN and is_equal) or highest == lowest == ONLY_OTHER):
            return is_equal, highest == ONE_OF_SEVERAL
        if highest == MAIN or highest == lowest == ONLY_OTHER:
            raise Error(f"{self._disagreement(_at_line(occasion))} {advice or SAME_CALLS}")
        own = f"{_at_line(occasion)} in thread {threading.current_thread().name}"
        self._stop(min(lowest, ONLY_OTHER), self._disagreement(own) + " Their data differs." * (not is_equal))

    def _stop(self, threads: int, cause: str) -> NoReturn:
        self._stopped = threads
        raise Error(f"{cause} {OWN_COMM}")

    def _vote(self, ballot: array[int]) -> tuple[MPI.Request, array[int]]:
        result = ballot[:]
        return self.comm.Iallreduce(ballot, result, MPI.MAX), result

    def _disagreement(self, own: str) -> str:
        text, sizes = own.encode(errors="replace"), array("q", [0] * self.comm.size)
        self.comm.Allgather(array("q", [len(text)]), sizes)
        texts: Any = bytearray((width := max(sizes)) * self.comm.size)
        self.comm.Allgather(text.ljust(width), texts)
        said = [texts[index * width : index * width + size].decode() for index, size in enumerate(sizes)]
        return f"The ranks disagree; {who_says_what(dict(zip(self._channel.world_ranks, said)))}."


def _at_line(occasion: str) -> str:
    return f"{occasion} at {line}" if (line := user_line()) else occasion


def _other_thread() -> int:
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE and not MPI.Is_thread_main():
        raise Error("MPI was started for one thread. Call from that one, or leave mpi4py.rc.thread_level as it is.")
    users = sum(not thread.name.startswith("spmd ") for thread in threading.enumerate())
    return ONLY_OTHER if users <= 2 else ONE_OF_SEVERAL


def part(groups: Sequence[ConsistencyChecks], how: str, status: int, deadline: float) -> bool:
    """The last check of each group. Returns whether all the job's ranks have come, by the deadline."""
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
