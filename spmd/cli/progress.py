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
def progress(steps: int) -> Iterator[Callable[[int, float, float], None]]:
    """Yields a function of the steps done, the loss and the tokens per second."""

    def status(loss: float, speed: float) -> str:
        return f"loss {loss:.4f}  {speed:,.0f} tokens/s"

    width = os.environ.get(TERMINAL_WIDTH, "")
    if launched_rank() or not (width.isdigit() or sys.stderr.isatty()):
        every = min(max(steps // LINES, 1), 100)

        def print_line(done: int, loss: float, speed: float) -> None:
            if done % every == 0 or done in (1, steps):
                say(f"step {done:>{len(str(steps))}}/{steps}  {status(loss, speed)}")

        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True, force_terminal=True, width=int(width) if width.isdigit() else None)
    columns = "step", MofNCompleteColumn(), BarColumn(24), "{task.description}", TimeRemainingColumn()
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("", total=steps)
        yield lambda done, loss, speed: bar.update(task, completed=done, description=status(loss, speed))
