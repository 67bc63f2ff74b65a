"""Catches ranks that start with different plans, or with different copies of what should be one array."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import zlib
from collections.abc import Iterable, Mapping, Set
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np

from spmd.errors import Error, Source
from spmd.mesh.block import Array
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.program import Program
from spmd.rules.op import Op
from spmd.rules.ops.creation import Literal
from spmd.runtime.arrays import SAME_ARRAYS, Shards, copy_axes, own_blocks
from spmd.runtime.communicator import Communicator, shared_rows
from spmd.runtime.cpu.checksum import checksum

# Explanations may quote a path, which can differ between hosts.
_REMARKS = ("source", "why")
_SHOWN_WHOLE = (int, float, complex, str, bytes, slice, range, Enum, PurePath, np.generic, np.dtype, ProcessMesh)
# Of a split argument larger than this, a rank reads its block and a sample of a few runs of elements.
LARGE_BYTES, RUNS, RUN_LENGTH = 1 << 18, 64, 32
SAME_DATA = "Give every rank the same, or use spmd.from_local for data that each loads for itself."


class Agreement:
    """What the ranks make sure of before each call of one plan: that it is this plan, with the same arguments."""

    def __init__(self, program: Program, communicator: Communicator) -> None:
        self.program, self.communicator = program, communicator
        self._meetings = communicator.checks if len(communicator.ranks) < program.mesh.size else None
        self._occasion = _named(program) if self._meetings else ""
        slots = {name: program.slots[index] for name, index in sorted(program.inputs.items())}
        self._dtypes = {name: slot.dtype for name, slot in slots.items()}
        split = {name: slot for name, slot in slots.items() if not _is_whole(slot.layout)}
        self._large = {name for name, x in split.items() if math.prod(x.layout.shape) * x.dtype.itemsize > LARGE_BYTES}

    def require(self, arguments: Mapping[str, Any], names: Iterable[str] | None = None) -> None:
        """Compares the arguments with these `names`, by default all. They must have their planned shapes."""
        if not (checks := self._meetings):
            return
        if names is None:
            fixed = sorted(arguments.keys() - self._dtypes.keys()) if len(arguments) > len(self._dtypes) else ()
            names = [*self._dtypes, *fixed]
        borrowed: dict[str, Any] = {}
        marks = self._marks(arguments, names, self._large, borrowed)
        whole = partial(self._whole, arguments, names) if self._large else None
        # Python's hash of integers is the same in every process.
        if not checks.compare(self._occasion, hash(tuple(marks)), whole):
            self._refuse(arguments, names, marks)
        if borrowed:
            refuse_unequal_copies(
                borrowed, self.program.mesh, self.communicator, "It has changed since spmd.from_local."
            )

    def _marks(
        self, arguments: Mapping[str, Any], names: Iterable[str], sampled: Set[str], borrowed: dict[str, Any]
    ) -> list[int]:
        return [
            x._serial
            if isinstance(x := arguments[name], Shards) and not x._is_borrowed
            else self._mark(name, x, sampled, borrowed)
            for name in names
        ]

    def _mark(self, name: str, x: Any, sampled: Set[str], borrowed: dict[str, Any]) -> int:
        if (dtype := self._dtypes.get(name)) is None:
            return zlib.crc32(_digest(x, {}))
        if not isinstance(x, np.ndarray):
            if isinstance(x, Shards):
                borrowed[name] = x
                return x._serial
            if not hasattr(x, "__array__") and not isinstance(x, int | float | complex):
                raise Error(f"{name} has a shape but no data. Call the plan with arrays.")
            x = np.asarray(x, dtype)
        return checksum(_sample(x) if name in sampled else x)

    def _whole(self, arguments: Mapping[str, Any], names: Iterable[str]) -> int:
        return hash(tuple(self._marks(arguments, names, frozenset(), {})))

    def _refuse(self, arguments: Mapping[str, Any], names: Iterable[str], marks: list[int]) -> None:
        (own,), mesh = self.communicator.ranks, self.program.mesh
        rows, first = shared_rows({own: marks}, mesh, self.communicator, "a comparison of arguments"), mesh.ranks[0]
        for column, name in enumerate(names):
            for rank in (rank for rank in mesh.ranks if rows[rank][column] != rows[first][column]):
                advice = SAME_ARRAYS if isinstance(arguments[name], Shards) else SAME_DATA
                raise Error(f"{name} differs between ranks {first} and {rank}, which should hold the same. {advice}")
        raise Error(f"An argument differs between the ranks. {SAME_DATA}")


def _is_whole(layout: DistAttr) -> bool:
    return all(layout.mesh[axis] == 1 for axis in layout.split_axes)


def sampled_checksum(x: Array) -> int:
    return checksum(_sample(x) if x.nbytes > LARGE_BYTES else x)


def _sample(x: Array) -> Array:
    places = _places(x.size)
    # Unlike indexing, take is fast, but it would copy all of an array that is not as C lays it out.
    return np.asarray(x).take(places) if x.flags.c_contiguous and x.flags.aligned else x.flat[places]


@lru_cache(maxsize=16)
def _places(size: int) -> Array:
    """Both ends, and runs between them at uneven distances, which no length of a row can fall in step with."""
    numbers = np.arange(RUNS - 2)
    between = (numbers + numbers**2 * 0.6180339887498949 % 1) / (RUNS - 2)
    starts = (np.concatenate([[0], between, [1]]) * (size - RUN_LENGTH)).astype(np.intp)
    return (starts[:, None] + np.arange(RUN_LENGTH)).ravel()


def _named(program: Program) -> str:
    text = f"a call of plan {fingerprint(program)}"
    for first in program.collectives[:1]:
        over, source = f" over {'+'.join(first.axes)}" * bool(first.axes), f" of {first.source}" * bool(first.source)
        text += f" (first collective: {first.kind}{over}{source})"
    return text


def fingerprint(program: Program) -> str:
    """The same in every process that has the same steps, layouts and constants."""
    # A name may come from a source file, which another host need not have.
    slots = [slot[1:] for slot in program.slots]
    return _digest((program.mesh, slots, program.inputs, program.outputs, program.steps), {}).hex()[:16]


def _digest(x: Any, known: dict[int, tuple[Any, bytes]]) -> bytes:
    if x is None or isinstance(x, _SHOWN_WHOLE):
        return repr(x).encode(errors="backslashreplace")
    if id(x) not in known:
        # An object may lead back to itself.
        known[id(x)] = x, b""
        known[id(x)] = x, hashlib.blake2b(b",".join(_parts(x, known)), digest_size=16).digest()
    return known[id(x)][1]


def _parts(x: Any, known: dict[int, tuple[Any, bytes]]) -> list[bytes]:
    if isinstance(x, Op | Source):
        return [x.name.encode()] if isinstance(x, Op) else []
    if isinstance(x, np.ndarray):
        return [_digest((x.shape, x.dtype, checksum(x)), known)]
    if not isinstance(x, type) and (dataclasses.is_dataclass(x) or hasattr(x, "_fields")):
        names = getattr(x, "_fields", None) or [field.name for field in dataclasses.fields(x)]
        return [_digest(getattr(x, name), known) for name in names if name not in _REMARKS]
    if isinstance(x, Mapping | Set):
        return sorted(_digest(item, known) for item in (x.items() if isinstance(x, Mapping) else x))
    if isinstance(x, tuple | list):
        return [_digest(item, known) for item in x]
    if isinstance(x, Literal):
        return [_digest(x.array, known)]
    return [getattr(x, "__qualname__", type(x).__name__).encode()]


def refuse_unequal_copies(
    arrays: Mapping[str, Any], mesh: ProcessMesh, communicator: Communicator, advice: str
) -> None:
    """A plain array must be the same on all ranks, and a block on all that hold it. Every rank must call this."""
    groups = {name: axes for name, x in arrays.items() if (axes := _copy_axes(x, mesh))}
    if not groups:
        return

    def own_checksum(x: Any, rank: int) -> int:
        block = own_blocks(x).get(rank) if isinstance(x, Shards) else np.asarray(x)
        return 0 if block is None else checksum(block)

    own = {rank: [own_checksum(arrays[name], rank) for name in groups] for rank in communicator.ranks}
    rows = shared_rows(own, mesh, communicator, "a comparison of copies")
    for column, (name, axes) in enumerate(groups.items()):
        holders = x.layout.mesh if isinstance(x := arrays[name], Shards) else mesh
        firsts = holders.grid[tuple(slice(1) if axis in axes else slice(None) for axis in holders.names)]
        for rank, first in zip(holders.ranks, np.broadcast_to(firsts, holders.shape).ravel().tolist()):
            if rows[rank][column] != rows[first][column]:
                raise Error(f"{name} differs between ranks {first} and {rank}, which should hold the same. {advice}")


def _copy_axes(x: Any, mesh: ProcessMesh) -> list[str]:
    return copy_axes(x.layout) if isinstance(x, Shards) else [axis for axis in mesh.names if mesh[axis] > 1]
