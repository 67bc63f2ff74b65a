"""What the interpreter asks of the thing that carries data between ranks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from spmd.mesh.block import Array
from spmd.rules.tape import AT_ONCE, Tape

# One array for each of this process's ranks that takes part.
Blocks = Mapping[int, Array]
# Messages are cut into chunks, which keeps counts below MPI's 2**31 and packed copies in cache.
CHUNK_BYTES = 1 << 19


class Message(NamedTuple):
    """`array` is the sender's data, or the receiver's place for it. Either may be strided.

    A receiver of at most a chunk may give `take`. It is handed the data where it arrives, to put calls on the
    tape that read it there, and `array` gives only its shape and dtype.
    """

    sender: int
    receiver: int
    array: Array
    take: Callable[[Array], None] | None = None


class Meetings(Protocol):
    """The checks, among ranks in several processes, that all have come for the same thing. `held` counts them."""

    held: int

    def meet(self, occasion: str, key: str = "", advice: str = "") -> None:
        """Raises on every rank unless they all give the same occasion and key."""

    def compare(self, occasion: str, checksum: int, whole: Callable[[], int] | None = None) -> bool:
        """A meeting whose checksum stands for all the data that will move. Returns whether the ranks' are equal.

        If it is only of a sample, `whole` gives that of everything.
        """

    def serials(self, count: int) -> int:
        """The first of `count` new numbers, which are the same on all ranks."""


class Transport(Protocol):
    # One thread at a time moves data, or runs a plan in its arena.
    lock: threading.RLock

    @property
    def meetings(self) -> Meetings | None:
        """None if all the ranks are in this process, and so cannot disagree."""

    @property
    def ranks(self) -> Sequence[int]:
        """The ranks that run in this process: one under MPI, all of them when simulated."""

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message], tape: Tape = AT_ONCE) -> None:
        """Delivers the messages. Between two ranks they match in order, and in shape."""

    def all_reduce(
        self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str, tape: Tape = AT_ONCE
    ) -> None:
        """Gives every member of the group the same combination of their parts. `totals` are in C order."""

    def announce(self, sender: int, text: str) -> str:
        """The sender's text, on every rank. Those who wait for it leave the cores free."""
