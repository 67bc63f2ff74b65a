"""The blocks of an array that is spread over the ranks of a mesh, and moving them to another layout."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.mesh.cluster import ONE_HOST, Cluster
from spmd.mesh.dist_attr import DistAttr, replicated
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import DType
from spmd.mesh.reshard import plan_reshard
from spmd.runtime.buffers import Loan
from spmd.runtime.collectives import Blocks, Leg
from spmd.runtime.communicator import Communicator

SAME_ARRAYS = "Every rank must use the same results in the same order; a set's order differs between processes."


class Shards:
    """What a `spmd.ShardedArray` stores. It feeds the next call of a plan with no copy."""

    _layout: DistAttr = None  # type: ignore[assignment]
    _held: Blocks | None = None
    # The views of its blocks that were handed out. While one lives, a donation must leave their memory alone.
    _loans: tuple[weakref.ref[Loan], ...] = ()
    # Its blocks are the user's own arrays, which others may share. So donating it gives the plan a copy.
    _is_borrowed = False
    # An array that has one is a view, and stores nothing.
    _base: Any = None
    # Why it has no blocks, if it has none.
    _absence = (
        "This array was donated to a plan, which has reused its memory. "
        "Use that call's result, or take a copy.deepcopy before the call."
    )

    def __init__(
        self,
        layout: DistAttr,
        dtype: DType,
        blocks: Blocks,
        communicator: Communicator,
        mesh: ProcessMesh,
        serial: int | None = None,
    ) -> None:
        self._layout, self._dtype, self._held = layout, dtype, blocks
        # The plan's mesh, which may be larger than the layout's.
        self._communicator, self._mesh = communicator, mesh
        # By this the ranks tell that they mean the same array.
        self._serial = new_serials(communicator, 1) if serial is None else serial

    def _stored(self) -> Shards:
        """It, or if it is a view a copy."""
        return self

    def _awaited(self) -> Blocks | None:
        """Its blocks, if it has none yet only because the ops that make them are still to run."""
        return None

    @property
    def layout(self) -> DistAttr:
        return self._layout

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def local(self) -> Array:
        """This rank's block; on virtual ranks, the first rank's."""
        for block in self.blocks.values():
            return block
        raise Error(f"This rank is not on {self.layout.mesh!r}, so it holds no block. Gather with np.asarray.")

    @property
    def blocks(self) -> Blocks:
        return self._lent(is_writable=True)

    def _lent(self, is_writable: bool) -> Blocks:
        loans: list[Any] = [*map(Loan, (blocks := own_blocks(self)).values())]
        self._loans = (*(loan for loan in self._loans if loan()), *map(weakref.ref, loans))
        views = [np.asarray(loan).view(self._dtype) for loan in loans]
        # A write to one copy of a block would not reach the others.
        for view in views if copy_axes(self._layout) or not is_writable else ():
            view.flags.writeable = False
        return dict(zip(blocks, views))


def gathered(x: Shards) -> Array:
    """A copy of the whole array, on every rank."""
    with x._communicator.lock:
        blocks, whole = own_blocks(x), next(iter(moved(x, replicated(x._mesh, x.shape)).values()))
        whole = whole.copy() if any(whole is block for block in blocks.values()) else whole
    # It may have been donated meanwhile, by a thread that runs a plan on other virtual ranks.
    own_blocks(x)
    return whole


def new_serials(communicator: Communicator, count: int) -> int:
    return communicator.checks.serials(count) if communicator.checks else 0


def copy_axes(layout: DistAttr) -> list[str]:
    """The axes along which ranks hold equal blocks."""
    mesh, used = layout.mesh, layout.split_axes + layout.partial
    return [axis for axis in mesh.names if axis not in used and mesh[axis] > 1]


def own_blocks(x: Shards) -> Blocks:
    """Not to be kept, unlike `x.blocks`: the next donation overwrites them."""
    if (blocks := x._held) is None and (blocks := x._awaited()) is None:
        raise Error(x._absence)
    return blocks


def is_lent(x: Shards) -> bool:
    x._loans = tuple(loan for loan in x._loans if loan())
    return bool(x._loans)


def reshard_blocks(
    blocks: Blocks,
    source: DistAttr,
    target: DistAttr,
    dtype: DType,
    communicator: Communicator,
    cluster: Cluster = ONE_HOST,
    serial: int = 0,
) -> Blocks:
    if source == target:
        return blocks
    hops = plan_reshard(source, target, dtype.itemsize, cluster).hops
    with communicator.lock:
        if communicator.checks and (kinds := " and ".join(hop.kind for hop in hops if not hop.is_local)):
            occasion = f"the {kinds} of {dtype}{list(source.shape)} from '{source}' to '{target}' on {target.mesh!r}"
            if not communicator.checks.compare(occasion, serial):
                raise Error(f"The ranks have come with different arrays for {occasion}. {SAME_ARRAYS}")
        for hop in hops:
            ranks = [rank for rank in communicator.ranks if rank in hop.target.mesh]
            sources, blocks = blocks, {rank: np.empty(hop.target.block(rank).shape, dtype) for rank in ranks}
            communicator.carry_out([Leg(hop, sources, blocks)], cluster)
    return blocks


def moved(x: Shards, target: DistAttr) -> Blocks:
    """The blocks of `x` in another layout. They are its own if it already has that layout."""
    x = x._stored()
    return reshard_blocks(own_blocks(x), x.layout, target, x.dtype, x._communicator, serial=x._serial)


def gathered_on(rank: int, x: Shards) -> Array | None:
    """A copy of the whole array on one rank, and None on the others."""
    whole = moved(x, replicated(ProcessMesh([rank], root=1), x.shape)).get(rank)
    return whole.copy() if whole is not None and whole is own_blocks(x).get(rank) else whole


def scattered_from(
    rank: int, whole: Array | None, layout: DistAttr, dtype: DType, communicator: Communicator
) -> Blocks:
    """Fresh blocks of an array that only one rank has."""
    blocks = {} if whole is None else {rank: whole.copy()}
    return reshard_blocks(blocks, replicated(ProcessMesh([rank], root=1), layout.shape), layout, dtype, communicator)


def blocks_of(whole: Array, layout: DistAttr, communicator: Communicator) -> Blocks:
    """Each rank's block of an array that every rank has, as a view where possible."""
    plain = layout.reduced
    blocks = {rank: plain.block(rank).take(whole) for rank in communicator.ranks if rank in layout.mesh}
    return blocks if plain is layout else reshard_blocks(blocks, plain, layout, whole.dtype, communicator)


def overwrite(x: Shards, new: Shards) -> None:
    """Gives `x` the value of `new`, which must not be used again."""
    x._held, x._serial, x._loans, x._is_borrowed = moved(new, x.layout), new._serial, (), False


def give_up(arrays: Iterable[Shards]) -> None:
    for x in arrays:
        x._held = None
