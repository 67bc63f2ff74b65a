"""`spmd plan`."""

from __future__ import annotations

from typing import Annotated

import typer

from spmd.cli import options
from spmd.cli.output import say, say_json
from spmd.errors import Error

# A plan with more steps than this is summarised unless all of it is asked for.
SHORT_PLAN = 40


def plan(
    target: Annotated[str, typer.Argument(help="FILE.py:FUNCTION, or a model: a name, a folder or a config.json.")],
    mesh: options.Mesh,
    arg: options.Args = None,
    layout: options.Layouts = None,
    out_layout: options.OutLayouts = None,
    strict: options.Strict = False,
    strategy: options.Strategy = None,
    batch: options.Batch = 4,
    seq: options.Seq = None,
    dtype: options.Dtype = "float32",
    dropout: options.Dropout = 0.0,
    ops: Annotated[bool, typer.Option("--ops", help="Show every op, however long the plan.")] = False,
    json: options.Json = False,
) -> None:
    """Show the layouts and collectives of a function or a training step."""
    from spmd.cli import targets
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.report.summary import as_json, summary
    from spmd.train.sources import find_model
    from spmd.train.strategies import parallelism

    grid = parse_mesh(mesh)
    if targets.is_function(target):
        if strategy:
            raise Error("--strategy is for models. Give a function's layouts with --layout NAME=LAYOUT.")
        made, _ = targets.plan_function(target, grid, arg, layout, out_layout, strict)
    elif arg or layout or out_layout:
        raise Error("--arg, --layout and --out-layout are for functions. Give a model's layouts with --strategy.")
    else:
        parallel = parallelism(strategy, grid)
        model = find_model(target, with_weights=False).model
        made = targets.train_step(model, batch, seq, dtype, dropout=dropout).plan(parallel)
    program = made._shown.program
    say(str(made) if ops or len(program.steps) <= SHORT_PLAN else made._report(summary))
    if json:
        say_json(as_json(program))
