"""A plan as it was chosen, with what it costs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from spmd.graph.ir import Graph
from spmd.mesh.block import Shape
from spmd.mesh.cluster import Cluster
from spmd.planner.buckets import LARGEST_MEMBER
from spmd.planner.costs import hop_seconds, total_seconds
from spmd.planner.layers import lowerable
from spmd.planner.lower import lower
from spmd.planner.memory import Memory, memory_of
from spmd.planner.problem import Assignment
from spmd.planner.program import Compute, Move, Program, Repeat, walk
from spmd.rules.ops.elementwise import copy

# Makes the program that runs from the lowered one and its graph, as local fusion does.
Finish = Callable[[Program, Graph], Program]


def unfused(program: Program, graph: Graph) -> Program:
    return program


@dataclass
class Chosen:
    """The objective is that of the `lowered` plan, whose steps are the ones that were priced. `program` runs."""

    lowered: Program
    program: Program
    lower_bound: float | None = None
    cap: int | None = None
    # What it was lowered from, unless it was loaded.
    assignment: Assignment | None = None

    @staticmethod
    def of(assignment: Assignment, cluster: Cluster, finish: Finish) -> Chosen:
        lowered = lower(assignment := lowerable(assignment), cluster)
        return Chosen(lowered, finish(lowered, assignment.problem.graph), assignment=assignment)

    @cached_property
    def objective(self) -> float:
        return total_seconds(self.lowered) - _shared_starts(self.lowered)

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.program)


def fits_a_bucket(shape: Shape, itemsize: float) -> bool:
    return math.prod(shape) * itemsize <= LARGEST_MEMBER


def _shared_starts(program: Program) -> float:
    """The latencies that the objective of a gradient's plan leaves out, because buckets share them.

    They are those of small results, and of small tensors that set out in the backward pass and are read only after it.
    Those in a loop count in full.
    """
    steps, seconds = list(walk(program.steps)), 0.0
    ops = [number for number, (step, _) in enumerate(steps) if isinstance(step, Compute)]
    if (last := max((number for number in ops if steps[number][0].backward), default=None)) is None:
        return 0.0
    end, first_read = min((number for number in ops if number > last), default=len(steps)), dict[int, float]()
    loops = (x for x in program.steps if isinstance(x, Repeat) and not x.layers)
    looped = {step.writes[0] for loop in loops for step, _ in walk(loop.steps)}
    for number, (step, rounds) in reversed(list(enumerate(steps))):
        only_moves = isinstance(step, Move) or step.op is copy
        read = first_read.get(step.writes[0], math.inf) if only_moves else number
        for slot in step.reads:
            first_read[slot] = min(first_read.get(slot, math.inf), read)
        if isinstance(step, Move) and not step.hop.is_local and (read == math.inf or number < end <= read):
            is_small = fits_a_bucket(step.hop.source.shape, program.slots[step.reads[0]].itemsize)
            seconds += (is_small and step.writes[0] not in looped) * rounds * hop_seconds(step.hop, 0, program.cluster)
    return seconds
