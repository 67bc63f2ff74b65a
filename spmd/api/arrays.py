"""The choice between MPI and virtual ranks, and arrays made from each rank's own data."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spmd.api.agreement import refuse_unequal_copies
from spmd.api.lazy.array import ShardedArray
from spmd.errors import Error
from spmd.frontend.numpy.tracer import check_dtype
from spmd.launch.environment import launch, launched_rank, lone_task, parents_rank
from spmd.launch.world import communicator_for
from spmd.mesh.block import Array, Shape
from spmd.mesh.cluster import ONE_HOST
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.hops import Hop
from spmd.mesh.notation import LayoutSpec, parse_layout, split_axes
from spmd.mesh.process_mesh import ProcessMesh, parse_mesh
from spmd.runtime.collectives import Leg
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
    works on virtual ranks too. The global `shape` is found from the blocks unless it is given. Blocks of other
    sizes than the layout has are shared out anew.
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
    is_even = all(found == parsed.block(rank).shape for rank, found in shapes.items())
    given = parsed if is_even else _with_sizes(parsed, shapes)
    array = ShardedArray(given, dtype, blocks, communicator, mesh)
    array._is_borrowed = True
    advice = f"Give them equal blocks, or a layout in place of {str(parsed)!r} that splits the array between them."
    require_same(communicator, f"from_local of {dtype}{list(whole)} as '{parsed}' on {mesh!r}")
    refuse_unequal_copies({"The block": array}, mesh, communicator, advice)
    if is_even:
        return array
    even = {rank: np.empty(parsed.block(rank).shape, dtype) for rank in blocks}
    communicator.carry_out([Leg(Hop("exchange", given, parsed, parsed.split_axes), blocks, even)], ONE_HOST)
    return ShardedArray(parsed, dtype, even, communicator, mesh)


def _with_sizes(layout: DistAttr, shapes: dict[int, Shape]) -> DistAttr:
    """The layout in which the ranks' blocks have these shapes, and follow each other along the dims that it splits."""
    mesh, dims = layout.mesh, [*layout.dims]
    for index, (factor, *others) in enumerate(layout.dims):
        sizes = {mesh.position(mesh.coords(rank), factor.axes): shape[index] for rank, shape in shapes.items()}
        if not others and factor.axes and sum(sizes.values()) == factor.size:
            edges = itertools.accumulate((sizes[position] for position in sorted(sizes)), initial=0)
            dims[index] = (factor._replace(spans=tuple(itertools.pairwise(edges))),)
    found = DistAttr(mesh, tuple(dims), layout.partial, layout.reduction)
    for rank, shape in shapes.items():
        if shape != (expected := found.block(rank).shape):
            raise Error(
                f"Rank {rank} has a block of shape {shape}, but of {layout.shape} as {str(layout)!r} it holds "
                f"{expected}. The blocks must fit together, and add up to that shape."
            )
    return found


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
