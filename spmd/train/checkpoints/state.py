"""Checkpoints. Each rank writes its own blocks, replicas once, and any mesh and layout can read them."""

from __future__ import annotations

import math
import os
import warnings
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from spmd.api.agreement import refuse_unequal_copies
from spmd.api.arrays import as_mesh, pick_communicator
from spmd.api.lazy.array import ShardedArray
from spmd.api.team import Team
from spmd.errors import Error, suggest
from spmd.files import require_within, write_durably
from spmd.frontend.numpy.function import type_of
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.block import Array, Block
from spmd.mesh.dist_attr import DistAttr, replicated
from spmd.mesh.notation import LayoutSpec, parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import dtype_named
from spmd.planner.given import flattened, matched
from spmd.rules.value import TensorType
from spmd.runtime.arrays import moved
from spmd.train.checkpoints import folder as folders
from spmd.train.checkpoints.index import INDEX, Index, TooNew, read_index
from spmd.train.checkpoints.lock import kept
from spmd.train.checkpoints.tensor_files import CODES, Stored, contents, file_crc, write_tensors
from spmd.train.defaults import hub_library

Folder = str | os.PathLike[str]


def save(folder: Folder, state: Any, *, step: int, mesh: ProcessMesh | str, comm: Any = None) -> Path:
    """Adds a checkpoint of `state`, which is nested arrays, to the folder. Every rank must call this.

    It returns the checkpoint's own folder, which appears whole or not at all. From the first call until the process
    ends, no other job can save to the folder.
    """
    mesh, folder = as_mesh(mesh), Path(folder)
    team, arrays = Team(mesh, pick_communicator(mesh, comm)), leaves(state)
    # Without the library the checkpoint could be written, but not read.
    hub_library("safetensors")
    _refuse_differences(arrays, step, team)
    with ExitStack() as locks:
        team.once(lambda: locks.enter_context(kept(folder)), f"Cannot save to {folder}: {{}}. Give another folder.")
        return write(folder, state, step, team)


def _refuse_differences(arrays: Mapping[str, Any], step: Any, team: Team) -> None:
    """Of values that ranks should hold alike only one copy is written, so the others would be lost."""

    def kind(x: Any) -> str:
        return f"{x.dtype} {x.shape} {x.layout}" if isinstance(x, ShardedArray) else f"{_plain(x).dtype} {np.shape(x)}"

    kinds = [(path, kind(x)) for path, x in arrays.items()]
    advice = "Give every rank the same step, and a state with the same keys, shapes, dtypes and layouts."
    team.agree(f"a save of step {step}, of arrays with checksum {zlib.crc32(repr(kinds).encode()):08x}", advice)
    if len(team.communicator.ranks) < team.mesh.size:
        copies = {path: x if isinstance(x, ShardedArray) else _plain(x) for path, x in arrays.items()}
        advice = "Give every rank the same value, or use spmd.from_local to save a part for each."
        refuse_unequal_copies(copies, team.mesh, team.communicator, advice)


def _plain(x: Any) -> Array:
    if isinstance(x, np.ma.MaskedArray):
        raise Error("A checkpoint cannot hold a masked array. Save its data and its mask as two arrays.")
    whole = np.asarray(x)
    return whole if whole.dtype.isnative else whole.astype(whole.dtype.newbyteorder("="))


def load(
    folder: Folder,
    like: Any,
    *,
    mesh: ProcessMesh | str,
    layouts: Mapping[str, Any] | None = None,
    comm: Any = None,
) -> Any:
    """The newest whole checkpoint in the folder, as `ShardedArray`s nested like `like`. Every rank must call this.

    `like` holds arrays or `ArraySpec`s. `layouts` is keyed by their paths or by globs; a plan's `layouts` will do.
    """
    mesh, wanted = as_mesh(mesh), leaves(like)
    team = Team(mesh, pick_communicator(mesh, comm))
    # A plan's layouts also cover its other arguments.
    given = {path: x for path, x in flattened(layouts).items() if path in wanted or not isinstance(x, DistAttr)}
    specs: dict[str, LayoutSpec] = {path: x.layout for path, x in wanted.items() if isinstance(x, ShardedArray)}
    specs |= matched(given, wanted, "layouts")
    checkpoint = newest_whole(Path(folder), team)
    for damage in checkpoint.skipped:
        warnings.warn(f"{damage} Loading {checkpoint.path} instead.", stacklevel=2)
    checkpoint.require(wanted)

    def loaded(path: str, _: Any) -> ShardedArray:
        dtype, saved = checkpoint.index.tensors[path]
        layout = parse_layout(specs.get(path, "..."), mesh, saved.shape, path).reduced
        blocks = {r: checkpoint.read(path, layout.block(r)) for r in team.communicator.ranks if r in layout.mesh}
        return ShardedArray(layout, dtype_named(dtype), blocks, team.communicator, mesh)

    return map_leaves(loaded, like)


def write(folder: Path, state: Any, step: int, team: Team, notes: Mapping[str, Any] | None = None) -> Path:
    """The job must hold the folder."""
    if not isinstance(step, int | np.integer) or not 0 <= step < 10**18:
        raise Error(f"step is {step!r}. Give a whole number that is not negative.")
    arrays = {path: _sharded(path, x, team) for path, x in leaves(state).items()}
    place, unfinished = folders.place_of(folder, step), folder / folders.UNFINISHED
    failing = f"Cannot save to {folder}: {{}}. Its earlier checkpoints are intact. Free some space, or give another."

    def begin() -> None:
        if os.path.lexists(place):
            raise Error(f"{place} exists already. Save a later step, or to another folder.")
        folders.begin(folder)

    def write_own(rank: int) -> int:
        own = [(path, x) for number, (path, x) in enumerate(arrays.items()) if _writes(rank, x.layout, number)]
        # Wider items first keeps each tensor aligned.
        blocks = {path: x.blocks[rank] for path, x in sorted(own, key=lambda item: -item[1].dtype.itemsize)}
        types = {path: TensorType(x.shape, x.dtype) for path, x in blocks.items()}
        return write_tensors(folders.rank_file(unfinished, rank), types, blocks.values())

    def commit() -> None:
        # A rank on another host may have written to a disk that this one does not see.
        if lost := [rank for rank in crcs if not folders.rank_file(unfinished, rank).is_file()]:
            raise Error(f"Rank {lost[0]}'s file is not in {unfinished}. Save to a folder that all the hosts share.")
        tensors = {path: (x.dtype.name, x.layout) for path, x in arrays.items()}
        write_durably(unfinished / INDEX, Index(int(step), tensors, crcs, notes or {}).to_bytes())
        folders.commit(folder, step)

    team.once(begin, failing)
    try:
        crcs = team.each(write_own, failing)
        team.once(commit, failing)
    except Error:
        team.once(lambda: folders.discard(folder), failing)
        raise
    return place


def _sharded(path: str, x: Any, team: Team) -> ShardedArray:
    x = x._stored() if isinstance(x, ShardedArray) else x
    if not isinstance(x, ShardedArray):
        whole = _plain(x)
        blocks = dict.fromkeys(team.communicator.ranks, whole)
        x = ShardedArray(replicated(team.mesh, whole.shape), whole.dtype, blocks, team.communicator, team.mesh)
    if x.dtype.name not in CODES or path == "__metadata__":
        raise Error(f"Cannot save {path}, of dtype {x.dtype}. A checkpoint holds arrays of real numbers or booleans.")
    if x._communicator.ranks != team.communicator.ranks:
        raise Error(f"{path} lives on other ranks than {team.mesh!r}. Give the mesh of the plan that made it.")
    return ShardedArray(x.layout.reduced, x.dtype, moved(x, x.layout.reduced), team.communicator, team.mesh)


def _writes(rank: int, layout: DistAttr, number: int) -> bool:
    """The holders of equal blocks take turns, so that the files are about equally large."""
    mesh = layout.mesh
    copies = tuple(axis for axis in mesh.names if axis not in layout.split_axes)
    return rank in mesh and mesh.position(mesh.coords(rank), copies) == number % mesh.count(copies)


class Checkpoint:
    """A checkpoint whose checksums hold. `skipped` says what is wrong with each newer one."""

    def __init__(self, path: Path, index: Index, skipped: list[str]) -> None:
        self.path, self.index, self.skipped = path, index, skipped
        files = {rank: contents(folders.rank_file(path, rank)) for rank in index.crcs}
        self._blocks: dict[str, dict[Block, Stored]] = {}
        for name, (dtype, layout) in index.tensors.items():
            found = {layout.block(r): own[name] for r, own in files.items() if name in own and r in layout.mesh}
            fits = all((x.shape, x.dtype) == (block.shape, dtype) for block, x in found.items())
            if not fits or sum(math.prod(block.shape) for block in found) != math.prod(layout.shape):
                raise Error(f"The files in {path} do not hold {name} as its index says.")
            self._blocks[name] = found

    def require(self, like: Mapping[str, Any]) -> None:
        for path, x in like.items():
            if path not in self._blocks:
                raise Error(f"{self.path} has no {path!r}. {suggest(path, self._blocks)}")
            dtype, layout = self.index.tensors[path]
            if (wanted := type_of(x) or type_of(np.asarray(x))) != (
                saved := TensorType(layout.shape, dtype_named(dtype))
            ):
                raise Error(f"{self.path} has {path} as {saved}, not {wanted}. Load it into the model that saved it.")

    def read(self, path: str, block: Block) -> Array:
        out = np.empty(block.shape, dtype_named(self.index.tensors[path][0]))
        for source, stored in self._blocks[path].items():
            stored.copy_into(out, block, source)
        return out


def newest_whole(folder: Path, team: Team) -> Checkpoint:
    skipped: list[str] = []
    for path in folders.candidates(folder):
        try:
            for file in (path, path / INDEX):
                require_within(folder, file)
            return Checkpoint(path, _verified(path, team), skipped)
        except TooNew:
            raise
        except Error as error:
            skipped.append(error.message)
    raise Error(f"No checkpoint in {folder} is whole. {skipped[0]} Restore it from a copy, or start afresh.")


def _verified(path: Path, team: Team) -> Index:
    index = read_index(path)

    def verify_share(rank: int) -> None:
        for owner in list(index.crcs)[team.mesh.ranks.index(rank) :: team.mesh.size]:
            require_within(path, file := folders.rank_file(path, owner))
            if not file.is_file() or file_crc(file) != index.crcs[owner]:
                raise Error(f"{file} {'does not match its checksum' if file.exists() else 'is missing'}.")

    team.each(verify_share, f"Cannot read {path}: {{}}.")
    return index
