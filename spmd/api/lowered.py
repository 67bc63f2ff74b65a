"""A plan for fixed sizes, with what is derived from it when first needed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

from spmd.api.agreement import Agreement
from spmd.api.host_memory import require_room_for
from spmd.api.ports import Ports
from spmd.graph.ir import Graph
from spmd.planner.chosen import Chosen
from spmd.planner.memory import Memory
from spmd.planner.problem import Problem
from spmd.planner.program import Program
from spmd.runtime.communicator import Communicator
from spmd.runtime.cpu.backend import CPU
from spmd.runtime.executor import Executor
from spmd.runtime.pipeline import executor_for
from spmd.sim.timeline import Timeline, timeline_of

# The caches of these packages are keyed by shapes, so a plan at ever new sizes would fill them with hundreds of MB.
_PLANNING = ("spmd.mesh.", "spmd.planner.", "spmd.rules.", "spmd.runtime.")
# What is keyed by dtypes alone, and slow to make again.
_COMPILED = "spmd.runtime.cpu."
_LRU_CACHE = type(lru_cache(len))
MOST_CACHED_PROGRAMS = 8
_programs_run: WeakKeyDictionary[Communicator, int] = WeakKeyDictionary()


@dataclass
class Lowered:
    """It calls `connect` only to run, so that planning needs no MPI."""

    graph: Graph
    connect: Callable[[], Communicator]
    chosen: Chosen
    problem: Problem | None = None
    # If this is set before the first run, the torch backend runs it there.
    device: str | None = None

    @property
    def program(self) -> Program:
        return self.chosen.program

    @property
    def memory(self) -> Memory:
        return self.chosen.memory

    @cached_property
    def timeline(self) -> Timeline:
        return timeline_of(self.program)

    @cached_property
    def executor(self) -> Executor:
        communicator = self.connect()
        _programs_run[communicator] = count = _programs_run.get(communicator, 0) + 1
        if count > MOST_CACHED_PROGRAMS:
            _empty_caches()
        if self.device:
            from spmd.runtime.torch.backend import DeviceExecutor

            return DeviceExecutor(self.program, communicator, self.device)
        return executor_for(self.program, CPU, communicator)

    def require_room(self, shared_arguments: bool = False) -> None:
        if self.device in (None, "cpu"):
            require_room_for(self.memory, self.connect(), shared_arguments)

    @cached_property
    def agreement(self) -> Agreement:
        self.require_room(shared_arguments=True)
        return Agreement(self.program, self.connect())

    @cached_property
    def ports(self) -> Ports:
        return Ports(self.program, self.connect())


def _empty_caches() -> None:
    """Those that may drop an entry at any time, and so are safe to empty."""
    for name, module in sys.modules.copy().items():
        if name.startswith(_PLANNING) and not name.startswith(_COMPILED):
            for x in [*vars(module).values()]:
                if type(x) is _LRU_CACHE and x.cache_info().maxsize:
                    x.cache_clear()
