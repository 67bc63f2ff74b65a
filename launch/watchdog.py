"""A thread that ends the job when this rank has waited too long for the others.

It reads the other threads' stacks a few times a second, so a collective pays nothing for it. Whatever blocks on another
rank must do so in a function of this package, and without the GIL.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import NoReturn

from spmd.errors import Error, Source, is_user_file
from spmd.launch import failures, roll_call
from spmd.launch.environment import DEFAULT_TIMEOUT, TIMEOUT, launched_rank, wait_limit
from spmd.launch.host import absent_neighbour
from spmd.launch.roll_call import who_says_what

TICK_SECONDS = 0.25
# These only call the user's code, or wait for ranks that may still have work of their own.
_NOT_WAITING = ("spmd.launch.pytest_", "spmd.launch.mpirun", "spmd.launch.lifeline")
_ENDING = ("spmd.launch.exits", "spmd.launch.failures", __name__)
_TICKS = "ticks waited"

_needs_all = threading.Event()


@contextmanager
def joining(is_whole_job: bool) -> Iterator[None]:
    """While this rank waits for the others to join, they cannot yet tell it that they are leaving."""
    if is_whole_job:
        _needs_all.set()
    try:
        yield
    finally:
        _needs_all.clear()


@cache
def start() -> None:
    wait_limit()
    threading.Thread(target=_watch, name="spmd watchdog", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(TICK_SECONDS)
        roll_call.listen()
        _look()


def _look() -> None:
    for top in sys._current_frames().values():
        if (wait := _wait_in(top)) is not None:
            # The count lives and dies with the call. Keeping the frame would keep its arrays, and a clock would
            # count the time for which the whole job was suspended.
            ticks = wait.f_locals[_TICKS] = wait.f_locals.get(_TICKS, 0) + 1
            if (ticks - 1) * TICK_SECONDS >= (limit := _limit()):
                _give_up(_doing(top), limit)
            if _needs_all.is_set() and ticks * TICK_SECONDS > 1 and (absent := absent_neighbour()):
                failures.fail(f"{absent} has left, but rank {launched_rank()} is waiting {_doing(top)}.")


def _limit() -> float:
    try:
        return wait_limit()
    except Error:
        return DEFAULT_TIMEOUT


def _give_up(doing: str, limit: float) -> NoReturn:
    def report(others: dict[int, str]) -> None:
        failures.report_error(
            f"rank {launched_rank()} has waited {limit:g} s {doing}, which ends the job. "
            + (f"The others: {who_says_what(others)}. " if others else "")
            + f"Every rank must make the same calls. If one is only slow, raise {TIMEOUT}."
        )

    failures.end_job(report)


def whereabouts() -> str:
    """What the main thread is doing, in words."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    if top is None or any(_module(frame) in _ENDING for frame in _outwards(top)):
        return "leaving"
    if _wait_in(top):
        return f"waiting {_doing(top)}"
    return f"busy at {_line(top) or f'{os.path.basename(top.f_code.co_filename)}:{top.f_lineno}'}"


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _wait_in(top: FrameType) -> FrameType | None:
    """The outermost call into this package."""
    ours = [frame for frame in _outwards(top) if _module(frame).startswith("spmd.launch.")]
    if any(_module(frame) in _ENDING for frame in ours):
        return None
    return next((frame for frame in reversed(ours) if not _module(frame).startswith(_NOT_WAITING)), None)


def _line(top: FrameType) -> Source | None:
    lines = (Source(frame.f_code.co_filename, frame.f_lineno) for frame in _outwards(top))
    return next((line for line in lines if is_user_file(line.file)), None)


def _doing(top: FrameType) -> str:
    """The wait is named by a local of one of its callers: an executor's `step`, or a check's `occasion`."""
    wait, line = _wait_in(top), _line(top)
    at = f" at {line}" if line else ""
    if wait and _module(wait) == "spmd.launch.world":
        return f"for the ranks' first call{at}"
    for frame in _outwards(wait):
        names = frame.f_locals if _module(frame).startswith("spmd.") else {}
        if occasion := names.get("occasion"):
            return f"for {occasion}{at}"
        if hop := getattr(step := names.get("step"), "hop", None) or names.get("hop"):
            source = getattr(step, "source", None)
            over = f" over {'+'.join(hop.axes)}" * bool(hop.axes)
            return f"in {hop.kind}{over}" + (f" of {source}{at and f', called{at}'}" if source else at)
    return f"in {wait.f_code.co_name.strip('_') if wait else 'a collective'}{at}"
