"""What differs between two plans, and what that costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spmd.report.figures import figures_json, grouped, peak_by_kind
from spmd.report.names import folded, trees_of, under_layers
from spmd.report.text import Aside, Heading, size_text, table, time_text
from spmd.report.view import View

MOST_LAYOUTS, MOST_KINDS = 20, 10
ABSENT = "-"


def difference(a: View, b: View, label: str) -> list[str]:
    """`label` says how the second plan was asked for."""
    lines = [Heading(f"A: {_title(a)}"), Heading(f"B: {_title(b)}, from {label}")]
    return lines + _costs(a, b) + _layouts(a, b) + _collectives(a, b)


def difference_json(a: View, b: View) -> dict[str, Any]:
    """The figures of the second plan, and each layout and kind of collective that differs, as a pair."""
    traffic = {
        kind: [dict(zip(("count", "bytes", "seconds"), x)) for x in pair] for kind, pair in _traffic(a, b).items()
    }
    return figures_json(b) | {"layouts": _changed(a, b), "collectives": traffic}


def _title(view: View) -> str:
    return f"{view.name} on {view.program.mesh}, for {view.program.cluster.name}"


def _signed(change: float, show: Callable[[float], str]) -> str:
    return f"{'+' if change > 0 else '-'}{show(abs(change))}" if abs(change) > 1e-12 else ""


def _costs(a: View, b: View) -> list[str]:
    def row(label: str, old: float, new: float, show: Callable[[float], str]) -> tuple[str, ...]:
        change = _signed(new - old, show)
        return label, show(old), show(new), change, f"{new / old - 1:+.0%}" if old and change else ""

    def parts(old: dict[str, int], new: dict[str, int]) -> list[tuple[str, ...]]:
        pairs = {key: (old.get(key, 0), new.get(key, 0)) for key in old | new}
        return [row(f"  {key}", *pair, size_text) for key, pair in pairs.items() if pair[0] != pair[1]]

    head, *body = table(
        [
            ("", "A", "B", "change", ""),
            row("Step", a.timeline.seconds, b.timeline.seconds, time_text),
            row("  ops", a.seconds(communicating=False), b.seconds(communicating=False), time_text),
            row("  collectives", a.seconds(communicating=True), b.seconds(communicating=True), time_text),
            row("Peak memory", a.chosen.memory.peak_bytes, b.chosen.memory.peak_bytes, size_text),
            *parts(peak_by_kind(a), peak_by_kind(b)),
            row("Received", a.program.bytes_received, b.program.bytes_received, size_text),
            *parts(a.bytes_by_axes, b.bytes_by_axes),
        ],
        right=range(1, 5),
    )
    return ["", Aside(head), *body]


def _changed(a: View, b: View) -> dict[str, tuple[str, str]]:
    def layouts(view: View) -> dict[str, str]:
        staged = len(view.meshes) > 1
        return {
            path: view.layout_text(slot) + f" on {view.holders(view.program.slots[slot].layout.mesh)}" * staged
            for path, slot in view.program.by_path({**view.program.inputs, **view.program.outputs}).items()
        }

    old, new = layouts(a), layouts(b)
    return {x: (old.get(x, ABSENT), new.get(x, ABSENT)) for x in old | new if old.get(x) != new.get(x)}


def _layouts(a: View, b: View) -> list[str]:
    changed, trees = _changed(a, b), trees_of(a.program)
    facts: dict[str, tuple[str, ...]] = {}
    for path, pair in changed.items():
        # Optimizer state that changes with its parameter, and a result that changes with its argument, are no news.
        tree, leaf = trees.split(path)
        models = [f"{trees.main}.{leaf}"] * (tree in trees.alike) + [path.partition(".")[2]] * (
            path in a.program.outputs
        )
        if all(changed.get(model) != pair for model in models):
            facts[path] = pair
    if not (rows := [*folded(facts, trees.main).values()]):
        return ["", "The arguments and results have the same layouts."]
    head, *body = table([("", "A", "B"), *under_layers(rows[:MOST_LAYOUTS])])
    hidden = [Aside(f"  and {len(rows) - MOST_LAYOUTS} more")] * (len(rows) > MOST_LAYOUTS)
    return ["", Heading("Layouts that differ"), Aside(head), *body, *hidden]


def _traffic(a: View, b: View) -> dict[str, list[tuple[float, ...]]]:
    """For each kind of collective that differs, its count, bytes and seconds in each plan."""

    def totals(view: View, kind: str) -> tuple[float, ...]:
        own = [(row, x) for row, x in view.collectives if row.title == kind]
        if not own:
            return 0, 0, 0.0
        group = grouped(view, own)
        return group.times, group.bytes, round(group.seconds, 12)

    kinds = dict.fromkeys(row.title for view in (a, b) for row, _ in view.collectives)
    return {kind: pair for kind in kinds if (pair := [totals(a, kind), totals(b, kind)])[0] != pair[1]}


def _collectives(a: View, b: View) -> list[str]:
    ranked = sorted(_traffic(a, b).items(), key=lambda item: -abs(item[1][1][2] - item[1][0][2]))
    if not ranked:
        return ["", "The collectives are alike in kind, number and size."]
    rows = [
        (kind, *(f"{n:.0f} x, {size_text(size)}" if n else ABSENT for n, size, _ in pair), _signed(change, time_text))
        for kind, pair in ranked[:MOST_KINDS]
        for change in [pair[1][2] - pair[0][2]]
    ]
    head, *body = table([("", "A", "B", "time"), *rows], right=(1, 2, 3))
    hidden = [Aside(f"  and {len(ranked) - MOST_KINDS} more")] * (len(ranked) > MOST_KINDS)
    return ["", Heading("Collectives that differ"), Aside(head), *body, *hidden]
