"""A plan step by step: every op with its layouts and every collective with its reason, or one rank's part of that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.hops import SEND, Hop
from spmd.planner.program import Move
from spmd.report.summary import fusions, headline, title
from spmd.report.text import GAP, WIDTH, Aside, Heading, Traffic, columns, listed, size_text, table, wrapped
from spmd.report.view import Loop, Row, View, rank_list
from spmd.rules.value import TensorType

MOST_OPERANDS, MOST_RUNS = 12, 3


def listing(view: View) -> list[str]:
    def where(layout: DistAttr) -> list[str]:
        return [view.holders(layout.mesh)] * (len(view.meshes) > 1)

    def held(slot: int) -> list[str]:
        return [view.type_text(slot), view.layout_text(slot), *where(view.program.slots[slot].layout)]

    def collective(row: Row, step: Move) -> list[str]:
        size = size_text(view.program.collectives[row.number or 0].bytes)
        return [f"{row.title}: {_change(view, step)}, {size}", step.why]

    steps = _steps(view, view.rows, held, collective)
    ends = _ends("Arguments", view.program.inputs, held), _ends("Results", view.program.outputs, held)
    return [*headline(view), *fusions(view), *ends[0], "", Heading("Steps"), *steps, *ends[1]]


def program_of(view: View, rank: int) -> list[str]:
    """What one rank does, with the shapes of its own blocks."""
    program, rows = view.program, _rows_of(view, rank)

    def held(slot: int) -> list[str]:
        return [str(TensorType(program.slots[slot].layout.block(rank).shape, program.slots[slot].dtype))]

    def placed(slot: int) -> list[str]:
        return [*held(slot), block_text(program.slots[slot].layout, rank)]

    def collective(row: Row, step: Move) -> list[str]:
        (source, target), size = (step.hop.source.mesh, step.hop.target.mesh), _received(view, step, rank)
        name = program.slots[step.reads[0]].name
        peers = _peers(step.hop, rank)
        if rank not in target:
            return [f"send {name} to {rank_list(peers)}"]
        action = f"{row.name} {name} with" if source == target else f"receive {name} from"
        return [f"{action} {rank_list(peers)}: gets {size_text(size)}, holds {held(step.writes[0])[0]}"]

    def own(slots: Mapping[str, int]) -> dict[str, int]:
        return {path: slot for path, slot in slots.items() if rank in program.slots[slot].layout.mesh}

    coords = program.mesh.coords(rank)
    total = sum(_received(view, row.step, rank) * row.rounds for row in rows if isinstance(row.step, Move))
    return [
        Heading(title(view)),
        f"Rank {rank} is at {', '.join(f'{x}={n}' for x, n in coords.items())}, and receives {size_text(total)}.",
        *_ends("Its blocks of the arguments", own(program.inputs), placed),
        "",
        Heading("Its steps"),
        *_steps(view, rows, held, collective),
        *_ends("Its blocks of the results", own(program.outputs), placed),
    ]


def steps_json(view: View, rank: int | None) -> list[dict[str, Any]]:
    """With a rank, only its steps, and the shapes of its blocks."""

    def tensor(index: int) -> dict[str, Any]:
        name, dtype, layout, *_ = view.program.slots[index]
        shape = layout.shape if rank is None else layout.block(rank).shape if rank in layout.mesh else None
        return {"name": name, "dtype": str(dtype), "shape": shape, "layout": str(layout)}

    return [
        {
            "op": row.name,
            "reads": [view.program.slots[slot].name for slot in row.step.reads],
            "writes": [tensor(slot) for slot in row.step.writes],
            "collective": row.number,
            "source": str(row.step.source or ""),
            "count": row.rounds,
            "seconds": row.seconds,
        }
        for row in (view.rows if rank is None else _rows_of(view, rank))
    ]


def block_text(layout: DistAttr, rank: int) -> str:
    """The indices that a rank holds, like `[0:4, :, 0:8+16:24]`."""
    block, dims = layout.block(rank), []
    for dim, size in enumerate(layout.shape):
        if block.shape[dim] in (0, size):
            dims.append(":" if block.shape[dim] == size else "0:0")
            continue
        starts, length = block.runs(dim)
        runs = [f"{start}:{start + length}" for start in starts[:MOST_RUNS].tolist()]
        dims.append("+".join(runs) + "+..." * (len(starts) > MOST_RUNS))
    return f"[{', '.join(dims)}]{f' (part of a {layout.reduction})' * bool(layout.partial)}"


def _rows_of(view: View, rank: int) -> list[Row]:
    if rank not in (mesh := view.program.mesh):
        raise Error(f"The mesh {mesh} has no rank {rank}. Give one of its {rank_list(mesh.ranks)}.")
    meshes = {slot.layout.mesh for slot in view.program.slots}
    own = {mesh for mesh in meshes if rank in mesh}
    return [row for row in view.rows if row.mesh in own or (row.hop and row.hop.source.mesh in own)]


def _peers(hop: Hop, rank: int) -> Sequence[int]:
    source, target = hop.source.mesh, hop.target.mesh
    if source == target:
        return source.group(rank, hop.axes)
    own, other = (target, source) if rank in target else (source, target)
    # Between two stages, each rank has one peer.
    return [other.ranks[own.ranks.index(rank)]] if hop.kind == SEND else other.ranks


def _received(view: View, step: Move, rank: int) -> int:
    hop: Hop = step.hop
    if rank not in (mesh := hop.target.mesh):
        return 0
    counts = np.broadcast_to(hop.received, mesh.shape)
    return round(int(counts.flat[mesh.ranks.index(rank)]) * view.program.slots[step.reads[0]].itemsize)


def _ends(heading: str, slots: Mapping[str, int], held: Callable[[int], list[str]]) -> list[str]:
    rows = [(path, *held(slot)) for path, slot in slots.items()]
    lines = table(rows)
    if any(columns(line) > WIDTH for line in lines):
        lines = [line for path, *facts in rows for line in _pair(path, GAP.join(facts), "  ")]
    return ["", Heading(heading), *lines]


def _pair(first: str, second: str, indent: str) -> list[str]:
    line = f"{indent}{first}{GAP}{second}".rstrip()
    return [line] if columns(line) <= WIDTH else [indent + first, f"{indent}    {second}"]


def _change(view: View, step: Move) -> str:
    source, target = step.hop.source, step.hop.target
    elsewhere = f" on {view.holders(target.mesh)}" * (source.mesh != target.mesh)
    return f"{view.program.slots[step.reads[0]].name} [{source}] -> [{target}]{elsewhere}"


def _steps(
    view: View, rows: Sequence[Row], held: Callable[[int], list[str]], collective: Callable[[Row, Move], list[str]]
) -> Iterator[str]:
    loops: tuple[Loop, ...] = ()
    for row in rows:
        for depth, loop in enumerate(row.loops):
            if loops[: depth + 1] != row.loops[: depth + 1]:
                order = ", in the order of the pipeline" * loop.is_pipeline + ", once for each layer" * loop.is_layers
                yield f"{'  ' * (depth + 1)}repeat {loop.rounds} times{order}"
        step, loops, indent = row.step, row.loops, "  " * (len(row.loops) + 1)
        if not isinstance(step, Move):
            names, operands = (
                listed((view.program.slots[slot].name for slot in side), MOST_OPERANDS)
                for side in (step.writes, step.reads)
            )
            made = listed((" ".join(held(slot)) for slot in step.writes), MOST_OPERANDS)
            yield from _pair(f"{names} = {row.name}({operands})", f"{made}{GAP}{step.source or ''}".rstrip(), indent)
        elif row.number is None:
            yield f"{indent}{row.name} {_change(view, step)}"
        else:
            first, *reasons = collective(row, step)
            yield Traffic(f"{indent}* {row.number}. {first}")
            yield from (Aside(line) for reason in reasons for line in wrapped(reason, indent + "    "))
