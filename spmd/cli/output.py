"""What the commands print, from rank 0 only, and how they get onto their ranks."""

from __future__ import annotations

import io
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from spmd.errors import Error
from spmd.launch.environment import launched_rank, lone_task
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

    if not launched_rank():
        print_json(finite(content))


def print_json(content: dict[str, Any]) -> None:
    """From whichever rank calls it."""
    print(json.dumps(content), file=_JsonOnly.stream or sys.stdout, flush=True)


class _JsonOnly:
    """Where the line of JSON goes, while all else that is printed goes to stderr."""

    stream: IO[str] | None = None


@contextmanager
def json_only() -> Iterator[Stdout]:
    """Leaves stdout to one line of JSON, whatever users' code, libraries or launchers print.

    A rank prints its line at once, since it may be aborted. Any other process prints the last one at its end.
    """
    raw = Stdout(os.dup(1) if sys.stdout else os.devnull, "w")
    os.dup2(2, 1)
    with io.TextIOWrapper(io.BufferedWriter(raw), line_buffering=True) as real:
        _JsonOnly.stream = real if launched_rank() is not None else (kept := io.StringIO())
        try:
            yield raw
        finally:
            if launched_rank() is None:
                silent = json.dumps({"error": "The command ended without a result. See stderr."})
                print(*(kept.getvalue().splitlines() or [silent])[-1:], file=real)
            _JsonOnly.stream = None


def become_ranks(count: int, virtual: bool) -> None:
    """Unless this is already a rank, runs the same command under mpirun and exits with its status."""
    from spmd.launch.mpirun import mpirun

    if count > 1 and not virtual and launched_rank() is None:
        if mistake := lone_task():
            raise Error(mistake)
        width = {TERMINAL_WIDTH: str(shutil.get_terminal_size().columns)} if sys.stderr.isatty() else {}
        # -P keeps the user's own files, such as a random.py, off the ranks' import path.
        with _json_of_ranks() if _JsonOnly.stream else nullcontext():
            sys.exit(mpirun(count, ["-P", "-m", "spmd", *sys.argv[1:]], width))


@contextmanager
def _json_of_ranks() -> Iterator[None]:
    """A launcher prints on stdout too, and so may several ranks that fail."""
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(2, 1)
            file.seek(0)
            for line in file:
                try:
                    print_json(dict(json.loads(line)))
                except (ValueError, TypeError):
                    print(line, end="")


# In a pipe, a short run prints this many lines; a long one prints every hundredth step.
LINES = 10


@contextmanager
def progress(steps: int, start: int = 0) -> Iterator[Callable[[int, str, bool], None]]:
    """A bar in a terminal, plain lines in a pipe. It yields what `Reporter.progress` does."""

    def line(done: int, status: str) -> str:
        return f"step {done:>{len(str(steps))}}/{steps}  {status}"

    width = os.environ.get(TERMINAL_WIDTH, "")
    if launched_rank() or not (width.isdigit() or sys.stderr.isatty()):
        every = min(max((steps - start) // LINES, 1), 100)

        def print_line(done: int, status: str, is_news: bool) -> None:
            if is_news or done % every == 0 or done in (start + 1, steps):
                say(line(done, status))

        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True, force_terminal=True, width=int(width) if width.isdigit() else None)
    columns = "step", MofNCompleteColumn(), BarColumn(24), "{task.description}", TimeRemainingColumn()
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("", total=steps, completed=start)

        def update(done: int, status: str, is_news: bool) -> None:
            if is_news:
                console.print(line(done, status), markup=False, highlight=False)
            else:
                bar.update(task, completed=done, description=status)

        yield update
