"""`spmd plan`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spmd.cli import options
from spmd.cli.output import say, say_json, show
from spmd.errors import Error
from spmd.launch.environment import launched_rank
from spmd.report.text import Aside

if TYPE_CHECKING:
    from spmd.api.planning import Plan
    from spmd.report.view import View

# A plan with no more steps than this is listed whole.
SHORT_PLAN = 16
MORE = "More: --why NUMBER|TENSOR, --ops, --rank N, --against PLAN, --html FILE"


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help, readable=False)


def plan(
    context: typer.Context,
    target: Annotated[
        str, typer.Argument(help="FILE.py:FUNCTION, a saved plan, or a model: a name, a folder or a config.json.")
    ],
    mesh: options.OptionalMesh = None,
    arg: options.Args = None,
    layout: options.Layouts = None,
    out_layout: options.OutLayouts = None,
    strict: options.Strict = False,
    strategy: options.Strategy = None,
    batch: options.Batch = 4,
    seq: options.Seq = None,
    accumulate: options.Accumulate = 0,
    interleave: options.Interleave = 1,
    stage_layers: options.StageLayers = None,
    recompute: options.Recompute = "none",
    dtype: options.PlanDtype = None,
    grad_dtype: options.GradDtype = None,
    dropout: options.Dropout = None,
    freeze: options.Freeze = None,
    lora: options.Lora = 0,
    lora_alpha: options.LoraAlpha = None,
    lora_targets: options.LoraTargets = None,
    fuse: options.Fuse = True,
    auto: options.Auto = False,
    memory: options.Memory = None,
    cluster: options.Cluster = None,
    time_limit: options.TimeLimit = None,
    ops: Annotated[bool, typer.Option("--ops", help="Show every op, and every collective with its reason.")] = False,
    rank: Annotated[int | None, typer.Option(metavar="N", help="Show this rank's blocks and steps.")] = None,
    why: Annotated[
        list[str] | None,
        typer.Option(metavar="WHAT", help="Explain a collective, by its number, or a tensor. It may be repeated."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="PLAN", help="Compare with a saved plan, a strategy, a mesh, or options in quotes."),
    ] = None,
    html: Annotated[Path | None, _file("Write a page to explore the plan in a browser.")] = None,
    trace: Annotated[Path | None, _file("Write the predicted timeline as a Chrome trace, for Perfetto.")] = None,
    save: Annotated[Path | None, _file("Write the plan as JSON, which loads without tracing or searching.")] = None,
    json: options.Json = False,
) -> None:
    """Show a plan: its cost, layouts and collectives, and why."""
    values = dict(locals())
    from spmd.cli.request import Request, other_request
    from spmd.destinations import refuse_clashes, require_writable
    from spmd.report.difference import difference, difference_json
    from spmd.report.summary import as_json
    from spmd.train.run.recipe import FP8

    files = {flag: path for flag, path in {"--save": save, "--html": html, "--trace": trace}.items() if path}
    request = Request.of(values)
    second = None if against is None else other_request(request, against, context.command)
    for flag, path in files.items():
        require_writable(path, flag)
    if files:
        refuse_clashes(files, [*request.inputs(), *(second.inputs() if second else ())])
    if save and dtype == FP8:
        raise Error("A saved plan can be run, and fp8 is only predicted. Save it with --dtype bfloat16.")
    made = request.plan()
    view = request.shown(made)
    if save and view.sizes:
        raise Error(f"A saved plan has fixed sizes, and {next(iter(view.sizes))} is a name. Give numbers in --arg.")
    parts, facts = _asked_for(view, ops, rank, why or [], json)
    if second:
        other = second.shown(second.plan())
        parts.append(difference(view, other, f"--against {shlex.quote(against or '')}"))
        facts["against"] = difference_json(view, other)
    for number, part in enumerate(parts or [_first_screen(view)]):
        show([""] * bool(number) + part)
    if not launched_rank():
        _write(made, files)
    if json:
        say_json(as_json(view) | facts)


def _write(made: Plan, files: dict[str, Path]) -> None:
    writers: dict[str, tuple[Callable[[Path], None], str]] = {
        "--save": (made.save, "Show it with spmd plan, or run it with spmd.load_plan."),
        "--html": (made.write_html, "Open it in a browser."),
        "--trace": (made.write_trace, "Open it in Perfetto."),
    }
    for flag, path in files.items():
        write, advice = writers[flag]
        write(path)
        say(f"Wrote {path}. {advice}")


def _first_screen(view: View) -> list[str]:
    from spmd.report.listing import listing
    from spmd.report.summary import summary

    return [*(listing if len(view.rows) <= SHORT_PLAN else summary)(view), "", Aside(MORE)]


def _asked_for(
    view: View, ops: bool, rank: int | None, why: list[str], json: bool
) -> tuple[list[list[str]], dict[str, Any]]:
    """The lines of each view that was asked for, and what they add to the JSON."""
    from spmd.report.listing import listing, program_of, steps_json
    from spmd.report.reasons import reason_for

    reasons = [reason_for(view, subject) for subject in why]
    parts = [listing(view)] if ops else []
    parts += [] if rank is None else [program_of(view, rank)]
    facts: dict[str, Any] = {"steps": steps_json(view, rank)} if parts and json else {}
    facts |= {"why": [reason.as_json() for reason in reasons]} if why else {}
    return parts + [reason.lines() for reason in reasons], facts
