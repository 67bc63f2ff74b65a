"""What a plan is predicted to cost, as text and as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spmd.planner.chosen import Chosen
from spmd.planner.memory import Memory
from spmd.planner.program import Collective, Compute
from spmd.report.names import trees_of
from spmd.report.text import size_text, time_text
from spmd.report.view import Row, View

# A part is named if it is at least this share of the whole.
LEAST_SHARE = 0.002


class Figure(NamedTuple):
    label: str
    value: str
    details: list[str]
    is_alarming: bool = False


class Group(NamedTuple):
    """What some collectives cost the rank that they cost most. `row` is the largest, and they move so many `values`."""

    row: Row
    times: int
    bytes: int
    seconds: float
    values: int


def sizes_text(sizes: Mapping[str, int], least: float = 0) -> str:
    ranked = sorted(sizes.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{kind} {size_text(size)}" for kind, size in ranked if size > least) or "nothing"


def memory_text(memory: Memory) -> str:
    return sizes_text(memory.peak_by_kind)


def gap(chosen: Chosen) -> float | None:
    """The share of the objective that a better plan could save at most."""
    if chosen.lower_bound is None:
        return None
    return 1 - chosen.lower_bound / chosen.objective if chosen.objective else 0.0


def argument_bytes(view: View) -> dict[str, int]:
    """What the fullest rank holds of arguments. Parameters and optimizer state are told apart where paths allow."""
    trees, memory = trees_of(view.program), view.chosen.memory
    found = dict.fromkeys(("parameters", "optimizer state") if trees.main else (), 0)
    for buffer in memory.buffers:
        if buffer.kind == "arguments" and (tree := trees.split(view.program.slots[buffer.slot].name)[0]):
            found["parameters" if tree == trees.main else "optimizer state"] += buffer.nbytes
    return found | {"other arguments" if found else "arguments": memory.peak_by_kind["arguments"] - sum(found.values())}


def peak_by_kind(view: View) -> dict[str, int]:
    rest = {kind: size for kind, size in view.chosen.memory.peak_by_kind.items() if kind != "arguments"}
    return argument_bytes(view) | rest


def figures(view: View) -> list[Figure]:
    chosen, program, step = view.chosen, view.program, view.timeline.seconds
    computing, communicating = view.seconds(communicating=False), view.seconds(communicating=True)
    bubble, waiting = view.timeline.bubble, max(0, step - computing - view.timeline.bubble)
    time = [
        f"{time_text(computing)} in ops, {time_text(waiting)} waiting{f', {time_text(bubble)} bubble' * bool(bubble)}"
    ]
    if communicating > 1.001 * waiting:
        time[0] += f"; collectives take {time_text(communicating)}"
    if (share := gap(chosen)) is not None:
        time.append(f"without overlap or fusion {time_text(chosen.objective)}, within {share:.2%} of the best possible")
    peak, limit = chosen.memory.peak_bytes, chosen.cap or program.cluster.memory
    is_over = bool(limit and peak > limit)
    room = [f"{'DOES NOT FIT' if is_over else 'fits'} in {size_text(limit)}"] if limit else []
    traffic = ", ".join(f"{axes} {size_text(size)}" for axes, size in view.bytes_by_axes.items())
    return [
        Figure("Step", time_text(step), time),
        Figure("Peak memory", size_text(peak), [*room, sizes_text(peak_by_kind(view), peak * LEAST_SHARE)], is_over),
        Figure("Received", size_text(program.bytes_received), [traffic or "no collectives"]),
        *_experts(view),
    ]


def _experts(view: View) -> list[Figure]:
    """A routed tensor is `[tokens, experts, ...]`, and has only the rows that were sent."""
    slots = view.program.slots
    products = (row for row in view.rows if isinstance(row.step, Compute) and row.step.op.flops)
    if not (routed := next((slots[x] for row in products for x in row.step.reads if slots[x].is_routed), None)):
        return []
    moves = [(row, x) for row, x in view.collectives if slots[row.step.reads[0]].is_routed]
    (tokens, own, *_), experts = routed.layout.block(routed.layout.mesh.ranks[0]).shape, routed.layout.shape[1]
    load = f"a rank has {own} of {experts}, each with {tokens * routed.density:,.0f} tokens of a micro-batch if even"
    load += f"; priced for {factor:g} times that" if (factor := view.program.cluster.imbalance) > 1 and moves else ""
    if not moves:
        return [Figure("Experts", "0 B", [load])]
    _, times, size, seconds, _ = grouped(view, moves)
    return [Figure("Experts", size_text(size), [f"{times:,} all-to-alls take {time_text(seconds)}", load])]


def costliest(view: View, most: int) -> tuple[list[Group], Group | None]:
    """Groups of one kind, line and pass: those that take longest, and all the others as one more."""
    alike: dict[object, list[tuple[Row, Collective]]] = {}
    for row, collective in view.collectives:
        alike.setdefault((row.title, row.step.backward, row.step.source), []).append((row, collective))
    ranked = sorted(alike.values(), key=lambda members: -round(grouped(view, members).seconds, 12))
    rest = [member for members in ranked[most:] for member in members]
    return [grouped(view, members) for members in ranked[:most]], grouped(view, rest) if rest else None


def grouped(view: View, members: Sequence[tuple[Row, Collective]]) -> Group:
    return Group(
        max(members, key=lambda member: member[1].bytes * member[1].count)[0],
        times=round(view.busiest([(row.mesh, x.count) for row, x in members])),
        bytes=round(view.busiest([(row.mesh, x.bytes * x.count) for row, x in members])),
        seconds=view.busiest([(row.mesh, row.seconds * row.rounds) for row, _ in members]),
        values=len({view.program.slots[row.step.reads[0]].name for row, _ in members}),
    )


def figures_json(view: View) -> dict[str, Any]:
    chosen = view.chosen
    return {
        "mesh": dict(zip(view.program.mesh.names, view.program.mesh.shape)),
        "cluster": view.program.cluster.name,
        "objective_s": chosen.objective,
        "lower_bound_s": chosen.lower_bound,
        "gap": gap(chosen),
        "step_s": view.timeline.seconds,
        "peak_bytes": chosen.memory.peak_bytes,
        "memory": (limit := chosen.cap or view.program.cluster.memory),
        "fits": not limit or chosen.memory.peak_bytes <= limit,
        "peak_bytes_by_kind": chosen.memory.peak_by_kind,
        "bytes_received": view.program.bytes_received,
        "bytes_by_axes": view.bytes_by_axes,
    }
