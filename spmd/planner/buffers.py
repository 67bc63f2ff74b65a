"""Gives each slot its memory by liveness, so that a steady run allocates only its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spmd.planner.plan import Compute, Move, Plan, Repeat, Step

ALIGNMENT = 64


@dataclass(frozen=True)
class Buffers:
    """Where each written slot lives. `owners` leads from a slot to the first slot that used its memory.

    An owner is an argument, a place in the arena, or, if it has no offset, a new array on each run.
    """

    owners: Mapping[int, int]
    offsets: Mapping[int, int]
    arena_bytes: int


class _Liveness:
    """Numbers the steps, and finds the last one that reads each slot's memory."""

    def __init__(self, plan: Plan) -> None:
        self.steps: list[Compute | Move] = []
        self.base = {slot: slot for slot in plan.inputs.values()}
        self.born = dict.fromkeys(self.base, -1)
        self.last = dict(self.born)
        self._visit(plan.steps)
        self.last |= dict.fromkeys(plan.outputs.values(), len(self.steps))

    def _visit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            now = len(self.steps)
            if isinstance(step, Repeat):
                self._visit(step.steps)
                # The next round reads again what came from outside, and the carried values are copied last.
                kept = [slot for slot, last in self.last.items() if self.born[slot] < now <= last]
                kept += [self.base[slot] for pair in step.carried for slot in pair]
                self.last |= dict.fromkeys(kept, len(self.steps) - 0.5)  # type: ignore[arg-type]
                continue
            self.steps.append(step)
            self.last |= {self.base[slot]: now for slot in step.reads}
            for slot in step.writes:
                self.base[slot] = self.base[step.reads[0]] if step.is_view else slot
                if not step.is_view:
                    self.born[slot] = self.last[slot] = now


def assign_buffers(plan: Plan) -> Buffers:
    live = _Liveness(plan)
    owners = {slot: slot for slot in live.born}
    borrowed = {slot for name, slot in plan.inputs.items() if name not in plan.donated}
    donated = set(plan.inputs.values()) - borrowed
    for now, step in enumerate(live.steps):
        if not isinstance(step, Compute):
            continue
        pairs = [(step.writes[result], step.reads[operand]) for result, operand in step.op.overwrites]
        # A donated argument's memory is the best to take over: it can carry a result out of the plan.
        for new, old in sorted(pairs, key=lambda pair: owners[live.base[pair[1]]] not in donated):
            alike = (plan.slots[new].dtype, plan.slots[new].layout.dims) == (
                plan.slots[old].dtype,
                plan.slots[old].layout.dims,
            )
            shared = sum(live.base[slot] == old for slot in step.reads) > (
                1 if len(step.writes) > 1 else step.reads.count(old)
            )
            if owners[new] == new and live.last.get(old) == now and old not in borrowed and alike and not shared:
                owners[new] = owners[old]
    ends: dict[int, float] = {}
    for slot, owner in owners.items():
        ends[owner] = max(ends.get(owner, 0), live.last[slot])
    pooled = [owner for owner, end in ends.items() if live.born[owner] >= 0 and end < len(live.steps)]
    offsets, size = _pack([(plan.slots[s].nbytes, live.born[s], ends[s]) for s in pooled])
    return Buffers(owners, dict(zip(pooled, offsets)), size)


def _pack(requests: list[tuple[int, int, float]]) -> tuple[list[int], int]:
    """Offsets for (bytes, first step, last step), the largest first, each in the lowest gap that fits."""
    if not requests:
        return [], 0
    sizes, firsts, lasts = map(np.array, zip(*requests))
    sizes = -(-sizes // ALIGNMENT) * ALIGNMENT
    offsets, placed = np.zeros(len(sizes), np.int64), np.zeros(len(sizes), bool)
    for index in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero(placed & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        rivals = rivals[np.argsort(offsets[rivals])]
        floors = np.concatenate([[0], np.maximum.accumulate(offsets[rivals] + sizes[rivals])])
        fits = np.append(offsets[rivals] - floors[:-1] >= sizes[index], True)
        offsets[index], placed[index] = floors[fits.argmax()], True
    return offsets.tolist(), int((offsets + sizes).max())
