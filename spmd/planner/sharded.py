"""An array that is spread over the ranks of a mesh."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.mesh.cluster import ONE_HOST, Cluster
from spmd.mesh.dist_attr import DistAttr, replicated
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import DType
from spmd.mesh.reshard import plan_reshard
from spmd.planner.meeting import meet
from spmd.planner.moves import Leg, carry_out
from spmd.planner.transport import Blocks, Transport


class ShardedArray(NDArrayOperatorsMixin):
    """A plan's result. It feeds the next call with no copy.

    `np.asarray`, `float` and any arithmetic outside a plan gather it, so every rank must do them.
    """

    __slots__ = ("__weakref__", "_held", "_mesh", "_transport", "dtype", "layout")

    def __init__(self, layout: DistAttr, dtype: DType, blocks: Blocks, transport: Transport, mesh: ProcessMesh) -> None:
        self.layout, self.dtype = layout, dtype
        self._held: Blocks | None = blocks
        # The plan's mesh, which may be larger than the layout's.
        self._transport, self._mesh = transport, mesh

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def local(self) -> Array:
        """This rank's block; on virtual ranks, the first rank's."""
        for block in self.blocks.values():
            return block
        raise Error(f"This rank is not on {self.layout.mesh!r}, so it holds no block. Gather with np.asarray.")

    @property
    def blocks(self) -> Blocks:
        """The blocks in this process, by rank: one under MPI, all of them on virtual ranks."""
        if self._held is None:
            raise Error("This array was donated to a plan, which has reused its memory. Use that call's result.")
        return self._held

    def __repr__(self) -> str:
        return f"ShardedArray({self.dtype}{list(self.shape)}, layout={str(self.layout)!r}, mesh={self.layout.mesh!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Gathering a ShardedArray always copies.")
        whole = next(iter(moved(self, replicated(self._mesh, self.shape)).values()))
        return np.array(whole, dtype, copy=True if any(whole is x for x in self.blocks.values()) else None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" or any(isinstance(x, ShardedArray) for x in options.get("out", ())):
            raise Error("A ShardedArray cannot be written outside a plan. Write x = x + y, or plan the update.")
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, ShardedArray) else x for x in inputs), **options)

    def item(self) -> Any:
        # A loss is read at every step, and the way through a gather shows in the time of a tiny model's.
        layout = self.layout
        is_everywhere = layout.mesh is self._mesh and not (layout.partial or layout.split_axes or layout.has_halo)
        return (self.local if is_everywhere else np.asarray(self)).item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)


class Borrowed(ShardedArray):
    """Its blocks are the user's own arrays, which others may share. So donating it gives the plan a copy."""


def reshard_blocks(
    blocks: Blocks,
    source: DistAttr,
    target: DistAttr,
    dtype: DType,
    transport: Transport,
    cluster: Cluster = ONE_HOST,
) -> Blocks:
    if source == target:
        return blocks
    hops = plan_reshard(source, target, dtype.itemsize, cluster).hops
    if kinds := " and ".join(hop.kind for hop in hops if not hop.is_local):
        meet(transport, f"the {kinds} of {dtype}{list(source.shape)} from '{source}' to '{target}'", repr(target.mesh))
    for hop in hops:
        ranks = [rank for rank in transport.ranks if rank in hop.target.mesh]
        sources, blocks = blocks, {rank: np.empty(hop.target.block(rank).shape, dtype) for rank in ranks}
        carry_out([Leg(hop, sources, blocks)], transport, cluster)
    return blocks


def moved(x: ShardedArray, target: DistAttr) -> Blocks:
    """The blocks of `x` in another layout. They are its own if it already has that layout."""
    return reshard_blocks(x.blocks, x.layout, target, x.dtype, x._transport)


def gathered_on(rank: int, x: ShardedArray) -> Array | None:
    """A copy of the whole array on one rank, and None on the others."""
    whole = moved(x, replicated(ProcessMesh([rank], root=1), x.shape)).get(rank)
    return whole.copy() if whole is not None and whole is x.blocks.get(rank) else whole


def scattered_from(rank: int, whole: Array | None, layout: DistAttr, dtype: DType, transport: Transport) -> Blocks:
    """Fresh blocks of an array that only one rank has."""
    blocks = {} if whole is None else {rank: whole.copy()}
    return reshard_blocks(blocks, replicated(ProcessMesh([rank], root=1), layout.shape), layout, dtype, transport)


def blocks_of(whole: Array, layout: DistAttr, transport: Transport) -> Blocks:
    """Each rank's block of an array that every rank has, as a view where possible."""
    plain = layout.reduced
    blocks = {rank: plain.block(rank).take(whole) for rank in transport.ranks if rank in layout.mesh}
    return blocks if plain is layout else reshard_blocks(blocks, plain, layout, whole.dtype, transport)


def give_up(arrays: Iterable[ShardedArray]) -> None:
    for x in arrays:
        x._held = None
