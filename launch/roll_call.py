"""A failing rank asks where the others are. That also settles which of several failing ranks reports."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from spmd.errors import ranges_text
from spmd.launch.environment import running_mpi

QUESTION, ANSWER = 1, 2
SECONDS = 1.5
NO_ANSWER = "no answer, so it is stopped, or its host or link is down"


class Channel:
    """A communicator for small messages between the ranks' watchdogs."""

    def __init__(self, comm: Any, whereabouts: Callable[[], str]) -> None:
        self.comm, self._whereabouts = comm, whereabouts
        groups = comm.Get_group(), running_mpi().COMM_WORLD.Get_group()
        self.world_ranks: list[int] = groups[0].Translate_ranks(range(comm.size), groups[1])
        for group in groups:
            group.Free()
        self.answers: dict[int, str] = {}
        self.askers: set[int] = set()
        self._sent: list[Any] = []

    def ask(self) -> None:
        for peer in range(self.comm.size):
            if peer != self.comm.rank:
                self._sent.append(self.comm.Isend(b"", peer, QUESTION))

    def listen(self) -> None:
        status = running_mpi().Status()
        # A probe may only fetch a message, for the next one to find.
        while message := self.comm.Improbe(status=status) or self.comm.Improbe(status=status):
            message.Recv(text := bytearray(status.Get_count()))
            if status.tag == QUESTION:
                self.askers.add(self.world_ranks[status.source])
                self._sent.append(self.comm.Isend(self._whereabouts().encode(), status.source, ANSWER))
            else:
                self.answers[self.world_ranks[status.source]] = text.decode()
        running_mpi().Request.Testall(self._sent)


_channels: list[Channel] = []
_lock = threading.Lock()


def add(channel: Channel) -> None:
    if channel.comm.size > 1 and running_mpi().Query_thread() == running_mpi().THREAD_MULTIPLE:
        _channels.append(channel)


def remove(channel: Channel) -> None:
    with _lock:
        _channels[:] = [other for other in _channels if other is not channel]


def listen() -> None:
    # A message from a dead rank may be an error, which must not end the watchdog.
    with _lock, suppress(RuntimeError):
        for channel in _channels if running_mpi() else ():
            channel.listen()


def call() -> dict[int, str] | None:
    """Where each other rank is, or None if one of them will report the failure. Empty if there is no way to ask."""
    if not _channels or not running_mpi():
        return {}
    channel = max(_channels, key=lambda channel: len(channel.world_ranks))
    own, deadline = channel.world_ranks[channel.comm.rank], time.monotonic() + SECONDS
    is_late = threading.Event()

    def ask() -> None:
        listen()
        if channel.askers:
            return is_late.set()
        channel.ask()
        # A rank that asked before it heard this one did so ahead of its answer.
        while len(channel.answers) < len(channel.world_ranks) - 1 and time.monotonic() < deadline:
            time.sleep(0.01)
            listen()

    # A call into MPI may block on a dead link.
    (asking := threading.Thread(target=ask, daemon=True)).start()
    asking.join(SECONDS + 0.1)
    if is_late.is_set() or min(channel.askers, default=own) < own:
        return None
    return {rank: channel.answers.get(rank, NO_ANSWER) for rank in channel.world_ranks if rank != own}


def which_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    own = {*ranks}
    return f"rank{'s' * (len(own) > 1)} {ranges_text(own, 8, ', ')}"


def who_says_what(answers: Mapping[int, str]) -> str:
    """`rank 0: this; ranks 1-3: that`."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(answers):
        groups.setdefault(answers[rank], []).append(rank)
    # Among many ranks, the odd ones out matter most.
    shown = sorted(groups, key=lambda answer: len(groups[answer]))[:6]
    listed = "; ".join(f"{which_ranks(ranks)}: {answer}" for answer, ranks in groups.items() if answer in shown)
    return listed + "; ..." * (len(groups) > len(shown))
