"""`spmd export`."""

from __future__ import annotations

import json as serial
from pathlib import Path
from typing import Annotated, Any

import typer

from spmd.cli import options
from spmd.cli.output import say, say_json, show
from spmd.errors import Error


def export(
    target: Annotated[
        str, typer.Argument(help="FILE.py:FUNCTION, a saved plan, or a model: a name, a folder or a config.json.")
    ],
    to: Annotated[str | None, typer.Option(metavar="FRAMEWORK", help="torch, jax or paddle.")] = None,
    within: options.For = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the JSON here.", readable=False)] = None,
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
    dropout: options.Dropout = None,
    freeze: options.Freeze = None,
    fuse: options.Fuse = True,
    auto: options.Auto = False,
    memory: options.Memory = None,
    cluster: options.Cluster = None,
    time_limit: options.TimeLimit = None,
    json: options.Json = False,
) -> None:
    """Give a plan's layouts to PyTorch, JAX or PaddlePaddle."""
    values: dict[str, Any] = dict(locals())
    from spmd.cli.request import Request
    from spmd.destinations import refuse_clashes, require_writable
    from spmd.export.layouts import exported, listing
    from spmd.files import write_text
    from spmd.mesh.dialects import DIALECTS, dialect_named

    if not (framework := to or within):
        raise Error(f"Say which framework to export to: --to {' or '.join(DIALECTS)}.")
    for name in filter(None, (to, within)):
        dialect_named(name)
    request = Request.of(values | {"auto": within or auto})
    if out:
        require_writable(out, "--out")
        refuse_clashes({"--out": out}, request.inputs())
    view = request.shown(request.plan())
    if view.sizes:
        raise Error(f"An export has fixed sizes, and {next(iter(view.sizes))} is a name. Give numbers in --arg.")
    content = exported(view.chosen.lowered, view.name, framework)
    show(listing(content))
    if out:
        write_text(out, serial.dumps(content) + "\n")
        say(f"Wrote {out}. Apply it with spmd.export.{framework}.Layouts.")
    if json:
        say_json(content)
