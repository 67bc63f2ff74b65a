"""A plan as it was chosen, with what it costs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from spmd.planner.costs import total_seconds
from spmd.planner.memory import Memory, memory_of
from spmd.planner.plan import Plan

# Makes the plan that runs from the lowered one, as local fusion does.
Finish = Callable[[Plan], Plan]


@dataclass
class Chosen:
    """The objective is that of the `lowered` plan, whose steps are the ones that were priced. `program` runs."""

    lowered: Plan
    program: Plan
    lower_bound: float | None = None
    cap: int | None = None

    @cached_property
    def objective(self) -> float:
        return total_seconds(self.lowered)

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.program)
