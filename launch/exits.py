"""Watches the ways out of a rank: an exception, `sys.exit`, and the end of the script."""

from __future__ import annotations

import atexit
import builtins
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, NoReturn

from spmd.errors import user_line
from spmd.launch import lifeline
from spmd.launch.environment import OWNER, claim, launched_rank
from spmd.launch.failures import end_job, fail
from spmd.launch.host import show_as_leaving

# How long a rank that exits with a failure waits for the others to do the same.
GRACE_SECONDS = 3

# Takes what this rank says of its exit, its status and a deadline. Returns whether the whole job is leaving too.
Farewell = Callable[[str, int, float], bool]
farewells: list[Farewell] = []
_guards = ExitStack()
_guarded_process = 0


class _Exit(SystemExit):
    """Python tells no exit handler the status, but it reads `code` with no caller once nothing has caught this."""

    uncaught: _Exit | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.source = user_line()

    def __getattribute__(self, name: str) -> Any:
        if name == "code" and sys._getframe().f_back is None:
            _Exit.uncaught = self
        return super().__getattribute__(name)


def _exit(code: Any = None) -> NoReturn:
    raise _Exit() if code is None else _Exit(code)


def guard() -> None:
    """From now on, this rank cannot leave the others waiting for it."""
    global _guarded_process
    rank, previous = launched_rank(), sys.excepthook
    if rank is None or _guarded_process:
        return
    _guarded_process = os.getpid()
    claim(rank)
    _guards.callback(os.environ.pop, OWNER, None)
    lifeline.connect(rank)

    def on_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        def report(_: object) -> None:
            print(f"spmd: rank {rank} failed, which ends the job.", file=sys.stderr)
            previous(kind, error, traceback)

        if os.getpid() == _guarded_process:
            end_job(report)
        previous(kind, error, traceback)

    ways = (sys, "excepthook", on_exception), (sys, "exit", _exit), (builtins, "exit", _exit), (builtins, "quit", _exit)
    for module, name, replacement in (way for way in ways if hasattr(*way[:2])):
        _guards.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, replacement)
    _guards.callback(atexit.unregister, atexit.register(leave))


def stand_down() -> None:
    """Undoes `guard`, for a process that has imported spmd without meaning to use it."""
    global _guarded_process
    _guards.close()
    _guarded_process = 0


def leave() -> None:
    """Waits until the other ranks leave too, and ends the job if they expect more of this one."""
    if os.getpid() != _guarded_process:
        return
    status, how = 0, "the end of the program"
    if (request := _Exit.uncaught) is not None:
        status = request.code % 256 if isinstance(request.code, int) else int(request.code is not None)
        how = f"sys.exit({', '.join(map(repr, request.args))}){f' at {request.source}' if request.source else ''}"
    if not status:
        show_as_leaving()
    began, patience = time.monotonic(), GRACE_SECONDS if status else float("inf")
    together = [farewell(how, status, began + patience) for farewell in farewells]
    if status and not any(together):
        # The others may be about to fail alike, and should get to say why.
        time.sleep(max(began + 1 - time.monotonic(), 0))
        fail(f"rank {launched_rank()} called {how}, which ends the job.", status)
    lifeline.say_done()
