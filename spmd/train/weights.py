"""Starting parameters. Each rank draws, or reads from the file, only its own blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from spmd.errors import Error, suggest
from spmd.mesh.block import Array, Block
from spmd.mesh.reductions import DType, dtype_named
from spmd.rules.op import Site, freeze
from spmd.rules.ops.random import random_normal
from spmd.train.model import Model
from spmd.train.sources import hub_library

Reader = Callable[[str, Block], Array]

# No training step has this number, so these draws are unrelated to dropout's.
INITIAL_STEP = 2**63


def random_reader(model: Model, seed: int, dtype: DType) -> Reader:
    weights, counter = model.weights(), np.array([seed, INITIAL_STEP], np.uint64)
    keys = {name: key for key, name in enumerate(weights)}

    def read(name: str, block: Block) -> Array:
        weight = weights[name]
        if not weight.std:
            return np.full(block.shape, weight.mean, dtype)
        attrs = freeze({"shape": weight.shape, "key": keys[name], "dtype": dtype})
        (normal,) = random_normal.run([counter], attrs, Site((), (block,), (), (dtype,)))
        return weight.mean + weight.std * normal

    return read


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = hub_library("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"Cannot read the weights in {path} ({error}). Fetch or save the file again.") from None


def file_reader(model: Model, path: Path, dtype: DType) -> Reader:
    """Refuses a file that does not fit the model before anything is read."""
    with _opened(path) as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        if any(file.get_slice(key).get_dtype() == "BF16" for key in shapes):
            dtype_named("bfloat16")
    keys = {}
    for name, weight in model.weights().items():
        # A base model's file lacks the prefix that the model with a head has.
        keys[name] = key = name if name in shapes else name.partition(".")[2]
        if key not in shapes:
            raise Error(f"{path} has no tensor {name!r}, which its config calls for. {suggest(name, shapes)}")
        if shapes[key] != weight.shape:
            raise Error(f"{path} has {name} of shape {shapes[key]}, but its config calls for {weight.shape}.")

    def read(name: str, block: Block) -> Array:
        out = np.empty(block.shape, dtype)
        runs = (
            [
                (slice(i * length, (i + 1) * length), slice(start, start + length))
                for i, start in enumerate(starts.tolist())
            ]
            for starts, length in map(block.runs, range(out.ndim))
        )
        # Opened for each tensor, so that the pages it maps do not add up.
        with _opened(path) as file:
            tensor = file.get_slice(keys[name])
            for box in itertools.product(*runs) if out.size else ():
                local, stored = zip(*box)
                out[local] = tensor[stored]
        return out

    return read
