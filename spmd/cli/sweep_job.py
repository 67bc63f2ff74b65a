"""A run of `spmd sweep`: the question, the progress bar, the reports, and the row that is opened."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmd.api.choosing import goal_of, no_collection
from spmd.cli.output import say, say_json, show
from spmd.cli.parsing import group_of, parse
from spmd.cli.request import Request, other_request
from spmd.destinations import refuse_clashes, require_writable
from spmd.errors import Error
from spmd.files import write_text
from spmd.mesh.process_mesh import parse_mesh
from spmd.mesh.reductions import dtype_named
from spmd.report.sweep import sweep_lines, sweep_page
from spmd.report.text import Aside, time_text
from spmd.train.hub.sources import find_model
from spmd.train.run.recipe import train_step
from spmd.train.sweep.layouts import Question
from spmd.train.sweep.ranking import Row, ranked

MORE = "More: --open ROW, --export ROW -- --to torch, --mesh tp=8, --html FILE"


@dataclass(frozen=True)
class Job:
    """Each field is the parameter of the command that has its name."""

    context: Any
    model: str
    gpus: int
    batch: int
    seq: int | None
    cluster: str
    memory: str | None
    dtype: str | None
    dropout: float | None
    mesh: str | None
    top: int
    html: Path | None
    opened: int | None
    exported: int | None
    more: list[str] | None

    def run(self, json: bool) -> None:
        self._refuse_mistakes()
        question = self._question()
        with _progress() as report, no_collection():
            rows, shapes, flops = ranked(question, self.top, report)
        facts = {"model": self.model, "gpus": self.gpus, "cluster": question.cluster.name, "batch": self.batch}
        facts |= {"seq": question.seq, "dtype": question.dtype, "memory": question.memory, "shapes": shapes}
        facts["rows"] = [self._facts(question, flops, number, row) for number, row in enumerate(rows, 1)]
        show(sweep_lines(facts))
        if self.html:
            write_text(self.html, sweep_page(facts))
            say(f"Wrote {self.html}. Open it in a browser.")
        if (number := self.opened or self.exported or 1) > len(rows):
            raise Error(f"There is no row {number}. Give one from 1 to {len(rows)}.")
        command, arguments = self._sequel, self._arguments(question, rows[number - 1])
        say(f"\nRow {number} is\n{shlex.join(['spmd', command.name, *arguments, *(self.more or ())])}\n")
        if self.opened or self.exported:
            with command.make_context(command.name, [*arguments, *(self.more or ())], self.context.parent) as context:
                command.invoke(context)
        else:
            show([Aside(MORE)])
        if json:
            say_json(facts)

    def _refuse_mistakes(self) -> None:
        if self.opened and self.exported:
            raise Error("--open and --export each take the options after --. Give one of them.")
        if self.more and not (self.opened or self.exported):
            raise Error(f"{self.more[0]!r} is one argument too many. What follows -- is for --open or --export.")
        if self.exported and not any(word.partition("=")[0] in ("--to", "--for") for word in self.more or ()):
            raise Error(f"Say which framework to export to, as in --export {self.exported} -- --to torch.")
        if (number := self.opened or self.exported or 0) > self.top:
            raise Error(f"There is no row {number} among the top {self.top}. Raise --top.")
        self._refuse_clashes()

    def _refuse_clashes(self) -> None:
        """Among the sweep's own files and those of the command that follows it."""
        written, requests = {"--html": self.html}, [Request(self.model, cluster=self.cluster)]
        if self.more:
            asked = parse(self._sequel, [self.model, *self.more]).params
            written |= {f"--{name} after --": asked.get(name) for name in ("save", "html", "trace", "out")}
            requests.append(Request.of(asked))
            if asked.get("against"):
                requests.append(other_request(requests[-1], asked["against"], self._sequel))
        for option, path in written.items():
            if path:
                require_writable(path, option)
        if any(written.values()):
            refuse_clashes(written, [path for request in requests for path in request.inputs()])

    @property
    def _sequel(self) -> Any:
        """The command that is given a row."""
        name = "export" if self.exported else "plan"
        return group_of(name).commands[name]

    def _question(self) -> Question:
        goal = goal_of(False, self.memory, self.cluster, None)
        model = find_model(self.model, with_weights=False).for_length(self.seq).model
        dtype = self.dtype or ("bfloat16" if goal.cluster.device.favours_half else "float32")
        step = train_step(model, self.batch, self.seq, dtype, self.dropout)
        pinned = dict(zip((mesh := parse_mesh(self.mesh)).names, mesh.shape)) if self.mesh else {}
        memory = goal.memory or goal.cluster.memory
        return Question(step.model, self.gpus, goal.cluster, self.batch, step.seq, dtype, memory, step.dropout, pinned)

    def _arguments(self, question: Question, row: Row) -> list[str]:
        """Those with which `spmd plan` makes the row's plan."""
        layout = row.layout
        flags = {
            "mesh": layout.mesh,
            "strategy": layout.strategy,
            "batch": self.batch,
            "seq": question.seq,
            "accumulate": layout.micro_batches,
            "interleave": layout.interleave > 1 and layout.interleave,
            "recompute": layout.recompute != "none" and layout.recompute,
            "cluster": self.cluster,
            "memory": self.memory,
            "dtype": self.dtype,
            "dropout": self.dropout is not None and str(self.dropout),
        }
        return [self.model, *(word for flag, value in flags.items() if value for word in (f"--{flag}", str(value)))]

    def _facts(self, question: Question, flops: float, number: int, row: Row) -> dict[str, Any]:
        (layout, costs), cluster = row, question.cluster
        sustained = cluster.device.flops_16bit / (cluster.peak_flops or cluster.device.flops_16bit)
        peak = cluster.device.rate(dtype_named(question.dtype).itemsize) / sustained
        return {
            "row": number,
            "mesh": str(layout.mesh),
            **layout.sizes._asdict(),
            "strategy": layout.strategy,
            "micro_batches": layout.micro_batches,
            "micro_batch_size": layout.rows(self.batch),
            "interleave": layout.interleave,
            "recompute": layout.recompute,
            **costs._asdict(),
            "tokens_per_s": self.batch * question.seq / costs.step_s,
            "mfu": flops / costs.step_s / self.gpus / peak,
            "command": shlex.join(["spmd", "plan", *self._arguments(question, row)]),
        }


@contextmanager
def _progress() -> Iterator[Callable[[int, int, Row | None], None]]:
    """A bar in a terminal, which goes when it is done; nothing in a pipe."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    columns = "shape", MofNCompleteColumn(), BarColumn(20), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=None)

        def report(done: int, total: int, best: Row | None) -> None:
            news = f"best {time_text(best.costs.step_s)}: {best.layout.mesh}" if best else ""
            bar.update(task, completed=done, total=total, description=news)

        yield report
