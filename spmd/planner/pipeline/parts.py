"""A pipelined plan as ordinary ones: what comes before the loop, each pass, and what comes after."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from spmd.planner.program import Fusion, Pass, Program, Repeat, Step, walk


def parts_of(program: Program) -> list[Program]:
    """They share the plan's slots, and name their arguments and results by slot number. Sends are left out."""
    loop = program.pipeline
    assert loop and loop.schedule
    at, passes = next(i for i, step in enumerate(program.steps) if step is loop), loop.schedule.passes
    runs: list[Sequence[Step]] = [program.steps[:at], *(x.steps for x in passes), program.steps[at + 1 :]]
    written = [dict.fromkeys(slot for step, _ in walk(run) for slot in step.writes) for run in runs]
    taken = [
        dict.fromkeys(slot for step, _ in walk(run) for slot in step.reads if slot not in own)
        for run, own in zip(runs, written)
    ]
    wanted = {*program.outputs.values(), *(slot for pair in loop.carried for slot in pair)}
    wanted.update(*taken, *(send.reads for x in passes for send in x.sends))
    # Only the last part may use up the plan's donated arguments, and it may use up all that the others made.
    lent = {slot for name, slot in program.inputs.items() if name not in program.donated}
    # A pass may use up its running totals, and the activations that it is the last to read.
    saved = {slot for own in written[1:-1] for slot in own} - {send.reads[0] for x in passes for send in x.sends}
    readers = {slot: number for number, reads in enumerate(taken) for slot in reads if slot in saved}
    spent = [
        (),
        *({*dict(x.carried), *(slot for slot in taken[n] if readers.get(slot) == n)} for n, x in enumerate(passes, 1)),
        taken[-1].keys() - lent - {*program.outputs.values()},
    ]

    def named(slots: Iterable[int]) -> dict[str, int]:
        return {str(slot): slot for slot in slots}

    return [
        Program(
            program.mesh,
            program.cluster,
            program.slots,
            named(reads),
            named(slot for slot in writes if slot in wanted),
            tuple(run),
            frozenset(named(slot for slot in reads if slot in donated)),
        )
        for run, reads, writes, donated in zip(runs, taken, written, spent)
    ]


def finished(program: Program, finish: Callable[[Program], Program]) -> Program:
    """Applies `finish`, such as local fusion, to each part, so that nothing is moved from one pass to another."""
    loop = program.pipeline
    assert loop and loop.schedule
    # What `finish` reports of a plan with no steps, it reports of every part.
    common = finish(replace(program, inputs={}, outputs={}, steps=(), donated=frozenset())).fused
    slots, fused, runs = program.slots, list[Fusion](common), list[Any]()
    for part in parts_of(program):
        done = finish(replace(part, slots=slots))
        slots = done.slots
        fused += done.fused[len(common) :]
        runs.append(done.steps)
    passes = tuple(Pass(run, old.sends, old.carried) for run, old in zip(runs[1:], loop.schedule.passes))
    steps = (*runs[0], Repeat.of_passes(loop.rounds, loop.schedule._replace(passes=passes)), *runs[-1])
    return replace(program, slots=slots, steps=steps, fused=tuple(fused))
