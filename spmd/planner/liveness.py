"""How long each slot lives, and which slots share memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from spmd.planner.program import Compute, Move, Program, Repeat, Step
from spmd.rules.ops.elementwise import identity


class Lifetimes(NamedTuple):
    """`owners` leads from a slot to the first that used its memory. `spans` has each owner's first and last step.

    Steps are numbered as `walk` does. Arguments are born at -1, and results end at `steps`.
    """

    owners: dict[int, int]
    spans: dict[int, tuple[int, float]]
    steps: int


class _Liveness:
    """Numbers the steps, and finds the last one that reads each slot's memory."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps: list[Compute | Move] = []
        self.base = {slot: slot for slot in program.inputs.values()}
        self.born = dict.fromkeys(self.base, -1)
        self.last: dict[int, float] = dict(self.born)
        # For each carried pair, inner loops first, the last step of a round that reads the old value.
        self.carried: list[tuple[int, int, float]] = []
        # The slots that are another one under a new name.
        self.renamed: dict[int, int] = {}
        self._visit(program.steps)
        self.last |= dict.fromkeys(program.outputs.values(), len(self.steps))

    def _visit(self, steps: Sequence[Step]) -> None:
        bucket: list[Move] = []
        for step in steps:
            now = len(self.steps)
            if isinstance(step, Repeat):
                self._visit(step.steps)
                if step.layers:
                    # It is never run as a loop, and only what all the layers share outlasts its last reader.
                    own, slots = {self.base[old] for old, _ in step.carried}, self.program.slots
                    kept = [x for x, last in self.last.items() if self.born[x] < now <= last and x not in own]
                    self.last |= {slot: len(self.steps) - 0.5 for slot in kept if slots[slot].layers != step.layers}
                    continue
                self.carried += [(old, new, self.last[self.base[old]]) for old, new in step.carried]
                # The next round reads again what came from outside, and the carried values are copied last.
                kept = [slot for slot, last in self.last.items() if self.born[slot] < now <= last]
                kept += [self.base[slot] for pair in step.carried for slot in pair]
                self.last |= dict.fromkeys(kept, len(self.steps) - 0.5)
                continue
            self.steps.append(step)
            self.last |= {self.base[slot]: now for slot in step.reads}
            for slot in step.writes:
                self.base[slot] = self.base[step.reads[0]] if step.is_view else slot
                if not step.is_view:
                    self.born[slot] = self.last[slot] = now
                elif isinstance(step, Compute) and step.op is identity:
                    self.renamed[slot] = self.renamed.get(step.reads[0], step.reads[0])
            if isinstance(step, Move) and (bucket or step.bucketed):
                bucket.append(step)
                if not step.bucketed:
                    # The moves of a bucket run together, so none may write where another reads.
                    for move in bucket:
                        self.born[move.writes[0]] = now + 1 - len(bucket)
                        self.last[self.base[move.reads[0]]] = self.last[move.writes[0]] = now
                    bucket = []

    def in_place(self, now: int) -> list[tuple[int, int]]:
        """The (result, operand) slots of a step that may share memory, if nothing reads the operand later."""
        step, slots = self.steps[now], self.program.slots
        if not isinstance(step, Compute) or not step.op.overwrites:
            return []
        readers, pairs = Counter(self.base[slot] for slot in step.reads), []
        for result, operand in step.op.overwritten(len(step.writes), len(step.reads)):
            new, old = step.writes[result], self.renamed.get(step.reads[operand], step.reads[operand])
            alike = (slots[new].type, slots[new].layout.dims) == (slots[old].type, slots[old].layout.dims)
            # Only an elementwise op may read twice what it overwrites.
            is_elementwise = len(step.writes) == 1 and len(step.op.overwrites) == len(step.reads)
            allowed = step.reads.count(step.reads[operand]) if is_elementwise else 1
            if alike and self.base[old] == old and readers[old] <= allowed:
                pairs.append((new, old))
        return pairs


def lifetimes(program: Program) -> Lifetimes:
    live = _Liveness(program)
    owners, sources = {slot: slot for slot in live.born}, dict[int, int]()
    borrowed = {slot for name, slot in program.inputs.items() if name not in program.donated}
    donated = set(program.inputs.values()) - borrowed
    for now in range(len(live.steps)):
        # A donated argument's memory is the best to take over: it can carry a result out of the plan.
        for new, old in sorted(live.in_place(now), key=lambda pair: owners[pair[1]] not in donated):
            if owners[new] == new and live.last[old] == now and old not in borrowed:
                owners[new], sources[new] = owners[old], old
    for old, new, last_read in reversed(live.carried):
        # A running total is updated where it lies, if a chain of in-place steps leads from it to its successor.
        chain = [new]
        while live.born.get(chain[-1], -1) > last_read and chain[-1] in sources:
            chain.append(sources[chain[-1]])
        if live.born.get(chain[-1]) == last_read and (chain[-1], old) in live.in_place(int(last_read)):
            owners |= dict.fromkeys(chain, owners[old])
    spans: dict[int, tuple[int, float]] = {}
    for slot, owner in owners.items():
        spans[owner] = live.born[owner], max(spans.get(owner, (0, 0))[1], live.last[slot])
    _reuse_donated(program, owners, spans, donated, len(live.steps))
    return Lifetimes(owners, spans, len(live.steps))


def _reuse_donated(
    program: Program, owners: dict[int, int], spans: dict[int, tuple[int, float]], donated: set[int], steps: int
) -> None:
    """Gives a result the memory of a donated argument that is like it and no longer read."""
    free: dict[object, list[int]] = {}
    for slot in sorted(donated, key=lambda slot: -spans[slot][1]):
        free.setdefault((program.slots[slot].type, program.slots[slot].layout), []).append(slot)
    donors = {}
    for born, owner in sorted((born, owner) for owner, (born, end) in spans.items() if born >= 0 and end == steps):
        options = free.get((program.slots[owner].type, program.slots[owner].layout))
        if options and spans[options[-1]][1] < born:
            donors[owner] = options.pop()
            spans[donors[owner]] = -1, spans.pop(owner)[1]
    owners |= {slot: donors[owner] for slot, owner in owners.items() if owner in donors}
