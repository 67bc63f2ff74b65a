"""The errors that spmd raises, the user's line that they point at, and the wording that they share."""

from __future__ import annotations

import difflib
import os
import sys
import sysconfig
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple


class Source(NamedTuple):
    """A line of the program being planned."""

    file: str
    line: int

    def __str__(self) -> str:
        folder, name = os.path.split(self.file)
        # A notebook names each cell's file by a hash.
        return f"{'cell' if os.path.basename(folder).startswith('ipykernel_') else name}:{self.line}"


# While a function is traced, the errors that it was given. It may have caught one, and gone on as it never would.
RAISED: ContextVar[list[Error] | None] = ContextVar("raised", default=None)


class Error(Exception):
    """Bad input. The message names the cause and the way out, after the user's line if there is one."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.source = source or user_line()
        if (raised := RAISED.get()) is not None:
            raised.append(self)

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


class CheckError(Error):
    """A sharded run differs from the single-process run."""


class ShapeError(Error):
    """An op's operands do not fit together."""


class SlowLoopWarning(UserWarning):
    """A loop reads or writes a sharded array element by element, which is right but slow."""


class NoRuleWarning(UserWarning):
    """A NumPy function has no sharding rule, so it runs on gathered operands."""


class RetraceWarning(UserWarning):
    """A plan traces its function again at every call, which is right but slow."""


_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_MODELS = tuple(os.path.join(_PACKAGE, "train", "models", name) for name in ("gpt2.py", "llama.py"))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")})


@cache
def is_user_file(file: str) -> bool:
    """The built-in models count as user code: a plan should point at their lines."""
    path = os.path.abspath(file)
    if path.startswith(_MODELS):
        return True
    return not (
        file.startswith("<frozen") or file.endswith(".pyx") or path.startswith((_PACKAGE + os.sep, *_INSTALLED))
    )


def user_line() -> Source | None:
    """The innermost frame that belongs neither to spmd nor to an installed library."""
    frame = sys._getframe(1)
    # A dataclass's generated constructor has no file of its own.
    while not is_user_file(frame.f_code.co_filename) or frame.f_code.co_qualname.startswith("__create_fn__"):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def nearest(word: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that a slip of the hand or of case most likely made into this word."""
    lowered = {name.lower(): name for name in known}
    return next((lowered[x] for x in difflib.get_close_matches(word.lower(), lowered, 1, likeness)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    names = list(known)
    if meant := nearest(word, names):
        return f"Did you mean {meant!r}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:12])}{', ...' * (len(names) > 12)}."


def ranges_text(numbers: Iterable[int], most: int, separator: str = ",") -> str:
    """Like `0-3,7`. After `most` ranges it ends in `...`."""
    runs: list[list[int]] = []
    for number in sorted({*numbers}):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [f"{first}-{last}" if last > first else str(first) for first, last in runs[:most]]
    return separator.join(texts + ["..."] * (len(runs) > most))
