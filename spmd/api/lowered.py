"""A plan for fixed sizes, with what is derived from it when first needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from spmd.api.agreement import Agreement
from spmd.api.host_memory import require_room_for
from spmd.api.ports import Ports
from spmd.graph.ir import Graph
from spmd.planner.chosen import Chosen
from spmd.planner.interpreter import Interpreter
from spmd.planner.memory import Memory
from spmd.planner.pipeline.running import interpreter_for
from spmd.planner.plan import Plan
from spmd.planner.problem import Problem
from spmd.planner.transport import Transport
from spmd.sim.timeline import Timeline, timeline_of


@dataclass
class Lowered:
    """It calls `connect` only to run, so that planning needs no MPI."""

    graph: Graph
    connect: Callable[[], Transport]
    chosen: Chosen
    problem: Problem | None = None

    @property
    def program(self) -> Plan:
        return self.chosen.program

    @property
    def memory(self) -> Memory:
        return self.chosen.memory

    @cached_property
    def timeline(self) -> Timeline:
        return timeline_of(self.program)

    @cached_property
    def interpreter(self) -> Interpreter:
        return interpreter_for(self.program, self.connect())

    @cached_property
    def agreement(self) -> Agreement:
        require_room_for(self.memory, self.connect(), shared_arguments=True)
        return Agreement(self.program, self.connect())

    @cached_property
    def ports(self) -> Ports:
        return Ports(self.program, self.connect())
