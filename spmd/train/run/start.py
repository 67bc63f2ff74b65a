"""A run of `spmd train` from its start to its end: the model, the data, the steps, the export and the sample."""

from __future__ import annotations

import gc
import importlib.util
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from spmd.api.agreement import refuse_unequal_copies
from spmd.api.arrays import pick_communicator
from spmd.api.host_memory import require_room
from spmd.api.team import Team
from spmd.errors import Error
from spmd.graph.tree import leaves
from spmd.launch.environment import launched_rank, ranks_text
from spmd.mesh.block import Array
from spmd.train.checkpoints import folder as folders
from spmd.train.checkpoints.lock import FolderLock
from spmd.train.checkpoints.state import Checkpoint, newest_whole
from spmd.train.data.chat import template_of
from spmd.train.data.packing import Conversations, holds_conversations
from spmd.train.data.records import Reading
from spmd.train.data.tokenizer import Piece, Tokenizer
from spmd.train.data.tokenizer_files import is_unnamed
from spmd.train.data.tokens import Stored, Tokens
from spmd.train.hub.companions import companions
from spmd.train.hub.export import export, export_adapter
from spmd.train.hub.sources import ModelSource, find_model
from spmd.train.hub.weights import as_stored, start_reader
from spmd.train.inference import Evaluator, generate
from spmd.train.lora import Adapted
from spmd.train.optimizer import State
from spmd.train.run.job import Job
from spmd.train.run.loop import Loop
from spmd.train.run.profiler import Profiler
from spmd.train.run.recipe import Recipe, resumed
from spmd.train.run.resuming import FirstVersionTokenizer, are_equal, as_trained, first_version_end, notes_of
from spmd.train.step import TrainStep
from spmd.train.trainer import Divergence, Trainer


def run(job: Job, before_ranks: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """`before_ranks` is called once all that one process can refuse has been checked."""
    job.refuse_mistakes()
    mesh = job.parallel.mesh
    # Fetched before the ranks start, so that they find it on disk.
    source = find_model(job.model, with_weights=True)
    source.model.refuse_training(bool(job.export))
    if job.device:
        job = replace(job, planning=planning_for(job.device, job.planning))
    if not job.is_resumed and job.device != "cuda":
        source = source.for_length(job.given.get("seq"))
        _refuse_too_large(Recipe(**job.given).step(source.model), 1 if launched_rank() is None else mesh.size)
    before_ranks()

    team = Team(mesh, pick_communicator(mesh))
    with ExitStack() as locks:

        def hold(folder: Path) -> None:
            locks.callback(FolderLock(folder).release)

        for folder in filter(None, (job.save, job.export)):
            team.once(partial(hold, folder), f"Cannot lock {folder}: {{}}. Give a folder on a disk that has locks.")
        team.once(job.refuse_used_folders, "Cannot look into the folders to write in: {}.")
        return _run(job, source, team)


def _run(job: Job, source: ModelSource, team: Team) -> dict[str, Any]:
    recipe, tokenizer = Recipe(**job.given), Tokenizer(source.tokenizer)
    checkpoint = newest_whole(job.resume, team) if job.resume and team.once(lambda: job.is_resumed, "") else None
    if checkpoint:
        recipe = resumed(checkpoint.index.notes.get("recipe"), job.given, str(checkpoint.path))
    source = source.for_length(recipe.seq)
    if checkpoint:
        source = as_trained(source, tokenizer, checkpoint, job.model)
    elif source.weights:
        source = replace(source, model=as_stored(source.model, source.weights))
    notes = notes_of(source, tokenizer) if job.save or launched_rank() is not None else {}
    _agree_on_settings(job, recipe, notes, checkpoint, team)
    step = recipe.step(source.model, keep_grads=job.check)
    recipe = replace(recipe, seq=step.seq)
    _refuse_odd_export(job, source, recipe)
    reading = Reading(recipe.text_key, recipe.encoding or None)
    tokens = _data(job.data, source, tokenizer, reading, step.seq, team)
    held_out = _data(job.eval_data, source, tokenizer, reading, step.seq, team) if job.eval_data else None
    if held_out is not None and len(held_out) < 2:
        raise Error(f"{job.eval_data[0]} is too short to predict a token of. Give --eval-data a longer text.")
    tokens.require_batch(step.batch, step.seq)
    prompt, step = _prompt(job, source, tokenizer, tokens), replace(step, is_packed=tokens.packs)
    if checkpoint:
        _go_on_from(checkpoint, job, step, tokens.text_crc, team)
        if checkpoint.index.version == 1:
            _tell_of_first_version(checkpoint, job, source, reading, tokens, team)
    # Read now, since the folder may have changed by the end of a long run.
    along, left_out = companions(source.tokenizer) if job.export else ({}, [])
    for path in left_out:
        job.reporter.say(f"The export will leave out {path}, which does not parse as a {path.name}.")
    notes |= {"recipe": asdict(recipe), "text_crc32": tokens.text_crc}
    state, report = _train(job, source, recipe, step, tokens, held_out, checkpoint, notes, team)
    # The step's buffers go before the export and the sample need their own.
    gc.collect()
    failures, is_done = report.pop("failures"), report.pop("is_done")
    if is_done and job.export and isinstance(step.model, Adapted) and not job.merge:
        export_adapter(job.export, step.model, job.model, along, state, team)
        job.reporter.say(f"Exported the adapter to {job.export}.")
    elif is_done and job.export:
        export(job.export, replace(source, model=step.model), along, state, team)
        job.reporter.say(f"Exported the model to {job.export}.")
    if failures:
        raise failures[0]
    if is_done and job.sample_tokens:
        ends = source.end_tokens if isinstance(tokens, Conversations) else ()
        options = job.sample_tokens, job.planning["fuse"], job.device, ends
        new = generate(step.model, job.parallel, state["params"], prompt, *options)
        report["sample"] = tokenizer.decode([*prompt.tolist(), *new])
        job.reporter.say(f"Sample: {report['sample']!r}")
    return report


def _train(
    job: Job,
    source: ModelSource,
    recipe: Recipe,
    step: TrainStep,
    tokens: Stored[Any],
    held_out: Stored[Any] | None,
    checkpoint: Checkpoint | None,
    notes: Mapping[str, Any],
    team: Team,
) -> tuple[State, dict[str, Any]]:
    model, parallel = step.model, job.parallel
    read = checkpoint.read if checkpoint else start_reader(model, source.weights, step.seed, step.master_dtype)
    trainer = Trainer(step, parallel, read, resumed=bool(checkpoint), device=job.device, **job.planning)
    refuse_unequal_copies(trainer.state["params"], team.mesh, team.communicator, "Give every host the same weights.")
    size = sum(math.prod(weight.shape) for weight in source.model.weights().values())
    job.reporter.say(
        f"Training {job.model} ({size:,} parameters{'' if source.weights or checkpoint else ', random'}) "
        f"on {tokens}" + f" from {len(job.data):,} files" * (len(job.data) > 1)
    )
    job.reporter.say(f"with {ranks_text(parallel.mesh.size)}: mesh {parallel.mesh}, strategy {parallel}.")
    if isinstance(model, Adapted):
        trained = sum(math.prod(x.shape) for x in step.first_state["first"].values())
        job.reporter.say(f"Adapters of rank {model.rank} on {len(model.targets)} matrices have {trained:,} parameters.")
    for remark in (*tokens.remarks(), *(f"In --eval-data: {x}" for x in (held_out.remarks() if held_out else ()))):
        job.reporter.say(remark)
    if recipe.dropout is None and step.dropout:
        job.reporter.say(f"Dropout is the config's, at most {step.dropout:g}. --dropout gives another rate.")
    if source.asks_to_tie and not model.tied:
        job.reporter.say(
            "The config ties the head to the embedding, but the weights have a head of their own, which is used."
        )
    if source.tokenizer and is_unnamed(source.tokenizer):
        job.reporter.say(
            f"{source.tokenizer.path} is no BPE, so it is used as written. Transformers needs its tokenizer_class."
        )
    evaluate = None
    if held_out is not None:
        shape = trainer.definition.batch_shape[-2], step.seq
        evaluate = Evaluator(
            model, parallel, trainer.state["params"], held_out, shape, job.planning["fuse"], job.device
        )
    divergence = Divergence(trainer, team, job.debug_nans)
    profiler = Profiler(trainer.plan, job.reporter) if job.profile or job.trace else None
    report = Loop(job, recipe, trainer, evaluate, team, notes, divergence, profiler).run(tokens)
    if profiler and job.profile:
        report["profile"] = profiler.report()
    if profiler and job.trace:
        try:
            profiler.write_trace(job.trace, team)
        except Error as error:
            report["failures"].append(error)
    return trainer.state, report | {
        "mesh": str(parallel.mesh),
        "strategy": str(parallel),
        "bytes_received": trainer.plan.bytes_received,
        "predicted_step_s": trainer.plan.step_s,
        "peak_bytes": trainer.plan.peak_bytes,
        "sample": None,
    }


def _data(
    paths: Sequence[Path], source: ModelSource, tokenizer: Tokenizer, reading: Reading, seq: int, team: Team
) -> Stored[Any]:
    shared = paths, tokenizer, source.model.vocab, team, reading, source.end_token
    if not holds_conversations(paths[0], reading):
        return Tokens(*shared)
    return Conversations(*shared, template_of(source.tokenizer), seq, source.model.can_pack())


def _refuse_odd_export(job: Job, source: ModelSource, recipe: Recipe) -> None:
    if job.merge and not recipe.lora:
        raise Error("--merge adds adapters to their weights, and this run has none. Leave it out, or give --lora RANK.")
    if job.export and recipe.lora and not job.merge and not source.weights:
        raise Error(f"{job.model} starts from random weights, without which an adapter is of no use. Add --merge.")


def planning_for(device: str, planning: Mapping[str, Any]) -> dict[str, Any]:
    """Unless a cluster is named, the plan is for the device that it runs on."""
    if not importlib.util.find_spec("torch"):
        raise Error("The torch backend needs PyTorch. Install it with: pip install 'spmd-planner[torch]'.")
    from spmd.runtime.torch.devices import cluster_of, own_device

    return {**planning, "cluster": planning.get("cluster") or cluster_of(own_device(device))}


def _agree_on_settings(
    job: Job, recipe: Recipe, notes: Mapping[str, Any], checkpoint: Checkpoint | None, team: Team
) -> None:
    """A difference in one of these need not show in the plan."""
    schedule = job.steps, job.save_every, job.eval_every
    settings = recipe, notes.get("tokenizer"), schedule, checkpoint and checkpoint.index.to_bytes()
    advice = "Give every rank the same options, tokenizer and checkpoint."
    team.agree(f"settings with checksum {zlib.crc32(repr(settings).encode()):08x}", advice)


def _go_on_from(checkpoint: Checkpoint, job: Job, step: TrainStep, text_crc: int, team: Team) -> None:
    done, wanted = checkpoint.index.step, leaves(step.first_state)
    checkpoint.require(wanted)
    if extra := checkpoint.index.tensors.keys() - wanted.keys():
        raise Error(f"{checkpoint.path} has {min(extra)}, which {job.model} lacks. Name the model that was trained.")
    if done > job.steps:
        raise Error(f"{checkpoint.path} is past step {job.steps}. --steps is the total: give at least {done}.")
    for damage in checkpoint.skipped:
        job.reporter.say(f"Skipping a damaged checkpoint: {damage}")
    job.reporter.say(f"Resuming from {checkpoint.path}.")
    if checkpoint.index.notes.get("text_crc32", text_crc) != text_crc:
        texts = " + ".join(map(str, job.data))
        job.reporter.say(f"{texts} is not the text that it was trained on, and is read from batch {done + 1}.")
    if save := job.save:
        # Any later ones in this folder are damaged, and their names will be needed.
        team.once(lambda: folders.set_aside_after(save, done), f"Cannot write in {save}: {{}}. Give another folder.")


def _tell_of_first_version(
    checkpoint: Checkpoint, job: Job, source: ModelSource, reading: Reading, tokens: Stored[Any], team: Team
) -> None:
    job.reporter.say(
        "It has format version 1, which notes no model and no tokenizer, so only the shapes were compared."
    )
    if source.tokenizer and checkpoint.index.notes.get("text_crc32") == tokens.text_crc:
        # Any token is allowed, since the model will not see these.
        old = Tokens(job.data, FirstVersionTokenizer(source.tokenizer), 2**31, team, reading, first_version_end(source))
        if not are_equal(tokens, old):
            job.reporter.say(
                "Its text now gets the tokens that transformers gives it, so the batches differ from its run's."
            )


def _prompt(job: Job, source: ModelSource, tokenizer: Tokenizer, tokens: Stored[Any]) -> Array:
    if job.prompt is None:
        return tokens.opening()
    text = job.prompt.encode(errors="replace").decode()
    if isinstance(tokens, Conversations) and tokens.template:
        prompt = tokenizer.unframed(tokens.template.prompt(text))
    else:
        # The text goes on after the prompt, so it gets no closing tokens.
        prompt = tokenizer.encode_piece(Piece("", text, False))
    if not len(prompt) or prompt.max() >= source.model.vocab:
        raise Error("--prompt is empty, or has a token past the model's vocabulary. Give another.")
    return prompt


def _refuse_too_large(step: TrainStep, shares: int) -> None:
    """Only the state is counted, and as if evenly split, so no run that could fit is refused."""
    needed = sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves(step.first_state).values()) / shares
    require_room(needed, "The parameters and moments need")
