"""A plan in short, with repeated layers folded, and as JSON."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from spmd.planner.plan import Collective, Plan
from spmd.report.listing import headline, type_text
from spmd.report.text import size_text, table, wrapped
from spmd.rules.value import TensorType

MOST_ROWS, MOST_COLLECTIVES = 24, 8


def _folded(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)|(?<=#)\d+", "*", name)


def summary(name: str, plan: Plan, types: Sequence[TensorType], sizes: Mapping[str, int]) -> str:
    rows = dict.fromkeys(
        (_folded(path), type_text(plan, slot, types), f"[{plan.slots[slot].layout}]")
        for path, slot in plan.inputs.items()
    )
    # Optimizer state repeats the parameters' rows under other prefixes.
    shown = list({(row[0].split(".", 2)[-1], *row[1:]): None for row in rows} if len(rows) > MOST_ROWS else rows)
    lines = [*headline(name, plan, sizes), "", "Arguments", *table(shown[:MOST_ROWS])]
    lines += [f"  and {len(shown) - MOST_ROWS} more"] * (len(shown) > MOST_ROWS)
    groups: dict[tuple[Any, ...], list[Collective]] = {}
    for c in plan.collectives:
        groups.setdefault((c.kind, c.axes, c.backward, c.source), []).append(c)
    ranked = sorted(groups.values(), key=lambda group: -sum(c.bytes * c.count for c in group))
    lines += ["", "Collectives, the costliest first"] * bool(ranked)
    for group in ranked[:MOST_COLLECTIVES]:
        first, count, size = group[0], sum(c.count for c in group), sum(c.bytes * c.count for c in group)
        over = f" over {'+'.join(first.axes)}" if first.axes else ""
        lines.append(f"  {count} x {first.kind}{over}{' (backward)' * first.backward}, {size_text(size)}")
        lines += wrapped(first.why, "      ")
    if rest := ranked[MOST_COLLECTIVES:]:
        hidden = [c for group in rest for c in group]
        lines.append(f"  and {sum(c.count for c in hidden)} more, {size_text(sum(c.bytes * c.count for c in hidden))}")
    return "\n".join([*lines, "", "--ops shows every op and every collective."])


def as_json(plan: Plan) -> dict[str, Any]:
    def layouts(slots: Mapping[str, int]) -> dict[str, str]:
        return {path: str(plan.slots[slot].layout) for path, slot in slots.items()}

    return {
        "mesh": dict(zip(plan.mesh.names, plan.mesh.shape)),
        "bytes_received": plan.bytes_received,
        "layouts": layouts(plan.inputs),
        "out_layouts": layouts(plan.outputs),
        "fused": [{"pattern": name, "source": str(source or "")} for name, source in plan.fused],
        "collectives": [dataclasses.asdict(collective) for collective in plan.collectives],
    }
