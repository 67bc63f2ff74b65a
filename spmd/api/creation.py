"""Makes sharded arrays: from plain ones, from files, or block by block with no whole copy."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from spmd.api.agreement import SAME_DATA, sampled_checksum
from spmd.api.arrays import as_mesh, pick_communicator
from spmd.api.host_memory import require_room
from spmd.api.lazy.array import ShardedArray
from spmd.api.lazy.recording import default_layout, distributed, root_of, stored
from spmd.api.lazy.tape import Tape, tape_for
from spmd.api.team import Team
from spmd.errors import Error
from spmd.files import FilePath
from spmd.frontend.numpy.api.shapes import as_shape
from spmd.frontend.numpy.tracer import check_class, check_dtype
from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.notation import LayoutSpec, parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import dtype_named
from spmd.runtime.arrays import moved, reshard_blocks
from spmd.runtime.communicator import require_same

Mesh = ProcessMesh | str


def _tape(mesh: Mesh, comm: Any) -> Tape:
    return tape_for(mesh := as_mesh(mesh), pick_communicator(mesh, comm), ShardedArray)


def _layout(tape: Tape, layout: LayoutSpec | None, shape: Shape) -> DistAttr:
    found = default_layout(tape.mesh, shape) if layout is None else parse_layout(layout, tape.mesh, shape, "the array")
    if found.has_halo:
        raise Error(f"The layout {found} has ranges, which only a plan may use. Split it plainly.")
    return found


def asarray(
    x: Any, mesh: Mesh, layout: LayoutSpec | None = None, *, dtype: Any = None, comm: Any = None
) -> ShardedArray:
    """A sharded copy of an array that every rank has. A `ShardedArray` that already lies so is returned as it is.

    By default all axes of the mesh split the first dim that shares out well.
    """
    tape = _tape(mesh, comm)
    if (
        isinstance(x, ShardedArray)
        and (own := root_of(x)._tape).communicator.checks is tape.communicator.checks
        and own.mesh.size == tape.mesh.size
    ):
        x = x if dtype is None else x.astype(dtype_named(dtype), copy=False)  # type: ignore[attr-defined]
        if own.mesh == tape.mesh and (layout is None or x.layout == _layout(tape, layout, x.shape)):
            return x
        blocks = moved(stored(x), target := _layout(tape, layout, x.shape))
        return ShardedArray(
            target, x.dtype, {rank: y.copy() for rank, y in blocks.items()}, tape.communicator, tape.mesh
        )
    check_class(x)
    whole = np.asarray(x, None if dtype is None else dtype_named(dtype))
    check_dtype(whole.dtype, "The array")
    target = _layout(tape, layout, whole.shape)
    with tape.lock:
        occasion = f"asarray of {whole.dtype}{list(whole.shape)} as '{target}' on {tape.mesh!r}"
        if (checks := tape.communicator.checks) and not checks.compare(occasion, sampled_checksum(whole)):
            raise Error(
                f"The array differs between the ranks, as it does if its random numbers have no seed. {SAME_DATA}"
            )
        return distributed(tape, whole, target)


def load_npy(path: FilePath, mesh: Mesh, layout: LayoutSpec | None = None, *, comm: Any = None) -> ShardedArray:
    """Reads a `.npy` file, each rank only its own block. `np.save` writes one in the same way."""
    tape, opened = _tape(mesh, comm), []

    def open_it(rank: int) -> int:
        if Path(path).exists() and not Path(path).is_file():
            raise Error(f"{path} is no regular file. Give the path of a .npy file.")
        try:
            opened.append(np.lib.format.open_memmap(path, "r"))
        except (ValueError, EOFError, OverflowError, TypeError, SyntaxError) as error:
            raise Error(f"{path} is no whole .npy file of numbers ({error}). Write it with np.save.") from None
        return zlib.crc32(f"{opened[0].dtype}{opened[0].shape}".encode())

    with tape.lock:
        if len({*Team(tape.mesh, tape.communicator).each(open_it, f"Cannot read {path}: {{}}.").values()}) > 1:
            raise Error(f"{path} differs between the hosts. Give every rank the same file.")
        check_dtype(opened[0].dtype, str(path))
        return distributed(tape, opened[0], _layout(tape, layout, opened[0].shape))


def _made(
    make: Callable[[Block], Array], shape: Any, dtype: Any, facts: object, mesh: Mesh, layout: Any, comm: Any
) -> ShardedArray:
    tape, shape, dtype = _tape(mesh, comm), as_shape(shape), dtype_named(dtype)
    check_dtype(dtype, "The array")
    if min(shape, default=0) < 0:
        raise Error(f"The shape {shape} has a negative size. Give sizes of 0 or more.")
    target, communicator = _layout(tape, layout, shape), tape.communicator
    require_room(target.largest_block * dtype.itemsize * len(communicator.ranks), "The array needs")
    with tape.lock:
        require_same(communicator, f"a new {dtype}{list(shape)} as '{target}' on {tape.mesh!r}", repr(facts))
        own = (rank for rank in communicator.ranks if rank in target.mesh)
        blocks = {rank: np.require(make(target.block(rank)), dtype, ("C", "W")) for rank in own}
        return ShardedArray(
            target, dtype, reshard_blocks(blocks, target.reduced, target, dtype, communicator), communicator, tape.mesh
        )


def full(
    shape: Any, fill_value: Any, dtype: Any = None, *, mesh: Mesh, layout: LayoutSpec | None = None, comm: Any = None
) -> ShardedArray:
    """As `np.full`. Each rank makes only its own block, here and in the other constructors."""
    fill = np.asarray(fill_value, None if dtype is None else dtype_named(dtype))

    def block(at: Block) -> Array:
        return np.array(at.take(np.broadcast_to(fill, at.global_shape)), order="C")

    return _made(block, shape, fill.dtype, sampled_checksum(fill), mesh, layout, comm)


def zeros(
    shape: Any, dtype: Any = float, *, mesh: Mesh, layout: LayoutSpec | None = None, comm: Any = None
) -> ShardedArray:
    return _made(lambda at: np.zeros(at.shape, dtype_named(dtype)), shape, dtype, 0, mesh, layout, comm)


# Ranks that hold the same block must hold the same values.
empty = zeros


def ones(
    shape: Any, dtype: Any = float, *, mesh: Mesh, layout: LayoutSpec | None = None, comm: Any = None
) -> ShardedArray:
    return full(shape, 1, dtype_named(dtype), mesh=mesh, layout=layout, comm=comm)


def fromfunction(
    function: Callable[..., Any],
    shape: Any,
    *,
    dtype: Any = float,
    mesh: Mesh,
    layout: LayoutSpec | None = None,
    comm: Any = None,
) -> ShardedArray:
    """As `np.fromfunction`, for a function that computes each element from its own indices alone."""

    def block(at: Block) -> Array:
        grids = np.meshgrid(*(at.indices(dim).astype(dtype) for dim in range(len(at.dims))), indexing="ij", copy=False)
        return np.array(np.broadcast_to(function(*grids), at.shape), order="C")

    with np.errstate(all="ignore"):
        like = block(Block.whole(tuple(min(size, 1) for size in as_shape(shape))))
    return _made(block, shape, like.dtype, None, mesh, layout, comm)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    *,
    mesh: Mesh,
    layout: LayoutSpec | None = None,
    comm: Any = None,
) -> ShardedArray:
    shape = N, N if M is None else M
    return _made(lambda at: at.indices(0)[:, None] + k == at.indices(1), shape, dtype, k, mesh, layout, comm)


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    mesh: Mesh,
    layout: LayoutSpec | None = None,
    comm: Any = None,
) -> ShardedArray:
    start, stop = (0, start) if stop is None else (start, stop)
    if not step:
        raise Error("The step of arange is 0. Give another.")
    dtype = np.result_type(np.intp, *map(np.asarray, (start, stop, step))) if dtype is None else dtype_named(dtype)
    count = max(
        -((start - stop) // step)
        if all(isinstance(x, int) for x in (start, stop, step))
        else int(np.ceil((stop - start) / step)),
        0,
    )
    # NumPy steps by the difference of its first two elements, as they are rounded.
    first, second = np.array([start, start + step * (count > 1)]).astype(dtype)[:, None]
    return _made(
        lambda at: first + at.indices(0).astype(dtype) * (second - first),
        count,
        dtype,
        (start, step),
        mesh,
        layout,
        comm,
    )


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    *,
    mesh: Mesh,
    layout: LayoutSpec | None = None,
    comm: Any = None,
) -> ShardedArray:
    wide, steps = np.linspace(start, stop, 2).dtype, max(operator.index(num) - endpoint, 1)
    low, high = np.array([start, stop], wide)

    def block(at: Block) -> Array:
        indices = at.indices(0)
        values = np.where(indices == steps, high, indices.astype(wide) * ((high - low) / steps) + low)
        return np.floor(values) if dtype is not None and np.issubdtype(dtype, np.integer) else values

    return _made(block, num, wide if dtype is None else dtype, (start, stop, endpoint), mesh, layout, comm)
