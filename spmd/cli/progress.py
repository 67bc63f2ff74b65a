"""Training progress: a bar in a terminal, plain lines in a pipe."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spmd.cli.output import TERMINAL_WIDTH, say
from spmd.launch.environment import launched_rank

# In a pipe, a short run prints this many lines; a long one prints every hundredth step.
LINES = 10


@contextmanager
def progress(steps: int, start: int = 0) -> Iterator[Callable[[int, str, bool], None]]:
    """Yields a function of the steps done, a status, and whether that is news which must stay on the screen."""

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
