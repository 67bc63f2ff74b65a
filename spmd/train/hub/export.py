"""Writes a trained model as a Hugging Face folder."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from spmd.api.team import Team
from spmd.errors import Error
from spmd.files import sync_folder, write_durably
from spmd.mesh.block import Array
from spmd.rules.value import TensorType
from spmd.runtime.arrays import gathered_on
from spmd.train.checkpoints.tensor_files import write_tensors
from spmd.train.hub.sources import BYTE_LEVEL, CONFIG, MODEL_FILES, WEIGHTS, ModelSource
from spmd.train.optimizer import State

UNFINISHED = ".unfinished-export"


def refuse_overwriting(folder: Path) -> None:
    """A file that the export would not replace is refused too, since it would be read as part of the model."""
    if taken := [name for name in MODEL_FILES if os.path.lexists(folder / name)]:
        raise Error(f"{folder} already has a {taken[0]}. Export to another folder, or remove that model first.")


def export(folder: Path, source: ModelSource, companions: Mapping[str, bytes], state: State, team: Team) -> None:
    """The first rank gathers one tensor at a time. Half precision is exported as its float32 master.

    The job must hold the folder. The files get their names only once all are written, and the config comes last.
    """
    masters = state["params"] | state["master"]
    dtype = max((x.dtype for x in masters.values()), key=lambda dtype: dtype.itemsize)
    wholes, unfinished = (gathered_on(team.first, x) for x in masters.values()), folder / UNFINISHED
    config = {**source.config, "dtype": dtype.name, "torch_dtype": dtype.name, BYTE_LEVEL: True}
    config["tie_word_embeddings"] = source.model.tied
    if source.tokenizer:
        del config[BYTE_LEVEL]
    small = {**companions, CONFIG: json.dumps(config, indent=2).encode() + b"\n"}

    def arrays() -> Iterator[Array]:
        return (x.astype(dtype, copy=False) for x in wholes if x is not None)

    def write() -> None:
        _discard(unfinished)
        unfinished.mkdir(parents=True)
        write_tensors(unfinished / WEIGHTS, {name: TensorType(x.shape, dtype) for name, x in masters.items()}, arrays())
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
        if taken := [name for name in MODEL_FILES if os.path.lexists(folder / name)]:
            raise Error(f"A {taken[0]} has appeared in {folder}. The model is in {unfinished}; move it from there.")
        for name in (WEIGHTS, *small):
            (unfinished / name).rename(folder / name)
        _discard(unfinished)
        sync_folder(folder)

    team.each(work, f"Cannot export to {folder}: {{}}. Free some space, or give another folder.")
    team.once(commit, f"Cannot move the model from {unfinished} to {folder}: {{}}.")


def _discard(unfinished: Path) -> None:
    with suppress(OSError):
        for name in () if unfinished.is_symlink() else MODEL_FILES:
            (unfinished / name).unlink(missing_ok=True)
        unfinished.rmdir()
