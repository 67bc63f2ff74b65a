"""A pipelined plan as ordinary ones: what comes before the loop, each pass, and what comes after."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from spmd.planner.program import Fusion, Pass, Plan, Repeat, Step, walk


def parts_of(plan: Plan) -> list[Plan]:
    """They share the plan's slots, and name their arguments and results by slot number. Sends are left out."""
    loop = plan.pipeline
    assert loop and loop.schedule
    at, passes = next(i for i, step in enumerate(plan.steps) if step is loop), loop.schedule.passes
    runs: list[Sequence[Step]] = [plan.steps[:at], *(x.steps for x in passes), plan.steps[at + 1 :]]
    written = [dict.fromkeys(slot for step, _ in walk(run) for slot in step.writes) for run in runs]
    taken = [
        dict.fromkeys(slot for step, _ in walk(run) for slot in step.reads if slot not in own)
        for run, own in zip(runs, written)
    ]
    wanted = {*plan.outputs.values(), *(slot for pair in loop.carried for slot in pair)}
    wanted.update(*taken, *(send.reads for x in passes for send in x.sends))
    # Only the last part may use up the plan's donated arguments, and it may use up all that the others made.
    lent = {slot for name, slot in plan.inputs.items() if name not in plan.donated}
    spent = [
        (),
        *({start for start, _ in x.carried} for x in passes),
        taken[-1].keys() - lent - {*plan.outputs.values()},
    ]

    def named(slots: Iterable[int]) -> dict[str, int]:
        return {str(slot): slot for slot in slots}

    return [
        Plan(
            plan.mesh,
            plan.cluster,
            plan.slots,
            named(reads),
            named(slot for slot in writes if slot in wanted),
            tuple(run),
            frozenset(named(slot for slot in reads if slot in donated)),
        )
        for run, reads, writes, donated in zip(runs, taken, written, spent)
    ]


def finished(plan: Plan, finish: Callable[[Plan], Plan]) -> Plan:
    """Applies `finish`, such as local fusion, to each part, so that nothing is moved from one pass to another."""
    loop = plan.pipeline
    assert loop and loop.schedule
    # What `finish` reports of a plan with no steps, it reports of every part.
    common = finish(replace(plan, inputs={}, outputs={}, steps=(), donated=frozenset())).fused
    slots, fused, runs = plan.slots, list[Fusion](common), list[Any]()
    for part in parts_of(plan):
        done = finish(replace(part, slots=slots))
        slots = done.slots
        fused += done.fused[len(common) :]
        runs.append(done.steps)
    passes = tuple(Pass(run, old.sends, old.carried) for run, old in zip(runs[1:], loop.schedule.passes))
    steps = (*runs[0], Repeat.of_passes(loop.rounds, loop.schedule._replace(passes=passes)), *runs[-1])
    return replace(plan, slots=slots, steps=steps, fused=tuple(fused))
