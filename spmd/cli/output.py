"""What the commands print, from rank 0 only, and how they get onto their ranks."""

from __future__ import annotations

import io
import json
import math
import os
import shutil
import sys
from collections.abc import Iterable
from typing import Any

from spmd.errors import Error
from spmd.launch.environment import launched_rank
from spmd.launch.slurm import lone_task
from spmd.report.text import joined

# Tells the ranks that their output ends in a terminal this wide, which mpirun's pipes hide from them.
TERMINAL_WIDTH = "SPMD_TERMINAL_WIDTH"


class Stdout(io.FileIO):
    """Notes a failure to write and goes on, so that a closed pipe or a full disk costs no checkpoint and no file."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = self.failure or error
            return len(data)

    @staticmethod
    def installed() -> Stdout:
        # Python has no sys.stdout if the command was started with it closed.
        raw = Stdout(sys.stdout.fileno(), "w", closefd=False) if sys.stdout else Stdout(os.devnull, "w")
        encoding, errors = (sys.stdout.encoding, sys.stdout.errors) if sys.stdout else (None, None)
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding, errors, line_buffering=True)
        return raw


def say(text: str) -> None:
    if not launched_rank():
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show(lines: Iterable[str]) -> None:
    """Prints a report within 80 columns, in colour if it goes to a terminal that wants it."""
    say(joined(lines, sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"))


def say_json(content: dict[str, Any]) -> None:
    def finite(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: finite(value) for key, value in x.items()}
        if isinstance(x, list | tuple):
            return [finite(value) for value in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    say(json.dumps(finite(content)))


def become_ranks(count: int, virtual: bool) -> None:
    """Unless this is already a rank, runs the same command under mpirun and exits with its status."""
    from spmd.launch.mpirun import mpirun

    if count > 1 and not virtual and launched_rank() is None:
        if mistake := lone_task():
            raise Error(mistake)
        width = {TERMINAL_WIDTH: str(shutil.get_terminal_size().columns)} if sys.stderr.isatty() else {}
        # -P keeps the user's own files, such as a random.py, off the ranks' import path.
        sys.exit(mpirun(count, ["-P", "-m", "spmd", *sys.argv[1:]], width))


def ranks_text(count: int) -> str:
    if count == 1:
        return "one process"
    return f"{count} {'virtual' if launched_rank() is None else 'MPI'} ranks"
