"""Reads the loop over micro-batches as a chain of blocks, between which it can be cut."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from spmd.errors import Error
from spmd.mesh.reductions import is_float
from spmd.planner.costs import step_seconds
from spmd.planner.pipeline.balance import Load
from spmd.planner.program import Compute, Move, Program, Repeat, Slot

# Whether a step is in the backward pass, and its place, which is negated there. Steps run in this order.
Turn = tuple[bool, int]
# Besides what it saves, a pass holds about this many of its largest temporaries at once.
TEMPORARIES = 3
UNSENDABLE = 1 << 32


class Body:
    """A step is *anchored* if it works on a micro-batch's activations. It then belongs to one block.

    The others take a micro-batch out of the batch, derive seeds, gather weights or make views. They are repeated
    wherever their results are needed.
    """

    def __init__(self, program: Program) -> None:
        loops = [index for index, step in enumerate(program.steps) if isinstance(step, Repeat)]
        loop = program.steps[loops[0]] if len(loops) == 1 else None
        if not isinstance(loop, Repeat) or any(isinstance(step, Repeat) for step in loop.steps):
            raise Error(
                "A pipeline cuts the loop over micro-batches, so the function needs exactly one. "
                "Sum the loss and the gradients with spmd.optim.accumulate."
            )
        self.program, self.loop = program, loop
        self.before, self.steps, self.after = (
            [step for step in steps if not isinstance(step, Repeat)]
            for steps in (program.steps[: loops[0]], loop.steps, program.steps[loops[0] + 1 :])
        )
        # The slot that owns the memory of each view.
        self.bases: dict[int, int] = {}
        for step in (*self.before, *self.steps, *self.after):
            if step.is_view:
                self.bases |= dict.fromkeys(step.writes, self.base(step.reads[0]))
        # The turn of each anchored step, by its index in the body; and of each slot that those write.
        self.turns: dict[int, Turn] = {}
        self.made: dict[int, Turn] = {}
        # The arguments that a value comes from, if it is the same for all micro-batches.
        self._sources: dict[int, frozenset[int]] = {slot: frozenset([slot]) for slot in program.inputs.values()}
        self._anchor()
        self._delay_moves()

    def base(self, slot: int) -> int:
        return self.bases.get(slot, slot)

    def _is_array(self, slot: int) -> bool:
        return math.prod(self.program.slots[slot].layout.shape) > 1

    def _anchor(self) -> None:
        slots, sources, totals = self.program.slots, self._sources, {new for _, new in self.loop.carried}
        for step in self.before:
            sources |= dict.fromkeys(step.writes, frozenset().union(*(sources[slot] for slot in step.reads)))
        for start, _ in self.loop.carried:
            del sources[start]
        for index, step in enumerate(self.steps):
            if all(slot in sources for slot in step.reads):
                sources |= dict.fromkeys(step.writes, frozenset().union(*(sources[slot] for slot in step.reads)))
                continue
            if step.is_view:
                continue
            turns = [self.made[base] for base in map(self.base, step.reads) if base in self.made]
            # A total is handed on where it was added to.
            if isinstance(step, Compute) and not (turns and step.writes[0] in totals):
                varies = any(slot not in sources and self._is_array(slot) for slot in step.reads)
                if turns or (varies and is_float(slots[step.writes[0]].dtype)):
                    turns.append((step.backward, -step.place if step.backward else step.place))
            if turns:
                self.turns[index] = max(turns)
                self.made |= dict.fromkeys(step.writes, max(turns))

    def _delay_moves(self) -> None:
        """A reduction stays with the op that left the parts. Any other reshard goes with its first reader."""
        first_read: dict[int, Turn] = {}
        for index in reversed(self.turns):
            step = self.steps[index]
            if isinstance(step, Move) and {*step.hop.source.partial} <= {*step.hop.target.partial}:
                self.turns[index] = self.made[step.writes[0]] = first_read.get(step.writes[0], self.turns[index])
            for base in map(self.base, step.reads):
                first_read[base] = min(first_read.get(base, self.turns[index]), self.turns[index])

    def _parameters(self, step: Compute | Move) -> list[int]:
        found = (source for slot in step.reads for source in self._sources.get(slot, ()))
        return [slot for slot in found if self._is_array(slot) and is_float(self.program.slots[slot].dtype)]

    @cached_property
    def _gaps(self) -> list[tuple[int, int]]:
        """Between each two ops that read parameters: the fewest activations that a cut would send, and its place."""
        reach: dict[int, int] = {}
        for index, (_, place) in self.turns.items():
            for base in map(self.base, self.steps[index].reads):
                if base in self.made and not self.made[base][0]:
                    reach[base] = max(reach.get(base, 0), abs(place))
        forward = {index: place for index, (backward, place) in self.turns.items() if not backward}
        places, changes = sorted({*forward.values()}), np.zeros(len(forward) + 1, np.int64)
        for slot, last in reach.items():
            if last > (first := self.made[slot][1]):
                changes[bisect.bisect_right(places, first)] += (weight := self._weight(slot))
                changes[bisect.bisect_right(places, last)] -= weight
        crossing = changes.cumsum().tolist()
        weighted = sorted({place for index, place in forward.items() if self._parameters(self.steps[index])})
        edges = itertools.pairwise(bisect.bisect_right(places, place) for place in weighted)
        narrowest = (min(reversed(range(*gap)), key=crossing.__getitem__) for gap in edges)
        return [(crossing[index], places[index]) for index in narrowest if crossing[index] < UNSENDABLE]

    def _weight(self, slot: int) -> int:
        """Statistics, such as those of a balancing loss, may cross anywhere."""
        return UNSENDABLE if (x := self.program.slots[slot]).is_routed else int(len(x.layout.shape) > 1)

    def cuts(self, chunks: int) -> list[int]:
        """The places at which blocks begin: the narrowest gaps, and wider ones only if those are too few."""
        if len(self._gaps) < chunks - 1:
            raise Error(
                f"The model can be cut into at most {len(self._gaps) + 1} chunks, not {chunks}. "
                "Use fewer stages, or interleave less."
            )
        widest = sorted(width for width, _ in self._gaps)[max(chunks - 2, 0)] if self._gaps else 0
        return [place for width, place in self._gaps if width <= widest]

    def totals(self, cuts: Sequence[int]) -> list[list[Slot]]:
        """The running totals that each block adds to."""
        found: list[list[Slot]] = [[] for _ in range(len(cuts) + 1)]
        for slot in (following for _, following in self.loop.carried if following in self.made):
            found[bisect.bisect_right(cuts, abs(self.made[slot][1]))].append(self.program.slots[slot])
        return found

    def loads(self, cuts: Sequence[int]) -> tuple[list[Load], int]:
        """What each block costs, and the bytes that a stage needs for temporaries."""
        slots, held = self.program.slots, np.array([sum(x.nbytes for x in own) for own in self.totals(cuts)], float)
        seconds, weights = np.zeros((2, len(cuts) + 1))
        saved: dict[int, int] = {}
        readers: dict[int, int] = {}
        for index, (backward, place) in self.turns.items():
            step, block = self.steps[index], bisect.bisect_right(cuts, abs(place))
            seconds[block] += step_seconds(self.program, step)
            readers |= {slot: block for slot in self._parameters(step) if slot not in readers}
            if backward:
                saved |= {x: block for x in map(self.base, step.reads) if x in self.made and not self.made[x][0]}
        for slot, block in readers.items():
            weights[block] += slots[slot].nbytes
        # The optimizer's state goes where the parameters do.
        held += weights / max(weights.sum(), 1) * sum(slots[slot].nbytes for slot in self.program.inputs.values())
        kept = np.bincount([*saved.values()], [slots[slot].nbytes for slot in saved], len(cuts) + 1)
        sizes = sorted(slots[slot].nbytes for slot in saved) or [0]
        return [Load(*row) for row in zip(seconds, kept, held)], TEMPORARIES * sizes[-1]
