"""Starting parameters. Each rank draws, or reads from the file, only its own blocks."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from spmd.errors import Error, suggest
from spmd.mesh.block import Array, Block, Range
from spmd.mesh.reductions import DType
from spmd.rules.op import Site, freeze
from spmd.rules.ops.random import random_normal
from spmd.runtime.commands import IMMEDIATE
from spmd.runtime.cpu.backend import CPU
from spmd.train.checkpoints.tensor_files import Joined, Stored, contents
from spmd.train.hub.sources import WEIGHTS_INDEX, shards
from spmd.train.lora import Adapted
from spmd.train.model import HEAD, Model, Stacks

Reader = Callable[[str, Block], Array]

# No training step has this number, so these draws are unrelated to dropout's.
INITIAL_STEP = 2**63


def start_reader(model: Model, path: Path | None, seed: int, dtype: DType) -> Reader:
    """From the file if there is one. Adapters are always drawn."""
    if path is None:
        return random_reader(model, seed, dtype)
    if not isinstance(model, Adapted):
        return file_reader(model, path, dtype)
    adapters = model.adapters()
    drawn, stored = random_reader(model, seed, dtype, adapters), file_reader(model.base, path, dtype)
    return lambda name, block: (drawn if name in adapters else stored)(name, block)


def random_reader(model: Model, seed: int, dtype: DType, names: Collection[str] | None = None) -> Reader:
    weights, counter = model.weights(), np.array([seed, INITIAL_STEP], np.uint64)
    for name in (name for name in names or weights if math.isnan(weights[name].mean + weights[name].std)):
        raise Error(f"{name} does not start as random numbers. Build the model with transformers, and name its folder.")
    keys = {name: key for key, name in enumerate(weights)}

    def read(name: str, block: Block) -> Array:
        weight = weights[name]
        if not weight.std:
            return np.full(block.shape, weight.mean, dtype)
        attrs = freeze({"shape": weight.shape, "key": keys[name], "dtype": dtype})
        site, normal = (
            Site((Block.whole(counter.shape),), (block,), (counter.dtype,), (dtype,)),
            np.empty(block.shape, dtype),
        )
        CPU.writer(random_normal, attrs, site)(IMMEDIATE, counter, normal)
        normal *= weight.std
        normal += weight.mean
        return normal

    return read


def stored_in(path: Path) -> dict[str, Stored]:
    files = [path.with_name(file) for file in shards(path)] if path.name == WEIGHTS_INDEX else [path]
    return {key: x for file in files for key, x in contents(file).items()}


def renamed(stored: Mapping[str, Stored], names: Mapping[str, str], stacks: Stacks) -> dict[str, Any]:
    """By the model's own `names`. Each of the `stacks` has, for each part of its matrices, the keys of all experts."""
    taken = {key for parts in stacks.values() for keys in parts for key in keys}
    found: dict[str, Any] = {name: stored[key] for key, name in names.items() if key not in taken}
    for name, parts in stacks.items():
        first, *others = (stored[key] for keys in parts for key in keys)
        if len({*map(len, parts)}) > 1 or len(first.shape) != 2 or any(x[2:] != first[2:] for x in others):
            raise Error(f"{first.path} has experts for {name} that are missing or unlike. Save the model again.")
        (rows, columns), count = first.shape, len(parts[0])
        shape, whole = (count, len(parts) * rows, columns), (Range(columns, 0, columns),)
        blocks = (
            (stored[key], Block(((Range(count, expert, expert + 1),), (Range(shape[1], at, at + rows),), whole)))
            for at, keys in zip(range(0, shape[1], rows), parts)
            for expert, key in enumerate(keys)
        )
        found[name] = Joined(shape, first.dtype, (*blocks,))
    return found


def _by_own_names(model: Model, path: Path) -> dict[str, Stored]:
    stored = stored_in(path)
    return renamed(stored, *model.names_of(stored))


def _find(stored: Mapping[str, Stored], name: str) -> Stored | None:
    # A base model's file lacks the prefix that the model with a head has.
    return stored.get(name) or stored.get(name.partition(".")[2])


def as_stored(model: Model, path: Path) -> Model:
    """As in transformers, a head that differs from the embedding is not tied to it, whatever the config says."""
    stored = _by_own_names(model, path)
    table, head = _find(stored, next(iter(model.weights()))), stored.get(HEAD)
    is_own = model.tied and table and head and not table.equals(head)
    return model.with_layers(range(model.layers), False) if is_own else model


def file_reader(model: Model, path: Path, dtype: DType) -> Reader:
    """`path` is a safetensors file, or the index of several. One that does not fit the model is refused at once."""
    stored, tensors, weights = _by_own_names(model, path), {}, model.weights()
    if model.tied and HEAD in stored and not _find(stored, embedding := next(iter(weights))):
        # A file may hold the tied tensor under either name.
        stored[embedding] = stored.pop(HEAD)
    for name, weight in weights.items():
        if (tensor := _find(stored, name)) is None:
            raise Error(f"{path} has no tensor {name!r}, which its config calls for. {suggest(name, stored)}")
        if tensor.shape != weight.shape:
            raise Error(f"{path} has {name} of shape {tensor.shape}, but its config calls for {weight.shape}.")
        if "float" not in tensor.dtype:
            raise Error(f"{path} has {name} as {tensor.dtype}. Give weights that are not quantized.")
        tensors[name] = tensor
    for name, value in ((name, x) for name, x in model.fixed().items() if name in stored):
        if stored[name].shape == value.shape:
            stored[name].copy_into(held := np.empty_like(value), *[Block.whole(value.shape)] * 2)
        if stored[name].shape != value.shape or not np.allclose(held.astype(float), value.astype(float), 1e-2, 0):
            raise Error(f"{path} has another {name} than its config gives. Use spmd.torch.parallelize for this model.")
    if extra := left_over(stored, [*tensors, *model.fixed()]):
        raise Error(f"{path} has {extra}, for which its config has no place. Give the config that it was saved with.")

    def read(name: str, block: Block) -> Array:
        out = np.empty(block.shape, dtype)
        tensors[name].copy_into(out, block, Block.whole(block.global_shape))
        return out

    return read


def left_over(stored: Iterable[str], names: Collection[str]) -> str | None:
    """A further layer or bias, which the model would silently do without. Files also hold buffers, such as masks."""

    def kind(name: str) -> str:
        return re.sub("[0-9]+", "0", name).replace(".bias", ".weight")

    known = {*names, *(name.partition(".")[2] for name in names)}
    kinds = {*map(kind, known)}
    return min((name for name in stored if name not in known and kind(name) in kinds), default=None)
