"""Writes a trained model as a Hugging Face folder, or its adapters as one of PEFT."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from spmd.api.team import Team
from spmd.errors import Error
from spmd.files import sync_folder, write_durably
from spmd.mesh.block import Array
from spmd.rules.value import TensorType
from spmd.runtime.arrays import gathered_on
from spmd.train.checkpoints.tensor_files import write_tensors
from spmd.train.hub.sources import BYTE_LEVEL, CONFIG, MODEL_FILES, WEIGHTS, ModelSource
from spmd.train.lora import Adapted, adapters_of
from spmd.train.optimizer import State

UNFINISHED = ".unfinished-export"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FILES = (*MODEL_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS)


def refuse_overwriting(folder: Path) -> None:
    """A file that the export would not replace is refused too, since it would be read as part of the model."""
    if taken := [name for name in FILES if os.path.lexists(folder / name)]:
        raise Error(f"{folder} already has a {taken[0]}. Export to another folder, or remove that model first.")


def export(folder: Path, source: ModelSource, companions: Mapping[str, bytes], state: State, team: Team) -> None:
    """A whole model. Half precision is exported as its float32 master, and adapters are added to their weights."""
    masters, model = state["params"] | state["master"], source.model
    dtype = max((x.dtype for x in masters.values()), key=lambda dtype: dtype.itemsize)
    config = {**source.config, "dtype": dtype.name, "torch_dtype": dtype.name, BYTE_LEVEL: True}
    config["tie_word_embeddings"] = model.tied
    if source.tokenizer:
        del config[BYTE_LEVEL]
    adapters = model.adapters() if isinstance(model, Adapted) else {}

    def whole(name: str) -> Array | None:
        names = name, *(adapters_of(name) if adapters_of(name)[0] in adapters else ())
        weight, *pair = (gathered_on(team.first, masters[each]) for each in names)
        return (
            model.merged(name, weight, *pair) if isinstance(model, Adapted) and pair and weight is not None else weight
        )

    types = {name: TensorType(x.shape, dtype) for name, x in masters.items() if name not in adapters}
    _write(folder, WEIGHTS, types, map(whole, types), {**companions, CONFIG: _as_json(config)}, team)


def export_adapter(
    folder: Path, model: Adapted, base: str, companions: Mapping[str, bytes], state: State, team: Team
) -> None:
    """As PEFT saves one. `base` is the name or the folder of the model."""
    masters = {name: (state["params"] | state["master"])[name] for name in model.adapters()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": os.path.abspath(path) if os.path.isdir(path := os.path.expanduser(base)) else base,
        "r": model.rank,
        "lora_alpha": model.alpha,
        "lora_dropout": 0.0,
        "target_modules": [name.removesuffix(".weight") for name in model.targets],
        "fan_in_fan_out": bool(model.base.weights()[model.targets[0]].outputs),
        "bias": "none",
        "inference_mode": True,
    }
    types = {f"base_model.model.{name}": TensorType(x.shape, x.dtype) for name, x in masters.items()}
    wholes = (gathered_on(team.first, x) for x in masters.values())
    _write(folder, ADAPTER_WEIGHTS, types, wholes, {**companions, ADAPTER_CONFIG: _as_json(config)}, team)


def _as_json(content: Mapping[str, object]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _write(
    folder: Path,
    weights: str,
    types: Mapping[str, TensorType],
    wholes: Iterator[Array | None],
    small: Mapping[str, bytes],
    team: Team,
) -> None:
    """The first rank gathers one tensor at a time.

    The job must hold the folder. The files get their names only once all are written, and the config comes last.
    """
    unfinished = folder / UNFINISHED

    def write() -> None:
        _discard(unfinished)
        unfinished.mkdir(parents=True)
        arrays = (np.asarray(x, kind.dtype) for kind, x in zip(types.values(), wholes))
        write_tensors(unfinished / weights, types, arrays)
        for name, data in small.items():
            write_durably(unfinished / name, data)

    def work(rank: int) -> None:
        try:
            if rank == team.first:
                write()
        except OSError:
            _discard(unfinished)
            raise
        finally:
            # The other ranks send their blocks here, and must not be left waiting if the writing has failed.
            for _ in wholes:
                pass

    def commit() -> None:
        if taken := [name for name in FILES if os.path.lexists(folder / name)]:
            raise Error(f"A {taken[0]} has appeared in {folder}. The model is in {unfinished}; move it from there.")
        for name in (weights, *small):
            (unfinished / name).rename(folder / name)
        _discard(unfinished)
        sync_folder(folder)

    team.each(work, f"Cannot export to {folder}: {{}}. Free some space, or give another folder.")
    team.once(commit, f"Cannot move the model from {unfinished} to {folder}: {{}}.")


def _discard(unfinished: Path) -> None:
    with suppress(OSError):
        for name in () if unfinished.is_symlink() else FILES:
            (unfinished / name).unlink(missing_ok=True)
        unfinished.rmdir()
