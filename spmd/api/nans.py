"""Finds the op that made the NaN in a result. One that never reaches a result, as under `np.where`, is passed over."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.reductions import is_float
from spmd.planner.program import Compute, Move, Program, Repeat, Step, walk
from spmd.runtime.collectives import Blocks
from spmd.runtime.communicator import Communicator, summed
from spmd.runtime.executor import Executor

DEBUG_NANS = "SPMD_DEBUG_NANS"
NAN, INFINITY = 0, 1


def is_debugging_nans() -> bool:
    return os.environ.get(DEBUG_NANS, "0") not in ("", "0")


def run_refusing_nans(executor: Executor, inputs: Mapping[str, Blocks]) -> dict[str, dict[int, Array]]:
    finder = NanFinder(executor.program, executor.communicator)
    finder.begin(inputs)
    results = executor.run(inputs, finder.watch)
    if cause := finder.cause(results, kinds=[NAN]):
        raise Error(f"{cause} Unset {DEBUG_NANS} to let it pass.")
    return results


class NanFinder:
    def __init__(self, program: Program, communicator: Communicator) -> None:
        self.program, self.communicator = program, communicator
        steps = [step for step, _ in walk(program.steps)]
        self._makers = {slot: step for step in steps for slot in step.writes}
        self._order = {slot: index for index, slot in enumerate(self._makers)}
        self._carried = dict(_carried(program.steps))
        # By kind and slot: whether it has held such a value, and whether it did before any of its operands had.
        self._held, self._made = self._flags = np.zeros((2, 2, len(program.slots)), np.int64)

    def begin(self, inputs: Mapping[str, Blocks]) -> None:
        self._flags[:] = 0
        for name, blocks in inputs.items():
            slot = self.program.inputs[name]
            self._held[:, slot] = self._made[:, slot] = _kinds_in(blocks)

    def watch(self, step: Compute | Move, slot: int, blocks: Blocks) -> None:
        found = _kinds_in(blocks)
        if isinstance(step, Compute):
            self._made[:, slot] |= found & ~self._held[:, self._operands(slot)].any(1)
        self._held[:, slot] |= found

    def cause(self, names: Iterable[str], kinds: Sequence[int] = (NAN, INFINITY)) -> str | None:
        """Where the first of these results that is not finite got that from. Every rank must call this."""
        held, made = summed(self._flags, self.program.mesh, self.communicator, "the search for a NaN")
        for kind in kinds:
            for name in (name for name in names if held[kind, self.program.outputs[name]]):
                origin = self._origin([self.program.outputs[name]], held[kind], made[kind])
                text = f"The {'infinity' if kind else 'NaN'} in {name} {self._described(origin)}"
                if kind == NAN and (infinite := [slot for slot in self._operands(origin) if held[INFINITY, slot]]):
                    earlier = self._origin(infinite, held[INFINITY], made[INFINITY])
                    text += f", out of an infinity that {self._described(earlier)}"
                return f"{text}."
        return None

    def _operands(self, slot: int) -> list[int]:
        reads = self._makers[slot].reads if slot in self._makers else ()
        return [*reads, *(self._carried[read] for read in reads if read in self._carried)]

    def _origin(self, slots: list[int], held: Array, made: Array) -> int:
        reached, pending = {*slots}, [*slots]
        while pending:
            fresh = {operand for operand in self._operands(pending.pop()) if held[operand]} - reached
            reached |= fresh
            pending += fresh
        # A sum over ranks can make one too, from opposite infinities.
        origins = [slot for slot in reached if made[slot] or not held[self._operands(slot)].any()]
        return min(origins or reached, key=lambda slot: (self._order.get(slot, -1), slot))

    def _described(self, slot: int) -> str:
        if (step := self._makers.get(slot)) is None:
            return f"came in with the argument {self.program.slots[slot].name}"
        maker = step.op if isinstance(step, Compute) else step.hop.kind
        where = f" at {step.source}" if step.source else ""
        return f"was first made by {maker}{where}{', in the backward pass' * step.backward}"


def _kinds_in(blocks: Blocks) -> Array:
    odd = [x for x in blocks.values() if (is_float(x.dtype) or x.dtype.kind == "c") and not np.isfinite(x).all()]
    return np.array([any(test(x).any() for x in odd) for test in (np.isnan, np.isinf)])


def _carried(steps: Sequence[Step]) -> Iterator[tuple[int, int]]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from step.carried
            yield from _carried(step.steps)
