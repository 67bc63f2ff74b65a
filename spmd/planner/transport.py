"""What the interpreter asks of the thing that carries data between ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from spmd.mesh.block import Array

# One array for each of this process's ranks that takes part.
Blocks = Mapping[int, Array]


class Message(NamedTuple):
    """`array` is the sender's data, or the receiver's place for it. Either may be strided."""

    sender: int
    receiver: int
    array: Array


class Transport(Protocol):
    @property
    def ranks(self) -> Sequence[int]:
        """The ranks that run in this process: one under MPI, all of them when simulated."""

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Delivers the messages. Between two ranks they match in order, and in shape."""

    def all_reduce(self, group: tuple[int, ...], parts: Blocks, totals: Blocks, reduction: str) -> None:
        """Gives every member of the group the same combination of their parts. `totals` are in C order."""

    def announce(self, sender: int, text: str) -> str:
        """The sender's text, on every rank. Those who wait for it leave the cores free."""
