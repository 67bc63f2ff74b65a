"""A plan on one screen, with repeated layers folded, and as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spmd.report.figures import costliest, figures, figures_json
from spmd.report.names import folded, trees_of, under_layers
from spmd.report.stages import stage_lines, stages_json
from spmd.report.text import Alarm, Aside, Heading, counted, listed, size_text, table, time_text, wrapped
from spmd.report.view import View

MOST_ARGUMENTS, MOST_COLLECTIVES, MOST_SOURCES = 20, 5, 3


def summary(view: View) -> list[str]:
    heading, rows, notes = arguments(view, with_state=False)
    shown = under_layers([*rows.values()][:MOST_ARGUMENTS])
    notes = [f"and {len(rows) - MOST_ARGUMENTS} more"] * (len(rows) > MOST_ARGUMENTS) + notes
    stages = stage_lines(view.program, view.timeline)
    lines = [*headline(view), *[""] * bool(stages), *stages, "", Heading(heading), *table(shown)]
    return lines + [Aside(f"  {note}") for note in notes] + _collectives(view)


def headline(view: View) -> list[str]:
    lines: list[str] = [Heading(title(view)), Aside(scope(view))]
    found = figures(view)
    for start, figure in zip(table([x[:2] for x in found], right=[1]), found):
        own = wrapped("; ".join(figure.details), f"{start}  ", " " * (len(start) + 2))
        lines += map(Alarm, own) if figure.is_alarming else own
    return lines


def title(view: View) -> str:
    return f"Plan of {view.name} on {view.program.mesh} ({counted(view.program.mesh.size, 'rank')})"


def scope(view: View) -> str:
    ops = sum(not row.hop for row in view.rows)
    at = f" at {', '.join(f'{symbol}={size}' for symbol, size in view.sizes.items())}" if view.sizes else ""
    sizes = f"{counted(ops, 'op')}, {counted(len(view.collectives), 'collective')}"
    return f"{sizes}. Predicted for one rank on {view.program.cluster.name}{at}:"


def fusions(view: View) -> list[str]:
    """Each pattern that fired, how often, and at which lines."""
    places: dict[str, list[str]] = {}
    for pattern, source in view.program.fused:
        places.setdefault(pattern, []).append(str(source or ""))
    shown = {pattern: listed(filter(None, dict.fromkeys(own)), MOST_SOURCES) for pattern, own in places.items()}
    return [f"Fused: {len(places[pattern])} x {pattern}{' at ' * bool(at)}{at}" for pattern, at in shown.items()]


def arguments(view: View, with_state: bool) -> tuple[str, dict[str, tuple[str, ...]], list[str]]:
    """A title, rows of a name, a type and a layout, and notes on what the rows leave out.

    Optimizer state gets rows only if asked, and only where its layouts are not those of its parameters.
    """
    program, trees = view.program, trees_of(view.program)
    facts: dict[str, tuple[str, ...]] = {}
    differing: set[str] = set()
    for path, slot in program.inputs.items():
        (tree, leaf), layout = trees.split(path), program.slots[slot].layout
        if tree in trees.alike:
            if layout == program.slots[program.inputs[f"{trees.main}.{leaf}"]].layout:
                continue
            differing.add(tree)
        # Counters and the like would crowd out the parameters.
        is_minor = trees.main and not tree and layout.shape in ((), (1,))
        if not is_minor and (with_state or tree not in trees.alike):
            where = [view.holders(layout.mesh)] * (len(view.meshes) > 1 and not view.stages)
            facts[path] = (view.type_text(slot), view.layout_text(slot), *where)
    kinds = {"Laid out like the parameters": False, "In layouts of their own": True}
    notes = [
        f"{label}: {', '.join(own)}"
        for label, differs in kinds.items()
        if (own := [tree for tree in trees.alike if (tree in differing) == differs])
    ]
    return f"Parameters ({trees.main}) and inputs" if trees.main else "Arguments", folded(facts, trees.main), notes


def _collectives(view: View) -> list[str]:
    groups, rest = costliest(view, MOST_COLLECTIVES)
    if not groups:
        return []
    rows = [("no.", "", "times", "received", "time", "from")]
    for row, times, size, seconds, _ in groups:
        origin = view.origin(row) + " back" * row.step.backward
        rows.append((str(row.number), row.title, str(times), size_text(size), time_text(seconds), origin))
    if rest:
        rows.append(("", "all others", str(rest.times), size_text(rest.bytes), time_text(rest.seconds), ""))
    head, *body = table(rows, right=(0, 2, 3, 4))
    named = (
        view.program.slots[x.row.step.reads[0]].name + f" and {x.values - 1} more" * (x.values > 1) for x in groups
    )
    names = [[Aside(" " * 7 + name)] for name in named]
    lines = (line for own, name in zip(body, [*names, []]) for line in (own, *name))
    return ["", Heading("Costliest collectives"), Aside(head), *lines]


def as_json(view: View) -> dict[str, Any]:
    program = view.program

    def layouts(slots: Mapping[str, int]) -> dict[str, str]:
        texts = {slot: str(program.slots[slot].layout) for slot in slots.values()}
        return {path: texts[slot] for path, slot in program.by_path(slots).items()}

    return (
        figures_json(view)
        | stages_json(program, view.timeline)
        | {
            "layouts": layouts(program.inputs),
            "out_layouts": layouts(program.outputs),
            "fused": [{"pattern": name, "source": str(source or "")} for name, source in program.fused],
            "collectives": [vars(collective) for collective in program.collectives],
        }
    )
