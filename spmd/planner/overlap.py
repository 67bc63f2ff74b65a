"""Orders a program's steps for a communicator that runs beside the ops, as the predicted timeline has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from spmd.planner.program import Compute, Move, Repeat, Step


def together(steps: Sequence[Step]) -> Iterator[list[Any]]:
    """Each step alone, or the moves of a bucket."""
    group: list[Step] = []
    for step in steps:
        group.append(step)
        if not (isinstance(step, Move) and step.bucketed):
            yield group
            group = []


def prefetched(steps: Sequence[Step]) -> tuple[Step, ...]:
    """A collective that does not wait for the last heavy op goes before that, with the light steps that it needs."""
    done: list[Step] = []
    # The last heavy op and what has followed it.
    window: list[list[Any]] = []
    for group in together(steps):
        step = group[0]
        if isinstance(step, Repeat) or (isinstance(step, Compute) and step.op.flops):
            done += [x for own in window for x in own]
            done += [step._replace(steps=prefetched(step.steps))] if isinstance(step, Repeat) else []
            window = [] if isinstance(step, Repeat) else [group]
            continue
        window.append(group)
        if isinstance(step, Move) and not step.hop.is_local:
            wanted, needed = {*step.writes}, set[int]()
            for number, own in reversed([*enumerate(window)]):
                if any(slot in wanted for x in own for slot in x.writes):
                    needed.add(number)
                    wanted.update(slot for x in own for slot in x.reads)
            if 0 not in needed:
                done += [x for number in sorted(needed) for x in window[number]]
                window = [own for number, own in enumerate(window) if number not in needed]
    return (*done, *(x for own in window for x in own))
