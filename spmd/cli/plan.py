"""`spmd plan`."""

from __future__ import annotations

from typing import Annotated

import typer

from spmd.cli import options, search_options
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
    dtype: search_options.Dtype = None,
    dropout: options.Dropout = 0.0,
    fuse: options.Fuse = True,
    auto: search_options.Auto = False,
    memory: search_options.Memory = None,
    cluster: search_options.Cluster = None,
    time_limit: search_options.TimeLimit = None,
    ops: Annotated[bool, typer.Option("--ops", help="Show every op, however long the plan.")] = False,
    json: options.Json = False,
) -> None:
    """Show the layouts and collectives of a function or a training step."""
    from spmd.cli import targets
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.mesh.profiles import find_cluster
    from spmd.report.figures import figures, figures_json
    from spmd.report.summary import as_json, summary
    from spmd.train.sources import find_model
    from spmd.train.strategies import parallelism

    grid, planning = parse_mesh(mesh), search_options.planning(auto, memory, cluster, time_limit)
    if targets.is_function(target):
        if strategy:
            raise Error("--strategy is for models. Give a function's layouts with --layout NAME=LAYOUT.")
        made, _ = targets.plan_function(target, grid, arg, layout, out_layout, strict, fuse=fuse, **planning)
    elif arg or layout or out_layout:
        raise Error("--arg, --layout and --out-layout are for functions. Give a model's layouts with --strategy.")
    else:
        planning["auto"] = auto or strategy == "auto"
        parallel = parallelism(strategy or ("auto" if auto else None), grid)
        model = find_model(target, with_weights=False).model
        dtype = dtype or ("bfloat16" if find_cluster(cluster).device.favours_half else "float32")
        made = targets.train_step(model, batch, seq, dtype, dropout=dropout).plan(parallel, fuse=fuse, **planning)
    program = made._shown.program
    say(str(made) if ops or len(program.steps) <= SHORT_PLAN else made._report(summary))
    say("\n".join(["", *figures(made._shown.chosen, made._shown.timeline)]))
    if json:
        say_json(figures_json(made._shown.chosen, made._shown.timeline) | as_json(program))
