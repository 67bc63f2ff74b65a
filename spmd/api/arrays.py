"""The choice between MPI and virtual ranks, and arrays made from each rank's own data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spmd.api.agreement import refuse_unequal_copies
from spmd.errors import Error
from spmd.frontend.numpy.tracer import check_dtype
from spmd.launch.environment import launch, launched_rank, lone_task, parents_rank
from spmd.launch.world import communicator_for
from spmd.mesh.block import Array, Shape
from spmd.mesh.notation import LayoutSpec, parse_layout, split_axes
from spmd.mesh.process_mesh import ProcessMesh, parse_mesh
from spmd.runtime.arrays import Borrowed, ShardedArray
from spmd.runtime.communicator import Communicator, Turn, require_same, shared_rows
from spmd.sim.virtual import VirtualCommunicator

MAX_DIMS = 64


def rank() -> int:
    """This process's rank in the job; 0 without mpirun."""
    return launched_rank() or parents_rank() or 0


def as_mesh(mesh: ProcessMesh | str) -> ProcessMesh:
    if not isinstance(mesh, ProcessMesh | str):
        raise Error(f"{mesh!r} is no mesh. Give spmd.ProcessMesh(dp=2, tp=2), or the text 'dp=2,tp=2'.")
    return parse_mesh(mesh) if isinstance(mesh, str) else mesh


def pick_communicator(mesh: ProcessMesh, comm: Any = None) -> Communicator:
    if comm is None and launched_rank() is None:
        if mesh.size > 1 and (note := lone_task() or (launch() and "The launcher started one process.")):
            warnings.warn(f"{note} This process runs all of {mesh!r} on virtual ranks.", stacklevel=2)
        return VirtualCommunicator(mesh.ranks)
    return communicator_for(mesh, comm)


def from_local(
    local: Array | Sequence[Array] | Callable[[int], Array],
    mesh: ProcessMesh | str,
    layout: LayoutSpec,
    shape: Sequence[int] | None = None,
    *,
    comm: Any = None,
) -> ShardedArray:
    """An array of which each rank already has its block. Every rank must call this.

    `local` is this rank's block. A list with every rank's block, or a function from a rank to its block,
    works on virtual ranks too. The global `shape` is found from the blocks unless it is given.
    """
    mesh = as_mesh(mesh)
    communicator = pick_communicator(mesh, comm)
    with Turn(communicator):
        return _from_blocks(local, mesh, layout, shape, communicator)


def _from_blocks(
    local: Any, mesh: ProcessMesh, layout: LayoutSpec, shape: Sequence[int] | None, communicator: Communicator
) -> ShardedArray:
    if callable(local):
        blocks = {rank: np.asarray(local(rank)) for rank in communicator.ranks}
    elif isinstance(local, list | tuple) and len(local) == mesh.size:
        blocks = {rank: np.asarray(local[mesh.ranks.index(rank)]) for rank in communicator.ranks}
    elif isinstance(local, np.ndarray | np.generic) and len(communicator.ranks) == 1:
        blocks = {communicator.ranks[0]: np.asarray(local)}
    else:
        raise Error(
            f"from_local needs a block for each of {mesh.size} ranks. Give this rank's array under mpirun, "
            "or else a list of all the blocks or a function from a rank to its block."
        )
    blocks = {rank: np.require(x, x.dtype.newbyteorder("="), "A") for rank, x in blocks.items()}
    dtype = next(iter(blocks.values())).dtype
    check_dtype(dtype, "The block")
    shapes = _all_shapes(blocks, mesh, communicator)
    whole = _global_shape(shapes, mesh, layout) if shape is None else tuple(shape)
    parsed = parse_layout(layout, mesh, whole, "the array")
    for rank, found in shapes.items():
        if found != (expected := parsed.block(rank).shape):
            raise Error(
                f"Rank {rank} has a block of shape {found}, but of {whole} as {str(parsed)!r} it holds "
                f"{expected}. A dim is cut into chunks of ceil(size / ranks), so only the last ranks hold less."
            )
    array = Borrowed(parsed, dtype, blocks, communicator, mesh)
    advice = f"Give them equal blocks, or a layout in place of {str(parsed)!r} that splits the array between them."
    require_same(communicator, f"from_local of {dtype}{list(whole)} as '{parsed}' on {mesh!r}")
    refuse_unequal_copies({"The block": array}, mesh, communicator, advice)
    return array


def _all_shapes(blocks: dict[int, Array], mesh: ProcessMesh, communicator: Communicator) -> dict[int, Shape]:
    """Every rank's shape, known to all, so that all refuse a bad block together."""
    own = {
        rank: [ord(x.dtype.kind) * 256 + x.itemsize, x.ndim, *x.shape, *[0] * (MAX_DIMS - x.ndim)]
        for rank, x in blocks.items()
    }
    rows = shared_rows(own, mesh, communicator, "from_local")
    if len({tuple(row[:2]) for row in rows.values()}) > 1:
        raise Error("The ranks' blocks differ in dtype or in their number of dimensions. Make them agree.")
    return {rank: tuple(row[2 : 2 + row[1]]) for rank, row in rows.items()}


def _global_shape(shapes: dict[int, Shape], mesh: ProcessMesh, layout: LayoutSpec) -> Shape:
    first = mesh.ranks[0]
    axes = split_axes(layout, mesh, len(shapes[first]))
    return tuple(sum(shapes[rank][dim] for rank in mesh.group(first, along)) for dim, along in enumerate(axes))
