"""`spmd sweep`: its options."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from spmd.cli import options


def _row(flag: str, help: str) -> Any:
    return typer.Option(flag, min=1, metavar="ROW", help=help)


def sweep(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model: a name, a folder or a config.json; or FILE.py:NAME.")],
    gpus: Annotated[int, typer.Option(min=1, max=2**20, metavar="N", help="How many ranks there are.")],
    batch: Annotated[int | None, typer.Option(min=1, max=2**24, help="A model's sequences per step.")] = None,
    seq: options.Seq = None,
    arg: options.Args = None,
    layout: options.Layouts = None,
    cluster: options.Cluster = "h100",
    memory: options.Memory = None,
    dtype: options.PlanDtype = None,
    grad_dtype: options.GradDtype = None,
    dropout: options.Dropout = None,
    freeze: options.Freeze = None,
    lora: options.Lora = 0,
    lora_alpha: options.LoraAlpha = None,
    lora_targets: options.LoraTargets = None,
    mesh: Annotated[str | None, typer.Option(metavar="AXES", help="Sizes to keep, such as tp=8,pp=16.")] = None,
    top: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many rows to list.")] = 30,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a plot of time against memory.", readable=False)
    ] = None,
    plans: Annotated[int, typer.Option(min=0, max=1000, metavar="N", help="The rows whose plans that page holds.")] = 3,
    opened: Annotated[int | None, _row("--open", "Show this row with spmd plan.")] = None,
    exported: Annotated[int | None, _row("--export", "Give this row to spmd export.")] = None,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[-- OPTIONS]", help="For the command of --open or --export.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Rank the ways to run a model, a function or a module on a cluster."""
    values = dict(locals())
    from spmd.cli.sweep_job import Job

    Job(**{name: value for name, value in values.items() if name != "json"}).run(json)
