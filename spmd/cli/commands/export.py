"""`spmd export`."""

from __future__ import annotations

import importlib
import json as serial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spmd.cli import options
from spmd.cli.output import say, say_json, show
from spmd.errors import Error, suggest

if TYPE_CHECKING:
    from spmd.cli.request import Request

# Each is a module of spmd.train.frameworks.
TRAINERS = ("megatron", "torchtitan")
# The options that no trainer is given, and what to do in their place.
NOT_FOR_TRAINERS = {
    "--auto": "Name a --strategy, or export a row of spmd sweep",
    "--for": "Name a --strategy, or export a row of spmd sweep",
    "--arg": "Give --batch and --seq",
    "--layout": "Name a --strategy",
    "--out-layout": "Name a --strategy",
    "--freeze": "Leave it out, and freeze the parameters in the trainer's own code",
    "--no-fuse": "Leave it out, for a trainer has its own kernels",
}


def export(
    target: Annotated[
        str, typer.Argument(help="FILE.py:FUNCTION, a saved plan, or a model: a name, a folder or a config.json.")
    ],
    to: Annotated[
        str | None, typer.Option(metavar="FRAMEWORK", help="torch, jax, paddle, megatron or torchtitan.")
    ] = None,
    within: options.For = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the export here.", readable=False)] = None,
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
    json: options.Json = False,
) -> None:
    """Give a plan to PyTorch, JAX, PaddlePaddle, Megatron-LM or torchtitan."""
    values: dict[str, Any] = dict(locals())
    from spmd.cli.request import Request
    from spmd.destinations import refuse_clashes, require_writable
    from spmd.export.layouts import exported, listing
    from spmd.files import write_text
    from spmd.mesh.dialects import DIALECTS, dialect_named

    known = (*DIALECTS, *TRAINERS)
    if not (framework := to or within):
        raise Error(f"Say which framework to export to: --to {' or '.join(known)}.")
    if framework not in known:
        raise Error(f"{framework!r} is no framework that spmd exports to. {suggest(framework, known)}")
    if lora:
        raise Error("An export has the layouts of a model's own parameters, and no adapters. Leave --lora out.")
    if within and framework not in TRAINERS:
        dialect_named(within)
    request = Request.of(values | {"auto": within or auto})
    if out:
        require_writable(out, "--out")
        refuse_clashes({"--out": out}, request.inputs())
    if framework in TRAINERS:
        content = _for_trainer(request, framework, within)
        say(content["text"].rstrip())
        if out:
            write_text(out, content["text"])
            say(f"Wrote {out}.")
        if json:
            say_json(content)
        return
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


def _for_trainer(request: Request, name: str, within: str | None) -> dict[str, Any]:
    """Nothing is planned, so this is quick for a model of any size."""
    from spmd.api.saving import is_saved_plan
    from spmd.cli.targets import is_function
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.mesh.profiles import find_cluster
    from spmd.train.frameworks.architecture import architecture_of
    from spmd.train.frameworks.job import Job
    from spmd.train.hub.sources import find_model
    from spmd.train.strategies import AUTO

    trainer = importlib.import_module(f"spmd.train.frameworks.{name}")
    if is_function(request.target) or is_saved_plan(request.target):
        kind = "function" if is_function(request.target) else "saved plan"
        raise Error(f"{trainer.NAME} cannot take a {kind}. Give a model with its --strategy, or use --to torch.")
    if request.mesh is None:
        raise Error(f"Exporting {request.target} needs a mesh. Add one, as in --mesh dp=2,tp=2.")
    mesh = parse_mesh(request.mesh)
    is_auto = request.auto is True or AUTO in (request.strategy or "").lower()
    given = vars(request) | {"auto": is_auto, "for": within, "no_fuse": not request.fuse}
    for flag, way_out in NOT_FOR_TRAINERS.items():
        if given[flag[2:].replace("-", "_")]:
            raise Error(f"{trainer.NAME} cannot take {flag}. {way_out}.")
    step, parallel = request.training(mesh)
    model = architecture_of(step.model, find_model(request.target, with_weights=False).config, step.seq)
    job = Job(trainer.NAME, model, step.under(parallel), parallel, find_cluster(request.cluster).for_job(mesh.size))
    job.refuse_uneven()
    return job.described(trainer.RELEASE, trainer.exported(job))
