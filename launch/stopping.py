"""Ctrl-C, and the signals that schedulers send before pre-emption, as a request to stop at a good moment."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from spmd.launch.environment import launched_rank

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
