"""Keeps the parts of a half-precision sum in float32, from the op that leaves them until they are reduced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spmd.mesh.reductions import DType, accumulator
from spmd.planner.program import Compute, Move, Program, Repeat, Step
from spmd.rules.op import freeze
from spmd.rules.ops.elementwise import astype

FLOAT32 = np.dtype(np.float32)


def with_wide_parts(program: Program, is_model: bool) -> Program:
    """Two kinds of part stay in half precision, since they are most of what ranks send and would double it.

    A bfloat16 matrix product has float32's range, and its parts lose no more than its terms did when the operands
    were rounded. A model (`is_model`: its weights are marked) sends products and gradients as Megatron does.
    """
    if all(slot.dtype == accumulator(slot.dtype) or not slot.layout.partial for slot in program.slots):
        return program
    widening = _Widening(program, is_model)
    steps = widening.steps(program.steps, [*program.outputs.values()])
    return replace(program, slots=tuple(widening.slots), steps=steps)


class _Widening:
    def __init__(self, program: Program, is_model: bool) -> None:
        self.slots, self.is_model = [*program.slots], is_model
        # For each partial value that is kept in float32, the slot that takes its place.
        self.wide: dict[int, int] = {}

    def steps(self, steps: Sequence[Step], handed_on: Sequence[int]) -> tuple[Step, ...]:
        """Results and carried values, which are `handed_on`, keep their dtype even if they are partial."""
        kept = {*handed_on, *(slot for x in steps if isinstance(x, Repeat) for pair in x.carried for slot in pair)}
        done: list[Step] = []
        for step in steps:
            if isinstance(step, Repeat):
                done.append(step._replace(steps=self.steps(step.steps, [slot for _, slot in step.carried])))
            elif self.wide.keys().isdisjoint(step.reads) and not self._leaves_half_parts(step):
                done.append(step)
            else:
                done += self._in_float32(step, kept)
        return tuple(done)

    def _is_half(self, slot: int) -> bool:
        return self.slots[slot].dtype != accumulator(self.slots[slot].dtype)

    def _leaves_half_parts(self, step: Compute | Move) -> bool:
        if isinstance(step, Move) or not step.op.precise:
            return False
        made = (self.slots[slot] for slot in step.writes if self._is_half(slot))
        parts = next((x for x in made if x.layout.partial and x.layout.reduction in ("sum", "prod")), None)
        if parts is None or (self.is_model and step.backward):
            return False
        is_matrix_product = bool(step.op.flops) and len(parts.layout.shape) > 1
        return not (is_matrix_product and (self.is_model or parts.dtype.name == "bfloat16"))

    def _in_float32(self, step: Compute | Move, kept: set[int]) -> list[Step]:
        before, after = list[Step](), list[Step]()
        reads, writes = {slot: self.wide.get(slot, slot) for slot in step.reads}, []
        for slot in [slot for slot, read in reads.items() if self._is_half(read)]:
            reads[slot] = self._new(slot)
            before.append(_cast(step, slot, reads[slot], FLOAT32))
        for slot in step.writes:
            writes.append(self._new(slot) if self._is_half(slot) else slot)
            if self._is_half(slot) and self.slots[slot].layout.partial and slot not in kept:
                self.wide[slot] = writes[-1]
            elif self._is_half(slot):
                after.append(_cast(step, writes[-1], slot, self.slots[slot].dtype))
        ends = tuple(reads[slot] for slot in step.reads), tuple(writes)
        return [*before, step._replace(reads=ends[0], writes=ends[1]), *after]  # type: ignore[arg-type]

    def _new(self, like: int) -> int:
        self.slots.append(self.slots[like]._replace(dtype=FLOAT32, var=None))
        return len(self.slots) - 1


def _cast(beside: Compute | Move, source: int, target: int, dtype: DType) -> Compute:
    place = beside.place if isinstance(beside, Compute) else 0
    return Compute(astype, freeze({"dtype": dtype}), (source,), (target,), beside.source, beside.backward, place)
