"""A socket between a command and each rank that it started on its own host. Either end notices the other's death."""

from __future__ import annotations

import os
import secrets
import selectors
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

ADDRESS = "SPMD_LIFELINE"
_own: list[socket.socket] = []


def connect(rank: int) -> None:
    if not (address := os.environ.pop(ADDRESS, "")):
        return
    line = socket.socket(socket.AF_UNIX)
    try:
        line.connect(f"\0{address}")
    except OSError:
        # The command is on another host.
        line.close()
        return
    _own.append(line)
    _say(str(rank))
    threading.Thread(target=_end_with_command, args=[line], name="spmd lifeline", daemon=True).start()


def say_done() -> None:
    _say("0")


def say_failed(status: int) -> None:
    _say(str(status))


def _say(word: str) -> None:
    for line in _own:
        with suppress(OSError):
            line.sendall(f"{word} ".encode())


def _end_with_command(line: socket.socket) -> None:
    with suppress(OSError):
        line.recv(1)
    os._exit(1)


class Lifelines:
    """The command's ends. `status` is that of a rank that has reported its failure; `killed` is one that could not."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self.status, self.killed, self.accepted = 0, list[int](), 0
        self.environment: dict[str, str] = {}
        self._selector, self._heard = selector, dict[socket.socket, bytes]()
        self._listener = socket.socket(socket.AF_UNIX)
        # Only Linux has sockets whose name is no file, and so cannot be left behind.
        if sys.platform == "linux":
            self.environment[ADDRESS] = f"spmd-{secrets.token_hex(8)}"
            self._listener.bind(f"\0{self.environment[ADDRESS]}")
            self._listener.listen(socket.SOMAXCONN)
            self._watch(self._listener, self._accept)

    def __len__(self) -> int:
        return len(self._heard)

    def cut(self) -> None:
        """Makes the ranks end themselves."""
        for line in self._heard:
            with suppress(OSError):
                line.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        for line in (self._listener, *self._heard):
            line.close()

    def _watch(self, line: socket.socket, on_data: Callable[[], None]) -> None:
        self._selector.register(line, selectors.EVENT_READ, on_data)

    def _accept(self) -> None:
        line, _ = self._listener.accept()
        self._heard[line] = b""
        self.accepted += 1
        self._watch(line, lambda: self._read(line))

    def _read(self, line: socket.socket) -> None:
        self._heard[line] += (data := line.recv(64))
        numbers = [int(word) for word in self._heard[line].split() if word.isdigit()]
        self.status = self.status or max(numbers[1:], default=0)
        if not data:
            self.killed += numbers if len(numbers) == 1 and not self.status else []
            self._selector.unregister(line)
            del self._heard[line]
            line.close()
