"""A plan step by step: every op with its layouts, and every collective with its reason."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from spmd.planner.plan import Compute, Plan, Repeat, Step, walk
from spmd.report.text import counted, size_text, table, wrapped
from spmd.rules.value import TensorType

SOURCES_SHOWN = 3


def headline(name: str, plan: Plan, sizes: Mapping[str, int]) -> list[str]:
    ops = sum(isinstance(step, Compute) for step, _ in walk(plan.steps))
    collectives = sum(collective.count for collective in plan.collectives)
    at = f" (at {', '.join(f'{symbol}={size}' for symbol, size in sizes.items())})" if sizes else ""
    return [
        f"Plan of {name} on {plan.mesh} ({counted(plan.mesh.size, 'rank')})",
        f"{counted(ops, 'op')}, {counted(collectives, 'collective')}; "
        f"a rank receives at most {size_text(plan.bytes_received)}{at}",
        *fusions(plan),
    ]


def fusions(plan: Plan) -> list[str]:
    """Each pattern that fired, how often, and at which lines."""
    places: dict[str, list[str]] = {}
    for pattern, source in plan.fused:
        places.setdefault(pattern, []).append(str(source or ""))
    lines = []
    for pattern, sources in places.items():
        shown = [source for source in dict.fromkeys(sources) if source]
        where = f" at {', '.join(shown[:SOURCES_SHOWN])}{', ...' * (len(shown) > SOURCES_SHOWN)}" if shown else ""
        lines.append(f"Fused: {len(sources)} x {pattern}{where}")
    return lines


def type_text(plan: Plan, index: int, types: Sequence[TensorType]) -> str:
    """`types` are the traced graph's, which may hold symbols."""
    slot = plan.slots[index]
    return str(TensorType(slot.layout.shape, slot.dtype) if slot.var is None else types[slot.var])


def listing(name: str, plan: Plan, types: Sequence[TensorType], sizes: Mapping[str, int]) -> str:
    def ends(title: str, slots: Mapping[str, int]) -> list[str]:
        rows = [(path, type_text(plan, slot, types), f"[{plan.slots[slot].layout}]") for path, slot in slots.items()]
        return ["", title, *table(rows)]

    lines = headline(name, plan, sizes) + ends("Arguments", plan.inputs)
    lines += ["", "Steps", *_steps(plan, plan.steps, types, "  "), *ends("Results", plan.outputs)]
    return "\n".join(lines)


def _steps(plan: Plan, steps: Sequence[Step], types: Sequence[TensorType], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Repeat):
            yield f"{indent}repeat {step.rounds} times"
            yield from _steps(plan, step.steps, types, indent + "  ")
        elif isinstance(step, Compute):
            made = "  ".join(f"{type_text(plan, slot, types)} [{plan.slots[slot].layout}]" for slot in step.writes)
            names, operands = (", ".join(plan.slots[s].name for s in side) for side in (step.writes, step.reads))
            yield f"{indent}{names} = {step.op}({operands})  {made}  {step.source or ''}".rstrip()
        else:
            slot, hop = plan.slots[step.reads[0]], step.hop
            change = f"{slot.name} [{hop.source}] -> [{hop.target}]"
            if hop.is_local:
                yield f"{indent}{hop.kind} {change}"
                continue
            size = size_text(int(np.max(hop.received)) * slot.dtype.itemsize)
            yield f"{indent}* {hop.kind}{' over ' * bool(hop.axes)}{'+'.join(hop.axes)}: {change}, {size}"
            yield from wrapped(step.why, indent + "    ")
