"""`spmd check`."""

from __future__ import annotations

from typing import Annotated

import typer

from spmd.cli import options
from spmd.cli.output import become_ranks, say, say_json
from spmd.errors import CheckError, Error


def check(
    target: Annotated[str, typer.Argument(help="FILE.py:FUNCTION")],
    mesh: options.Mesh,
    arg: options.Args = None,
    layout: options.Layouts = None,
    out_layout: options.OutLayouts = None,
    strict: options.Strict = False,
    fuse: options.Fuse = True,
    auto: options.Auto = False,
    memory: options.Memory = None,
    cluster: options.Cluster = None,
    time_limit: options.TimeLimit = None,
    seed: Annotated[int, typer.Option(min=0, help="For the random data of arguments given as shapes.")] = 0,
    virtual: options.Virtual = False,
    json: options.Json = False,
) -> None:
    """Run a function sharded, and compare it with one process."""
    from spmd.api.checking import failed, passed
    from spmd.api.saving import is_saved_plan
    from spmd.cli import targets
    from spmd.mesh.process_mesh import parse_mesh

    if is_saved_plan(target):
        raise Error(f"A saved plan holds no data. Check it in Python: spmd.load_plan({target!r}).check(*args).")
    if not targets.is_function(target):
        raise Error(f"spmd check takes FILE.py:FUNCTION. To check a model, run: spmd train {target} --check.")
    grid, planning = parse_mesh(mesh), options.planning(auto, memory, cluster, time_limit)
    become_ranks(grid.size, virtual)
    made, arguments = targets.plan_function(target, grid, arg, layout, out_layout, strict, fuse=fuse, **planning)
    try:
        with targets.users_code():
            verdict = passed(say, made.check(*targets.with_data(arguments, seed)), grid.size)
    except CheckError as error:
        verdict = failed(say, error)
    if json:
        say_json({**verdict, "ranks": grid.size, "bytes_received": made.bytes_received})
    raise typer.Exit(0 if verdict["ok"] else 1)
