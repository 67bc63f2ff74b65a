"""A run of `spmd sweep`: the question, the progress bar, the reports, and the row that is opened."""

from __future__ import annotations

import itertools
import math
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spmd.api.choosing import DoesNotFit, goal_of, no_collection
from spmd.cli.output import say, say_json, show
from spmd.cli.parsing import group_of, parse
from spmd.cli.request import Request, other_request
from spmd.cli.targets import axes_for, is_function
from spmd.destinations import refuse_clashes, require_writable
from spmd.errors import Error
from spmd.files import write_text
from spmd.mesh.cluster import Cluster
from spmd.mesh.process_mesh import ProcessMesh, parse_mesh
from spmd.mesh.reductions import dtype_named
from spmd.report.sweep import sweep_lines, sweep_page
from spmd.report.text import Aside, time_text
from spmd.report.view import View
from spmd.train.sweep.layouts import AXES, Question, divisors
from spmd.train.sweep.ranking import Row, ranked
from spmd.train.sweep.samples import Costs

MORE = "More: --open ROW, --export ROW -- --to torch, --mesh tp=8, --html FILE"
PASSED_ON = (
    "arg",
    "layout",
    "cluster",
    "memory",
    "dtype",
    "grad_dtype",
    "dropout",
    "freeze",
    "lora_alpha",
    "lora_targets",
)
Report = Callable[[int, int, Row | None], None]


@dataclass(frozen=True)
class Job:
    """Each field is the parameter of the command that has its name."""

    context: Any
    model: str
    gpus: int
    batch: int | None
    seq: int | None
    arg: list[str] | None
    layout: list[str] | None
    cluster: str
    memory: str | None
    dtype: str | None
    grad_dtype: str | None
    dropout: float | None
    freeze: list[str] | None
    lora: int
    lora_alpha: float | None
    lora_targets: list[str] | None
    mesh: str | None
    top: int
    html: Path | None
    plans: int
    opened: int | None
    exported: int | None
    more: list[str] | None

    def run(self, json: bool) -> None:
        self._refuse_mistakes()
        goal = goal_of(False, self.memory, self.cluster, None)
        cluster, memory = goal.cluster.for_job(self.gpus), goal.memory or goal.cluster.memory
        with _progress() as report, no_collection():
            found = (self._of_function if is_function(self.model) else self._of_model)(cluster, memory, report)
        facts = {"model": self.model, "gpus": self.gpus, "cluster": cluster.name, "memory": memory} | found
        rows = facts["rows"] = [
            {"row": number, **row, "headroom_bytes": memory and memory - row["peak_bytes"]}
            for number, row in enumerate(found["rows"], 1)
        ]
        show(sweep_lines(facts))
        if self.html:
            write_text(self.html, sweep_page(facts, [_view_of(row["command"]) for row in rows[: self.plans]]))
            say(f"Wrote {self.html}. Open it in a browser.")
        if (number := self.opened or self.exported or 1) > len(rows):
            raise Error(f"There is no row {number}. Give one from 1 to {len(rows)}.")
        command, arguments = self._sequel, shlex.split(rows[number - 1]["command"])[2:]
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

    @property
    def _pinned(self) -> dict[str, int]:
        return dict(zip((mesh := parse_mesh(self.mesh)).names, mesh.shape)) if self.mesh else {}

    @property
    def _request(self) -> Request:
        """What all rows have in common."""
        return Request(self.model).but({name: x for name, x in vars(self).items() if x is not None and name != "mesh"})

    def _command(self, **flags: Any) -> str:
        """The `spmd plan` that makes a row's plan."""
        flags |= {name: getattr(self, name) for name in PASSED_ON} | {"lora": self.lora or None}
        words = ["spmd", "plan", self.model]
        for name, value in ((name, x) for name, x in flags.items() if x is not None and x is not False):
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [f"--{name.replace('_', '-')}", *[str(each)] * (each is not True)]
        return shlex.join(words)

    def _of_model(self, cluster: Cluster, memory: int | None, report: Report) -> dict[str, Any]:
        if not self.batch or self.arg or self.layout:
            raise Error("A model's sweep takes --batch, the sequences in a step. --arg and --layout are for functions.")
        step, _ = self._request.training(ProcessMesh(dp=1))
        rows, shapes, flops = ranked(Question(step, self.gpus, cluster, memory, self._pinned), self.top, report)
        rate = cluster.device.rate(1 if step.fp8 else dtype_named(step.dtype).itemsize)
        peak = cluster.peaks.flops_8bit if step.fp8 else 0
        peak = peak or rate * (cluster.peaks.flops_16bit / cluster.device.flops_16bit or 1)
        found = [
            {
                "mesh": str(layout.mesh),
                **{axis: getattr(layout.sizes, axis) for axis in (*AXES, "ep")},
                "strategy": layout.strategy,
                "micro_batches": layout.micro_batches,
                "micro_batch_size": layout.rows(step.batch),
                "interleave": layout.interleave,
                "recompute": layout.recompute,
                **costs._asdict(),
                "tokens_per_s": step.batch * step.seq / costs.step_s,
                "mfu": flops / costs.step_s / self.gpus / peak,
                "command": self._command(
                    mesh=layout.mesh,
                    strategy=layout.strategy,
                    batch=step.batch,
                    seq=step.seq,
                    accumulate=layout.micro_batches,
                    interleave=layout.interleave > 1 and layout.interleave,
                    recompute=layout.recompute != "none" and layout.recompute,
                ),
            }
            for layout, costs in rows
        ]
        return {
            "batch": step.batch,
            "seq": step.seq,
            "dtype": self.dtype or step.dtype,
            "shapes": shapes,
            "rows": found,
        }

    def _of_function(self, cluster: Cluster, memory: int | None, report: Report) -> dict[str, Any]:
        """Each mesh is searched. Its axes are those that the given layouts name, or else any two."""
        if self.batch:
            raise Error("--batch is for models. For a function, give shapes, as in --arg x=8,16.")
        named, rows, refusal = [*dict.fromkeys([*axes_for(self.model, self.layout), *self._pinned])], [], None
        axes = (
            named
            + [axis for axis in ("x", "y") if axis not in named][: 2 - len(named) if named == [*self._pinned] else 0]
        )
        options = ([self._pinned[axis]] if axis in self._pinned else divisors(self.gpus) for axis in axes)
        shapes = [
            x
            for x in itertools.product(*options)
            if math.prod(x) == self.gpus and (named or x[0] < self.gpus or x[0] == 1)
        ]
        for done, shape in enumerate(shapes, 1):
            mesh = str(ProcessMesh(**dict(zip(axes, shape))))
            try:
                plan = replace(self._request, mesh=mesh, auto=True).plan()
                costs = Costs(plan.step_s, plan.peak_bytes, 0.0, plan._shown.timeline.exposed)
                rows.append({"mesh": mesh, **costs._asdict(), "command": self._command(mesh=mesh, auto=True)})
            except DoesNotFit as error:
                refusal = error
            report(done, len(shapes), None)
        if not rows:
            raise refusal or Error(
                f"No mesh of {', '.join(axes)} with these sizes has {self.gpus} ranks. Change --mesh."
            )
        return {"shapes": len(shapes), "rows": sorted(rows, key=lambda row: row["step_s"])[: self.top]}


def _view_of(command: str) -> View:
    request = Request.of(parse(group_of("plan").commands["plan"], shlex.split(command)[2:]).params)
    return request.shown(request.plan())


@contextmanager
def _progress() -> Iterator[Report]:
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
