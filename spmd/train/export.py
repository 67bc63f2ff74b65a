"""Writes a trained model as a Hugging Face folder."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from spmd.errors import Error
from spmd.files import sync_folder, write_durably
from spmd.mesh.block import Array
from spmd.planner.sharded import gathered_on
from spmd.rules.value import TensorType
from spmd.train.optimizer import State
from spmd.train.sources import BYTE_LEVEL, CONFIG, WEIGHTS, ModelSource
from spmd.train.tensor_files import write_tensors
from spmd.train.together import Team


def refuse_overwriting(folder: Path) -> None:
    if taken := [name for name in (CONFIG, WEIGHTS) if (folder / name).exists()]:
        raise Error(f"{folder} already has a {taken[0]}. Export to another folder, or remove that model first.")


def export(folder: Path, source: ModelSource, state: State, team: Team) -> None:
    """The first rank gathers one tensor at a time. Half precision is exported as its float32 master."""
    masters = state["params"] | state["master"]
    dtype = max((x.dtype for x in masters.values()), key=lambda dtype: dtype.itemsize)
    wholes = (gathered_on(team.first, x) for x in masters.values())

    def arrays() -> Iterator[Array]:
        return (x.astype(dtype, copy=False) for x in wholes if x is not None)

    def write(rank: int) -> None:
        unfinished = folder / f".{WEIGHTS}.unfinished"
        try:
            if rank == team.first:
                folder.mkdir(parents=True, exist_ok=True)
                write_tensors(unfinished, {name: TensorType(x.shape, dtype) for name, x in masters.items()}, arrays())
                for path in source.companions:
                    write_durably(folder / path.name, path.read_bytes())
                config = {**source.config, "dtype": dtype.name, "torch_dtype": dtype.name, BYTE_LEVEL: True}
                if source.tokenizer:
                    del config[BYTE_LEVEL]
                write_durably(folder / CONFIG, json.dumps(config, indent=2).encode() + b"\n")
                unfinished.rename(folder / WEIGHTS)
                sync_folder(folder)
        except OSError:
            for path in (unfinished, folder / CONFIG):
                path.unlink(missing_ok=True)
            raise
        finally:
            # The other ranks send their blocks here, and must not be left waiting if the writing has failed.
            for _ in wholes:
                pass

    team.each(write, f"Cannot export to {folder}: {{}}. Free some space, or give another folder.")
