"""A run of `spmd train` from its start to its end: the model, the data, the steps, the export and the sample."""

from __future__ import annotations

import gc
import math
import zlib
from dataclasses import replace
from typing import Any

from spmd.api.agreement import refuse_unequal_copies
from spmd.api.arrays import pick_transport
from spmd.api.host_memory import require_room
from spmd.cli.output import become_ranks, ranks_text, say
from spmd.cli.train_loop import Loop
from spmd.cli.train_options import Job
from spmd.cli.train_profile import Profiler
from spmd.errors import Error
from spmd.graph.tree import leaves
from spmd.launch.environment import launched_rank
from spmd.mesh.block import Array
from spmd.train import checkpoint_folder as folders
from spmd.train.checkpoint import Checkpoint, newest_whole
from spmd.train.data import Batches
from spmd.train.divergence import Divergence
from spmd.train.export import export
from spmd.train.inference import Evaluator, generate
from spmd.train.optimizer import State
from spmd.train.recipe import Recipe, resumed
from spmd.train.sources import ModelSource, find_model
from spmd.train.step import TrainStep
from spmd.train.together import Team
from spmd.train.tokenizer import Tokenizer
from spmd.train.tokens import Tokens
from spmd.train.trainer import Trainer
from spmd.train.weights import Reader, file_reader, random_reader

PROMPT_TOKENS = 8


def run(job: Job) -> dict[str, Any]:
    job.refuse_mistakes()
    mesh, recipe = job.parallel.mesh, Recipe(**job.given)
    # Fetched before the ranks start, so that they find it on disk.
    source = find_model(job.model, with_weights=True, with_companions=bool(job.export) and not launched_rank())
    if not job.resume:
        _refuse_too_large(recipe.step(source.model), 1 if launched_rank() is None else mesh.size)
    become_ranks(mesh.size, job.virtual)

    team = Team(mesh, pick_transport(mesh))
    checkpoint = newest_whole(job.resume, team) if job.resume else None
    if checkpoint:
        recipe = resumed(checkpoint.index.notes.get("recipe"), job.given, str(checkpoint.path))
    _agree_on_settings(job, recipe, checkpoint, team)
    step = recipe.step(source.model, keep_grads=job.check)
    recipe = replace(recipe, seq=step.seq)
    tokens, held_out = (
        Tokens(path, source.tokenizer, source.model.vocab, team, recipe.text_key, source.end_token) if path else None
        for path in (job.data, job.eval_data)
    )
    assert tokens is not None
    if held_out is not None and len(held_out) < 2:
        raise Error(f"{job.eval_data} is too short to predict a token of. Give --eval-data a longer text.")
    prompt = _prompt(job, source, tokens)
    state, report = _train(job, source, recipe, step, tokens, held_out, checkpoint, team)
    # The step's buffers go before the export and the sample need their own.
    gc.collect()
    if report["stopped_by"] or (report["check"] and not report["check"]["ok"]):
        return report
    if job.export:
        export(job.export, source, state, team)
        say(f"Exported the model to {job.export}.")
    if job.sample_tokens:
        new = generate(source.model, job.parallel, state["params"], prompt, job.sample_tokens, job.planning["fuse"])
        report["sample"] = Tokenizer(source.tokenizer).decode([*prompt.tolist(), *new])
        say(f"Sample: {report['sample']!r}")
    return report


def _train(
    job: Job,
    source: ModelSource,
    recipe: Recipe,
    step: TrainStep,
    tokens: Tokens,
    held_out: Tokens | None,
    checkpoint: Checkpoint | None,
    team: Team,
) -> tuple[State, dict[str, Any]]:
    model, parallel = source.model, job.parallel
    batches = Batches(tokens, step.batch, step.seq, step.seed)
    if checkpoint:
        _go_on_from(checkpoint, job, step, tokens.text_crc, team)
        read: Reader = checkpoint.read
    elif source.weights:
        read = file_reader(model, source.weights, step.master_dtype)
    else:
        read = random_reader(model, step.seed, step.master_dtype)
    trainer = Trainer(step, parallel, read, resumed=bool(checkpoint), **job.planning)
    refuse_unequal_copies(trainer.state["params"], team.mesh, team.transport, "Give every host the same weights.")
    size = sum(math.prod(weight.shape) for weight in model.weights().values())
    say(
        f"Training {job.model} ({size:,} parameters{'' if source.weights or checkpoint else ', random'}) "
        f"on {len(tokens):,} {'tokens' if source.tokenizer else 'bytes'}"
    )
    say(f"with {ranks_text(parallel.mesh.size)}: mesh {parallel.mesh}, strategy {parallel}.")
    evaluate = None
    if held_out is not None:
        shape = trainer.definition.batch_shape[-2], step.seq
        evaluate = Evaluator(model, parallel, trainer.state["params"], held_out, shape, job.planning["fuse"])
    divergence = Divergence(trainer, team, job.debug_nans)
    profiler = Profiler(trainer.plan) if job.profile or job.trace else None
    report = Loop(job, recipe, trainer, evaluate, team, tokens.text_crc, divergence, profiler).run(batches)
    if profiler and job.profile:
        report["profile"] = profiler.report()
    if profiler and job.trace:
        profiler.write_trace(job.trace, team)
    return trainer.state, report | {
        "mesh": str(parallel.mesh),
        "strategy": str(parallel),
        "bytes_received": trainer.plan.bytes_received,
        "predicted_step_s": trainer.plan.step_s,
        "peak_bytes": trainer.plan.peak_bytes,
        "sample": None,
    }


def _agree_on_settings(job: Job, recipe: Recipe, checkpoint: Checkpoint | None, team: Team) -> None:
    """A difference in one of these need not show in the plan."""
    settings = recipe, job.steps, job.save_every, job.eval_every, checkpoint and checkpoint.index.to_bytes()
    advice = "Give every rank the same options, and the same checkpoint."
    team.agree(f"settings with checksum {zlib.crc32(repr(settings).encode()):08x}", advice)


def _go_on_from(checkpoint: Checkpoint, job: Job, step: TrainStep, text_crc: int, team: Team) -> None:
    done, wanted = checkpoint.index.step, leaves(step.first_state)
    checkpoint.require(wanted)
    if extra := checkpoint.index.tensors.keys() - wanted.keys():
        raise Error(f"{checkpoint.path} has {min(extra)}, which {job.model} lacks. Name the model that was trained.")
    if done > job.steps:
        raise Error(f"{checkpoint.path} is past step {job.steps}. --steps is the total: give at least {done}.")
    for damage in checkpoint.skipped:
        say(f"Skipping a damaged checkpoint: {damage}")
    say(f"Resuming from {checkpoint.path}.")
    if checkpoint.index.notes.get("text_crc32", text_crc) != text_crc:
        say(f"{job.data} is not the text that it was trained on, and is read from batch {done + 1}.")
    if save := job.save:
        # Any later ones in this folder are damaged, and their names will be needed.
        team.once(lambda: folders.set_aside_after(save, done), f"Cannot write in {save}: {{}}. Give another folder.")


def _prompt(job: Job, source: ModelSource, tokens: Tokens) -> Array:
    if job.prompt is None:
        return tokens[:PROMPT_TOKENS]
    prompt = Tokenizer(source.tokenizer).encode(job.prompt.encode(errors="replace").decode())
    if not len(prompt) or prompt.max() >= source.model.vocab:
        raise Error("--prompt is empty, or has a token past the model's vocabulary. Give another.")
    return prompt


def _refuse_too_large(step: TrainStep, shares: int) -> None:
    """Only the state is counted, and as if evenly split, so no run that could fit is refused."""
    needed = sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves(step.first_state).values()) / shares
    require_room(needed, "The parameters and moments need")
