"""Results whose sizes depend on the data. Each rank works on its rows, and the results are then shared out evenly."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spmd.api.lazy.recording import as_operand, assign, distributed, outer_frame, root_of, stored, whole
from spmd.api.lazy.tape import Lazy, Tape
from spmd.mesh.block import Array, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import Factor, chunk_spans
from spmd.mesh.process_mesh import ProcessMesh
from spmd.runtime.arrays import blocks_of, moved
from spmd.runtime.collectives import Blocks, Message
from spmd.runtime.communicator import shared_rows

# Each rank gives this many of its sorted values for every rank, from which the bounds between the ranks are picked.
SAMPLES = 4


def by_rows(mesh: ProcessMesh, shape: Shape) -> DistAttr:
    return DistAttr(mesh, tuple((Factor(size, mesh.names * (dim == 0)),) for dim, size in enumerate(shape)))


def _row_counts(mesh: ProcessMesh, size: int) -> list[int]:
    return [stop - start for start, stop in chunk_spans(Factor(size, mesh.names), mesh)]


def rows_of(tape: Tape, x: Any) -> Blocks:
    """Each rank's rows. They may be the array's own memory."""
    layout = by_rows(tape.mesh, x.shape)
    return (
        moved(stored(x), layout)
        if isinstance(x := as_operand(tape, x), Lazy)
        else blocks_of(x, layout, tape.communicator)
    )


def from_rows(tape: Tape, blocks: Blocks, size: int) -> Any:
    like = next(iter(blocks.values()))
    x = tape.kind(by_rows(tape.mesh, (size, *like.shape[1:])), like.dtype, blocks, tape.communicator, tape.mesh)
    x._tape = tape
    return x


def _shared(tape: Tape, own: Mapping[int, Sequence[int]]) -> Array:
    return np.array([*shared_rows(own, tape.mesh, tape.communicator, "the sizes of a result").values()])


def _exchanged(tape: Tape, parts: Blocks, counts: Array) -> dict[int, Array]:
    """The rank in place a gives the next `counts[a, b]` of its rows to that in place b, which joins them in order."""
    ranks, sends, receives = tape.mesh.ranks, list[Message](), list[Message]()
    found = {rank: np.empty((counts[:, ranks.index(rank)].sum(), *x.shape[1:]), x.dtype) for rank, x in parts.items()}
    for rank, part in parts.items():
        outgoing = np.split(part, counts[own := ranks.index(rank)].cumsum()[:-1])
        for other, given, place in zip(ranks, outgoing, np.split(found[rank], counts[:, own].cumsum()[:-1])):
            if other == rank:
                place[...] = given
                continue
            sends += [Message(rank, other, given)] * bool(given.size)
            receives += [Message(other, rank, place)] * bool(place.size)
    tape.communicator.exchange(sends, receives)
    return found


def _recut(tape: Tape, parts: Blocks, old: Any, new: Any) -> dict[int, Array]:
    """Keeps the rows' order, and changes how many each rank has."""
    a, b = np.cumsum(old)[:, None], np.cumsum(new)
    return _exchanged(tape, parts, np.maximum(np.minimum(a, b) - np.maximum(a - np.array(old)[:, None], b - new), 0))


def joined(tape: Tape, parts: Blocks) -> Any:
    """The ranks' parts, of any lengths, one after another."""
    with tape.lock:
        counts = _shared(tape, {rank: [len(x)] for rank, x in parts.items()})[:, 0]
        return from_rows(tape, _recut(tape, parts, counts, _row_counts(tape.mesh, size := int(counts.sum()))), size)


def _check_mask(x: Lazy, mask: Any) -> None:
    if mask.shape != x.shape[: mask.ndim]:
        raise IndexError(f"boolean index of shape {mask.shape} did not match indexed array of shape {x.shape}")


def selected(x: Lazy, mask: Any) -> Any:
    """`x[mask]`."""
    _check_mask(x, mask)
    masks = rows_of(tape := root_of(x)._tape, mask)
    return joined(tape, {rank: block[masks[rank]] for rank, block in rows_of(tape, x).items()})


def assign_selected(x: Lazy, mask: Any, new: Any) -> None:
    """`x[mask] = new`, where `new` has a row for each element that is selected."""
    _check_mask(x, mask)
    with (tape := root_of(x)._tape).lock:
        masks, blocks = rows_of(tape, mask), {rank: block.copy() for rank, block in rows_of(tape, x).items()}
        counts = _shared(tape, {rank: [int(own.sum())] for rank, own in masks.items()})[:, 0]
        if new.ndim != x.ndim - mask.ndim + 1 or len(new) != counts.sum():
            raise ValueError(
                f"cannot assign values of shape {new.shape} to the {counts.sum()} places where the mask is true"
            )
        for rank, values in _recut(tape, rows_of(tape, new), _row_counts(tape.mesh, len(new)), counts).items():
            blocks[rank][masks[rank]] = values
        assign(x, from_rows(tape, blocks, x.shape[0]), outer_frame())


def argwhere(x: Lazy) -> Any:
    tape, parts = root_of(x)._tape, {}
    for rank, block in rows_of(tape, x).items():
        parts[rank] = np.argwhere(block)
        parts[rank][:, 0] += by_rows(tape.mesh, x.shape).block(rank).dims[0][0].start
    return joined(tape, parts)


def sample_sort(x: Lazy, gives_order: bool) -> Any:
    """A stable sort of a vector, or its order. A rank sorts its block, and then the values between two bounds."""
    tape, (size,) = root_of(x)._tape, x.shape
    ranks, sizes = tape.mesh.ranks, _row_counts(tape.mesh, size)
    if not size:
        return distributed(tape, np.empty(0, np.intp if gives_order else x.dtype))
    with tape.lock:
        blocks, starts = rows_of(tape, x), dict(zip(ranks, itertools.accumulate(sizes, initial=0)))
        orders = {rank: np.argsort(block, kind="stable") for rank, block in blocks.items() if gives_order}
        values = {rank: block[orders[rank]] if gives_order else np.sort(block) for rank, block in blocks.items()}
        places = [np.arange(0, n, -(-sizes[0] // (SAMPLES * len(ranks)))) for n in sizes]
        samples = whole(joined(tape, {rank: own[places[ranks.index(rank)]] for rank, own in values.items()}))
        holders, positions = np.repeat(np.arange(len(ranks)), [*map(len, places)]), np.concatenate(places)
        picks = np.argsort(samples, kind="stable")[np.arange(1, len(ranks)) * len(samples) // len(ranks)]
        lengths = {}
        for rank, own in values.items():
            # Values that equal a bound are told apart by where they lie, so that many equal ones are shared out too.
            left, right = (np.searchsorted(own, samples[picks], side) for side in ("left", "right"))
            side = np.sign(holders[picks] - ranks.index(rank))
            lengths[rank] = np.diff([0, *np.choose(side + 1, [left, positions[picks], right]), len(own)]).tolist()
        values = _exchanged(tape, values, counts := _shared(tape, lengths))
        if not gives_order:
            return joined(tape, {rank: np.sort(own) for rank, own in values.items()})
        orders = _exchanged(tape, {rank: order + starts[rank] for rank, order in orders.items()}, counts)
        return joined(tape, {rank: orders[rank][np.argsort(own, kind="stable")] for rank, own in values.items()})
