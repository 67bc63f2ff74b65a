"""Joins elementwise steps that follow each other, and the reductions of their results, into one loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from spmd.planner.program import Compute, Fusion, Program, Repeat, Slot, Step, slots_read
from spmd.rules.ops.chain import Chain, Link, fused_overwriting
from spmd.rules.value import TensorType
from spmd.runtime.cpu.elements import element
from spmd.runtime.cpu.llvm.numbers import is_native

# Blocks of up to this many elements stay in cache between NumPy's calls, and are not worth compiling for.
SMALL_BLOCK = 1 << 15
MOST_LINKS = 48
# NumPy's own loops are called row by row, which pays only for rows this long.
LEAST_ROW = 32


def fuse_chains(program: Program, steps: Sequence[Step], wanted: Collection[int], fused: list[Fusion]) -> list[Step]:
    """Only views and small steps are moved, to before the chain, so that no large value lives longer."""
    readers: dict[int, list[int]] = {}
    for index, step in enumerate(steps):
        for slot in slots_read(step):
            readers.setdefault(slot, []).append(index)
    done: list[Step] = []
    run = _Run(program)

    def close() -> None:
        for members in run.take():
            inner = {slot for step in members.values() for slot in step.writes if slot not in wanted}
            inner = {slot for slot in inner if members.keys() >= {*readers.get(slot, ())}}
            if sum(not step.is_view for step in members.values()) < 2:
                done.extend(members.values())
            else:
                done.append(chain := _as_step(program, [*members.values()], inner))
                fused.append(Fusion("elementwise", chain.source))

    for index, step in enumerate(steps):
        if isinstance(step, Compute) and run.admit(index, step):
            continue
        if run.members and not run.may_pass(step):
            close()
            if isinstance(step, Compute) and run.admit(index, step):
                continue
        done.append(step)
    close()
    return done


class _Run:
    """Steps that could share one loop."""

    def __init__(self, program: Program) -> None:
        self.slots = program.slots
        self.members: dict[int, Compute] = {}
        self.elements: set[int] = set()
        self.made: set[int] = set()
        self.has_landed = False

    def admit(self, index: int, step: Compute) -> bool:
        op, first = step.op, next(iter(self.members.values()), step)
        if not (op.elementwise or (self.members and (op.reduces or op.lands))):
            return False
        if self.has_landed or len(self.members) >= MOST_LINKS or step.backward != first.backward:
            return False
        if any(slot in self.made and slot not in self.elements for slot in step.reads):
            return False
        if op.elementwise:
            if not self._is_elementwise(step) or not self._alike(step.writes[0], first.writes[0]):
                return False
            self.elements.add(step.writes[0])
        elif step.reads[-1] not in self.elements or (op.lands and step.reads[0] in self.made):
            return False
        self.members[index], self.has_landed = step, bool(op.lands)
        self.made.add(step.writes[0])
        return True

    def _alike(self, one: int, other: int) -> bool:
        return _space(self.slots, one) == _space(self.slots, other)

    def _is_elementwise(self, step: Compute) -> bool:
        if (result := self.slots[step.writes[0]]).is_routed:
            return False
        if result.layout.largest_block <= SMALL_BLOCK or (step.is_view and step.reads[0] not in self.elements):
            return False
        if not isinstance(form := _element(self.slots, step), np.ufunc):
            return form is not None
        rows = result.layout.block(result.layout.mesh.ranks[0]).shape[-1:]
        return rows >= (LEAST_ROW,)

    def may_pass(self, step: Step) -> bool:
        if isinstance(step, Repeat) or not self.made.isdisjoint(step.reads):
            return False
        is_small = all(self.slots[slot].layout.largest_block <= SMALL_BLOCK for slot in step.writes)
        return step.is_view or (is_small and isinstance(step, Compute) and not step.op.flops)

    def take(self) -> list[dict[int, Compute]]:
        """The members, in groups that hang together by their results. The run is then empty."""
        groups: list[dict[int, Compute]] = []
        for index, step in self.members.items():
            joined = [x for x in groups if any(member.writes[0] in step.reads for member in x.values())]
            groups = [x for x in groups if x not in joined]
            groups.append(dict(sorted([*(pair for x in joined for pair in x.items()), (index, step)])))
        last = groups[-1] if self.has_landed else {}
        # The landing needs an operand that shows where the elements lie.
        if last and _like(self.slots, [*last.values()]) is None:
            groups.append(dict([last.popitem()]))
        self.members, self.elements, self.made, self.has_landed = {}, set(), set(), False
        return groups


def as_own_loop(program: Program, step: Compute) -> Compute | None:
    """A small elementwise step as a chain of one link, if that needs none of NumPy's loops."""
    if not step.op.elementwise or program.slots[step.writes[0]].layout.largest_block > SMALL_BLOCK:
        return None
    return None if isinstance(_element(program.slots, step), np.ufunc | None) else _as_step(program, [step], ())


def _element(slots: Sequence[Slot], step: Compute) -> object:
    dtypes = [slots[slot].dtype for slot in step.reads]
    if not step.op.elementwise or not all(map(is_native, [slots[step.writes[0]].dtype, *dtypes])):
        return None
    return element(step.op, dtypes, step.attrs)


def _space(slots: Sequence[Slot], slot: int) -> object:
    return slots[slot].layout.dims, slots[slot].layout.mesh


def _operands(members: Sequence[Compute]) -> list[int]:
    made = {step.writes[0] for step in members}
    return list(dict.fromkeys(x for step in members if step.op.elementwise for x in step.reads if x not in made))


def _like(slots: Sequence[Slot], members: Sequence[Compute]) -> int | None:
    space = _space(slots, members[0].writes[0])
    return next((place for place, slot in enumerate(_operands(members)) if _space(slots, slot) == space), None)


def _as_step(program: Program, members: Sequence[Compute], inner: Collection[int]) -> Compute:
    last, operands = members[-1], _operands(members)
    around = last.reads[:1] if last.op.lands else ()
    numbers = {slot: n for n, slot in enumerate([*operands, *(step.writes[0] for step in members)], len(around))}
    links = []
    for step in members:
        reads = (0, numbers[step.reads[1]]) if step.op.lands else tuple(numbers[slot] for slot in step.reads)
        result = program.slots[step.writes[0]]
        links.append(Link(step.op, step.attrs, reads, TensorType(result.layout.shape, result.dtype)))
    results = [step for step in members if step.writes[0] not in inner]
    results.sort(key=lambda step: (not step.op.lands, not step.op.elementwise))
    like = (_like(program.slots, members) or 0) + 1 if around else None
    chain = Chain(tuple(links), tuple(numbers[step.writes[0]] for step in results), like)
    op = fused_overwriting((0,) if around else tuple(range(len(operands))) if results[0].op.elementwise else ())
    writes = tuple(step.writes[0] for step in results)
    return last._replace(op=op, attrs=(("chain", chain),), reads=(*around, *operands), writes=writes)
