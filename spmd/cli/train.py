"""`spmd train`."""

from __future__ import annotations

import math
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spmd.cli import options
from spmd.cli.check import failed, passed
from spmd.cli.output import become_ranks, ranks_text, say, say_json
from spmd.cli.progress import progress
from spmd.errors import CheckError, Error

if TYPE_CHECKING:
    from spmd.train.data import Batches
    from spmd.train.trainer import Trainer


def train(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a folder, a config.json, or demo.")],
    data: Annotated[Path | None, typer.Option(help="A text file. The demo model brings its own.")] = None,
    mesh: Annotated[str | None, typer.Option(metavar="AXES", help="The process mesh, such as dp=2,tp=4.")] = None,
    strategy: options.Strategy = None,
    steps: Annotated[int, typer.Option(min=1)] = 20,
    batch: options.Batch = 4,
    seq: options.Seq = None,
    lr: Annotated[float, typer.Option(help="AdamW's learning rate.")] = 1e-4,
    weight_decay: float = 0.01,
    clip: Annotated[float, typer.Option(help="The largest global gradient norm; 0 turns clipping off.")] = 1.0,
    dropout: options.Dropout = 0.0,
    dtype: options.Dtype = "float32",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For weights, data order and dropout.")] = 0,
    check: Annotated[bool, typer.Option("--check", help="Compare every step with one process.")] = False,
    virtual: options.Virtual = False,
    json: options.Json = False,
) -> None:
    """Train a language model on a text file, starting mpirun if need be."""
    from spmd.cli.targets import train_step
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.mesh.reductions import accumulator, dtype_named
    from spmd.train.data import DEMO_TEXT, Batches, read_tokens
    from spmd.train.optimizer import AdamW
    from spmd.train.sources import find_model
    from spmd.train.strategies import parallelism
    from spmd.train.trainer import Trainer
    from spmd.train.weights import file_reader, random_reader

    if data is None and model != "demo":
        raise Error("Training needs a text. Give --data FILE.")
    if data is not None and not data.is_file():
        raise Error(f"There is no file {data}. Give --data a text file.")
    if strategy and mesh is None:
        raise Error("--strategy needs a mesh to work on. Add one, such as --mesh tp=2.")
    parallel, optimizer = (
        parallelism(strategy, parse_mesh(mesh or "dp=1")),
        AdamW(lr, weight_decay=weight_decay, clip=clip),
    )
    # Fetched before the ranks start, so that they find it on disk.
    source = find_model(model, with_weights=True)
    step = train_step(
        source.model, batch, seq, dtype, optimizer=optimizer, dropout=dropout, seed=seed, keep_grads=check
    )
    become_ranks(parallel.mesh.size, virtual)

    batches = Batches(read_tokens(data or DEMO_TEXT, source.tokenizer, source.model.vocab), batch, step.seq, seed)
    if source.weights:
        trainer = Trainer(step, parallel, file_reader(source.model, source.weights, accumulator(dtype_named(dtype))))
    else:
        trainer = Trainer(step, parallel, random_reader(source.model, seed, accumulator(dtype_named(dtype))))
    size = sum(math.prod(weight.shape) for weight in source.model.weights().values())
    say(
        f"Training {model} ({size:,} parameters{'' if source.weights else ', random'}) "
        f"on {len(batches.tokens):,} {'tokens' if source.tokenizer else 'bytes'}"
    )
    say(f"with {ranks_text(parallel.mesh.size)}: mesh {parallel.mesh}, strategy {parallel}.")
    report = _run(trainer, batches, steps, check)
    if json:
        say_json(
            report
            | {
                "mesh": str(parallel.mesh),
                "strategy": str(parallel),
                "bytes_received": trainer.plan.bytes_received,
            }
        )
    raise typer.Exit(1 if check and not report["check"]["ok"] else 0)


def _run(trainer: Trainer, batches: Batches, steps: int, check: bool) -> dict[str, Any]:
    metrics, seconds, errors, verdict = [], [], [], None
    tokens = batches.batch * batches.seq
    try:
        with progress(steps) as show:
            for number in range(steps):
                batch, before = batches[number], trainer.snapshot() if check else {}
                start = time.perf_counter()
                metrics.append(trainer.step(batch))
                seconds.append(time.perf_counter() - start)
                show(number + 1, metrics[-1].loss, tokens / seconds[-1])
                if check:
                    errors.append(trainer.check(before, batch))
    except CheckError as error:
        verdict = failed(error) | {"step": len(metrics)}
    else:
        if check:
            verdict = passed(max(errors), trainer.plan.mesh.size, "loss, gradients and updates")
    # The first step also binds kernels and touches new memory.
    typical = statistics.median(seconds[1:] or seconds)
    return {
        "losses": [step.loss for step in metrics],
        "grad_norms": [step.grad_norm for step in metrics],
        "step_ms": 1e3 * typical,
        "tokens_per_s": tokens / typical,
        "check": verdict,
    }
