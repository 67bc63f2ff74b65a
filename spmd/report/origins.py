"""Traces each split, and each partial, back to a layout that was given."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from spmd.graph.ir import Var, mark_of
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import axes_of
from spmd.planner.pipeline.stages import relocated
from spmd.planner.program import Compute, Move, walk
from spmd.report.view import Row, View

PARTIAL = -1


class Pin(NamedTuple):
    """A given layout: that of an argument, a result, or a point in the function."""

    name: str
    layout: DistAttr
    how: str = "given"

    def __str__(self) -> str:
        return f"{self.name}, {self.how} as [{self.layout}]"


def role(layout: DistAttr, axis: str) -> int | None:
    """The dim that the axis splits, or `PARTIAL`."""
    if axis in layout.partial:
        return PARTIAL
    return next(i for i, dim in enumerate(layout.dims) if axis in axes_of(dim)) if axis in layout.split_axes else None


class Origins:
    """The origin of a split is the nearest given layout that ops join it to through tensors split over that axis."""

    def __init__(self, view: View) -> None:
        self.view, self.slots = view, view.program.slots
        self.pins = _pins(view)
        # Before fusion, which drops values that layouts were given for, and joins ops that have nothing in common.
        self.steps: dict[int, list[Compute | Move]] = {}
        for step, _ in walk(view.chosen.lowered.steps):
            for slot in step.reads + step.writes:
                self.steps.setdefault(slot, []).append(step)
        self.nearest = {axis: self._spread(axis) for axis in view.program.mesh.names}
        self.otherwise = "was chosen by the planner, not given." if view.problem else "was saved with the plan."

    def _spread(self, axis: str) -> dict[int, Pin]:
        roles = [role(slot.layout, axis) for slot in self.slots]
        found = {slot: pin for slot, pin in self.pins.items() if roles[slot] is not None}
        pending = deque(found)
        while pending:
            slot = pending.popleft()
            for step in self.steps.get(slot, ()):
                # A partial comes from its maker alone, and a reshard hands on only what it leaves as it is.
                for other in (*step.writes, *(x for x in step.reads if roles[x] != PARTIAL)):
                    is_kept = isinstance(step, Compute) or roles[other] == roles[slot]
                    if other not in found and roles[other] is not None and is_kept:
                        found[other] = found[slot]
                        pending.append(other)
        return found

    def of_slot(self, slot: int) -> list[str]:
        """Sentences on how the slot came by its layout."""
        layout = self.slots[slot].layout
        if pin := self.pins.get(slot):
            whose = "" if pin.name == self.slots[slot].name else f", for {pin.name}"
            return [f"[{layout}] was {pin.how}{whose}."]
        return self._causes(slot, layout.split_axes + layout.partial, f"In [{layout}], the")

    def of_collective(self, row: Row) -> list[str]:
        """Sentences on where the two ends differ: why the one has its layout, and why the other is wanted."""
        (source,), (target,) = row.step.reads, row.step.writes
        # One reshard may take several hops.
        while (before := self.view.makers.get(source)) and before.hop and source not in self.pins:
            source = before.step.reads[0]
        while (after := self.view.readers[target]) and all(x.hop for x in after) and target not in self.pins:
            target = after[0].step.writes[0]
        old, new = self.slots[source].layout, self.slots[target].layout
        axes = [a for a in (row.hop.axes if row.hop else ()) if role(old, a) is not None]
        sentences = self._causes(source, axes, "Before it, the")
        if pin := self.pins.get(target):
            return [*sentences, f"After it, [{new}] was {pin.how} for {pin.name}."]
        sentences += self._causes(target, [a for a in axes if role(new, a) is not None], "After it, the")
        for axis in axes:
            if role(new, axis) is None:
                sentences += self._rival(target, axis)
        return list(dict.fromkeys(sentences))

    def _causes(self, slot: int, axes: tuple[str, ...] | list[str], start: str) -> list[str]:
        layout = self.slots[slot].layout
        groups: dict[tuple[bool, Pin | None], list[str]] = {}
        for axis in axes:
            groups.setdefault((axis in layout.partial, self.nearest.get(axis, {}).get(slot)), []).append(axis)
        return [
            f"{start} {f'partial {layout.reduction}' if is_partial else 'split'} over {'+'.join(own)} "
            + (f"comes from {pin}." if pin else self.otherwise)
            for (is_partial, pin), own in groups.items()
        ]

    def _rival(self, slot: int, axis: str) -> list[str]:
        """A reader needs a tensor whole along an axis that it uses for another."""
        for step in (x for x in self.steps.get(slot, ()) if isinstance(x, Compute) and slot in x.reads):
            for other in step.reads + step.writes:
                if pin := self.nearest.get(axis, {}).get(other):
                    return [f"After it, {step.op} uses {axis} to split another dim, because of {pin}."]
        return []


def _pins(view: View) -> dict[int, Pin]:
    program = view.program
    if view.problem is None:
        return {slot: Pin(name, program.slots[slot].layout, "saved") for name, slot in program.inputs.items()}
    given, marked = view.problem.given, dict[tuple[Var, DistAttr], Pin]()
    # A mark has no slot: it holds the value that it was put on, in the given layout.
    values: dict[Var, Var] = {}
    for node in view.problem.graph.nodes:
        if mark := mark_of(node):
            value = values[node.outputs[0]] = values.get(node.inputs[0], node.inputs[0])
            if layout := given.marks.get(node.outputs[0]):
                marked.setdefault((value, layout), Pin(mark.name or f"the constraint at {node.source}", layout))
    pins = {program.inputs[name]: Pin(name, layout) for name, layout in given.inputs.items()}
    for index, slot in enumerate(program.slots):
        # A pipeline's layouts were all given on its first stage.
        layout = relocated(slot.layout, view.problem.mesh) if slot.layout.mesh in view.stages else slot.layout
        if slot.var is not None and (pin := marked.get((slot.var, layout))):
            pins.setdefault(index, pin)
    for name, layout in given.outputs.items():
        pins.setdefault(program.outputs[name], Pin(name, layout))
    return pins
