"""Catches ranks that start with different plans, or with different copies of what should be one array."""

from __future__ import annotations

import dataclasses
import hashlib
import zlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from spmd.errors import Error, Source
from spmd.mesh.block import Array
from spmd.mesh.pieces import chunks
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.meeting import meet, shared_rows
from spmd.planner.plan import Plan
from spmd.planner.sharded import ShardedArray
from spmd.planner.transport import Transport
from spmd.rules.op import Op
from spmd.rules.ops.creation import Literal

# Explanations may quote a path, which can differ between hosts.
_REMARKS = ("source", "why")
_PLAIN = (np.ndarray, np.generic, int, float)


class Agreement:
    """What the ranks make sure of before each call of one plan."""

    def __init__(self, plan: Plan, transport: Transport) -> None:
        self.plan, self.transport = plan, transport
        self._occasion = _named(plan) if len(transport.ranks) < plan.mesh.size else ""
        self._is_first_call = True

    def require(self, arguments: Mapping[str, Any]) -> None:
        if not self._occasion or not (self._is_first_call or self.plan.collectives):
            return
        meet(self.transport, self._occasion)
        if self._is_first_call:
            plain = {name: x for name in self.plan.inputs if isinstance(x := arguments[name], _PLAIN)}
            advice = "Give every rank the same array, or use spmd.from_local for data that each loads for itself."
            refuse_unequal_copies(plain, self.plan.mesh, self.transport, advice)
            self._is_first_call = False


def _named(plan: Plan) -> str:
    text = f"a call of plan {fingerprint(plan)}"
    for first in plan.collectives[:1]:
        over, source = f" over {'+'.join(first.axes)}" * bool(first.axes), f" of {first.source}" * bool(first.source)
        text += f" (first collective: {first.kind}{over}{source})"
    return text


def fingerprint(plan: Plan) -> str:
    """The same in every process that has the same steps, layouts and constants."""
    known: dict[int, tuple[Any, bytes]] = {}

    def digest(x: Any) -> bytes:
        if x is None or isinstance(x, int | float | complex | str | slice | np.generic | np.dtype | ProcessMesh):
            return repr(x).encode()
        if id(x) not in known:
            known[id(x)] = x, hashlib.blake2b(b",".join(parts(x)), digest_size=16).digest()
        return known[id(x)][1]

    def parts(x: Any) -> list[bytes]:
        if isinstance(x, Op | Source):
            return [x.name.encode()] if isinstance(x, Op) else []
        if isinstance(x, np.ndarray):
            return [digest((x.shape, x.dtype, checksum(x)))]
        if dataclasses.is_dataclass(x) or hasattr(x, "_fields"):
            names = getattr(x, "_fields", None) or [field.name for field in dataclasses.fields(x)]
            return [digest(getattr(x, name)) for name in names if name not in _REMARKS]
        if isinstance(x, Mapping | Set):
            return sorted(map(digest, x.items() if isinstance(x, Mapping) else x))
        if isinstance(x, tuple | list):
            return [*map(digest, x)]
        if isinstance(x, Literal):
            return [digest(x.array)]
        return [getattr(x, "__qualname__", type(x).__name__).encode()]

    return digest((plan.mesh, plan.slots, plan.inputs, plan.outputs, plan.steps)).hex()[:8]


def checksum(array: Array) -> int:
    crc = 0
    for chunk in chunks(array, 1 << 18) if not array.dtype.hasobject else ():
        crc = zlib.crc32(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data, crc)
    return crc


def refuse_unequal_copies(arrays: Mapping[str, Any], mesh: ProcessMesh, transport: Transport, advice: str) -> None:
    """A plain array must be the same on all ranks, and a block on all that hold it. Every rank must call this."""
    groups = {name: axes for name, x in arrays.items() if (axes := _copy_axes(x, mesh))}
    if not groups:
        return

    def own_checksum(x: Any, rank: int) -> int:
        block = x.blocks.get(rank) if isinstance(x, ShardedArray) else np.asarray(x)
        return 0 if block is None else checksum(block)

    own = {rank: [own_checksum(arrays[name], rank) for name in groups] for rank in transport.ranks}
    rows = shared_rows(own, mesh, transport, "a comparison of copies")
    for column, (name, axes) in enumerate(groups.items()):
        holders = x.layout.mesh if isinstance(x := arrays[name], ShardedArray) else mesh
        firsts = holders.grid[tuple(slice(1) if axis in axes else slice(None) for axis in holders.names)]
        for rank, first in zip(holders.ranks, np.broadcast_to(firsts, holders.shape).ravel().tolist()):
            if rows[rank][column] != rows[first][column]:
                raise Error(f"{name} differs between ranks {first} and {rank}, which should hold the same. {advice}")


def _copy_axes(x: Any, mesh: ProcessMesh) -> list[str]:
    """The axes along which ranks hold equal data."""
    mesh, used = (x.layout.mesh, x.layout.split_axes + x.layout.partial) if isinstance(x, ShardedArray) else (mesh, ())
    return [axis for axis in mesh.names if axis not in used and mesh[axis] > 1]
