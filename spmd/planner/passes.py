"""Cuts the program of a forward and a backward pass in two, for a framework that calls each by itself."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from spmd.planner.program import Program, walk


def forward_and_backward(whole: Program, results: Collection[str]) -> tuple[Program, Program]:
    """The first gives these `results`, and what the second needs of it, named by slot number. `whole` has no loop.

    A view owns no memory that could be handed over, so the second makes it again.
    """
    steps = [step for step, _ in walk(whole.steps)]
    needed = {whole.outputs[name] for name in results}
    for step in reversed(steps):
        if not needed.isdisjoint(step.writes):
            needed.update(step.reads + step.writes)
    later, wanted = [], {slot for name, slot in whole.outputs.items() if name not in results}
    for step in reversed(steps):
        if not wanted.isdisjoint(step.writes) and (step.is_view or needed.isdisjoint(step.writes)):
            later.append(step)
            wanted.update(step.reads)
    wanted -= {slot for step in later for slot in step.writes}
    saved = {str(slot): slot for slot in sorted(wanted - {*whole.inputs.values()})}
    first = replace(
        whole,
        inputs={name: slot for name, slot in whole.inputs.items() if slot in needed},
        outputs={name: whole.outputs[name] for name in results if str(whole.outputs[name]) not in saved} | saved,
        steps=tuple(step for step in steps if not needed.isdisjoint(step.writes)),
    )
    inputs = {name: slot for name, slot in whole.inputs.items() if slot in wanted} | saved
    outputs = {name: slot for name, slot in whole.outputs.items() if name not in results}
    return first, replace(whole, inputs=inputs, outputs=outputs, steps=tuple(reversed(later)))
