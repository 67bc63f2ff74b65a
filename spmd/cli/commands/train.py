"""`spmd train`: its options."""

from __future__ import annotations

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import typer

from spmd.cli import options
from spmd.cli.output import become_ranks, progress, say, say_json, show
from spmd.errors import Error
from spmd.launch.environment import TIMEOUT, wait_limit
from spmd.train.defaults import Settings


def _count(help: str, least: int = 0) -> Any:
    return typer.Option(min=least, max=10**12, metavar="N", help=help)


def _path(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, readable=False)


def _globs(help: str) -> Any:
    return typer.Option(metavar="GLOB", help=f"{help} It may be repeated.")


def train(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a folder, a config.json, or demo.")],
    data: Annotated[
        list[Path] | None, _path("PATH", "A file, folder or glob of text, JSON, CSV or Parquet. It may be repeated.")
    ] = None,
    text_key: Annotated[
        str, typer.Option(metavar="KEY", help="The column that has a record's text.")
    ] = Settings.text_key,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="Of the data, if it is not UTF-8.")] = Settings.encoding,
    mesh: options.OptionalMesh = None,
    strategy: options.Strategy = None,
    auto: options.Auto = False,
    memory: options.Memory = None,
    cluster: options.Cluster = None,
    time_limit: options.TimeLimit = None,
    steps: Annotated[int, _count("Steps in all, with those before --resume.", 1)] = 20,
    batch: options.Batch = Settings.batch,
    seq: options.Seq = None,
    accumulate: options.Accumulate = Settings.accumulate,
    interleave: options.Interleave = 1,
    stage_layers: options.StageLayers = None,
    recompute: options.Recompute = Settings.recompute,
    dtype: options.Dtype = Settings.dtype,
    dropout: options.Dropout = Settings.dropout,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="For weights, data and dropout.")
    ] = Settings.seed,
    lr: Annotated[float, typer.Option(help="AdamW's learning rate, at its peak.")] = Settings.lr,
    warmup: Annotated[int, _count("Raise the rate to --lr over this many steps.")] = Settings.warmup,
    decay_steps: Annotated[int, _count("Lower the rate along a cosine that ends at this step.")] = Settings.decay_steps,
    final_lr: Annotated[float, typer.Option(help="Where that cosine ends.")] = Settings.final_lr,
    beta1: Annotated[float, typer.Option(help="The decay of AdamW's first moments.")] = Settings.beta1,
    beta2: Annotated[float, typer.Option(help="That of its second moments.")] = Settings.beta2,
    epsilon: Annotated[float, typer.Option(help="Added to their root.")] = Settings.epsilon,
    weight_decay: Annotated[float, typer.Option(help="Decoupled from the gradient.")] = Settings.weight_decay,
    clip: Annotated[
        float, typer.Option(help="The largest global gradient norm; 0 turns clipping off.")
    ] = Settings.clip,
    no_decay: Annotated[list[str] | None, _globs("Parameters without weight decay, such as '*.bias'.")] = None,
    freeze: Annotated[list[str] | None, _globs("Parameters that are not trained.")] = None,
    lora: options.Lora = Settings.lora,
    lora_alpha: options.LoraAlpha = None,
    lora_targets: options.LoraTargets = None,
    eval_data: Annotated[
        list[Path] | None, _path("PATH", "Report the loss on this data at the end. It may be repeated.")
    ] = None,
    eval_every: Annotated[int, _count("Also report it every N steps.")] = 0,
    log: Annotated[Path | None, _path("FILE", "Append each step's metrics to this JSONL file.")] = None,
    save: Annotated[Path | None, _path("DIR", "Add a checkpoint to this folder at the end.")] = None,
    save_every: Annotated[int, _count("Also save every N steps.")] = 0,
    keep: Annotated[int, _count("Keep only the newest N checkpoints; 0 keeps all.")] = 0,
    resume: Annotated[Path | None, _path("DIR", "Go on from this folder's newest whole checkpoint.")] = None,
    export: Annotated[Path | None, _path("DIR", "Write the trained model here, as a Hugging Face folder.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="With --lora, export a whole model and no adapter.")] = False,
    prompt: Annotated[str | None, typer.Option(help="The start of the sample; by default that of the data.")] = None,
    sample_tokens: Annotated[int, _count("Tokens to generate at the end; 0 for none.")] = 16,
    check: Annotated[bool, typer.Option("--check", help="Compare every step with one process.")] = False,
    debug_nans: Annotated[bool, typer.Option("--debug-nans", help="Name the op that first makes a NaN.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Show where a step's time goes.")] = False,
    trace: Annotated[Path | None, _path("FILE", "Write the last step's timeline as Chrome trace JSON.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="End the job if a rank waits this long; 600 by default."),
    ] = None,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="With cuda, each rank takes one GPU.")] = "cpu",
    backend: Annotated[
        Literal["native", "torch"] | None,
        typer.Option(help="Whose kernels and collectives run: by default spmd's on a CPU, and PyTorch's on a GPU."),
    ] = None,
    fuse: options.Fuse = True,
    virtual: options.Virtual = False,
    json: options.Json = False,
) -> None:
    """Train a language model on text or conversations, on MPI ranks."""
    values = dict(locals())
    from dataclasses import fields

    from spmd.api.nans import DEBUG_NANS, is_debugging_nans
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.train.data.records import data_files
    from spmd.train.data.tokens import DEMO_TEXT
    from spmd.train.run.job import Job
    from spmd.train.run.start import run
    from spmd.train.strategies import AUTO, parallelism

    if not data and model != "demo":
        raise Error("Training needs a text. Give --data FILE.")
    if (strategy or auto) and mesh is None:
        raise Error(f"{'--auto' if auto else '--strategy'} needs a mesh to work on. Add one, such as --mesh tp=2.")
    if device == "cuda" and backend == "native":
        raise Error("spmd's own kernels run on CPUs only. Leave --backend out.")
    parallel = parallelism(strategy or (AUTO if auto else None), parse_mesh(mesh or "dp=1"), interleave, stage_layers)

    def is_given(name: str) -> bool:
        return (source := context.get_parameter_source(name)) is not None and source.name == "COMMANDLINE"

    values |= {
        "data": data_files(data or [DEMO_TEXT], "--data"),
        "eval_data": data_files(eval_data or [], "--eval-data"),
        "parallel": parallel,
        "device": device if device == "cuda" or backend == "torch" else None,
        "debug_nans": debug_nans or is_debugging_nans(),
        "given": {x.name: values[x.name] for x in fields(Settings) if is_given(x.name)},
        "planning": options.planning(auto or parallel.auto, memory, cluster, time_limit) | {"fuse": fuse},
    }
    if timeout is not None:
        os.environ[TIMEOUT] = str(timeout)
    wait_limit()
    if debug_nans:
        os.environ[DEBUG_NANS] = "1"
    values["reporter"] = SimpleNamespace(say=say, show=show, progress=progress)
    report = run(
        Job(**{x.name: values[x.name] for x in fields(Job)}), lambda: become_ranks(parallel.mesh.size, virtual)
    )
    stop_signal = report.pop("stopped_by")
    if json:
        say_json(report | {"stopped": bool(stop_signal)})
    if stop_signal:
        raise typer.Exit(128 + stop_signal)
    raise typer.Exit(1 if report["check"] and not report["check"]["ok"] else 0)
