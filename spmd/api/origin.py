"""Where a `Plan` gets its program for the sizes of a call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from spmd.api.arrays import pick_transport
from spmd.api.choosing import Goal, choose
from spmd.api.lowered import Lowered
from spmd.api.nans import is_debugging_nans
from spmd.api.pipelines import choose_pipeline
from spmd.errors import Error
from spmd.graph.function import ArraySpec, TracedFunction, argument_names, trace, type_of
from spmd.graph.ir import Graph
from spmd.graph.patterns import Pattern
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.fusion import fuse_locally
from spmd.planner.given import matched, pose
from spmd.planner.pipeline.settings import Pipeline
from spmd.planner.plan import Plan
from spmd.planner.sharded import ShardedArray
from spmd.planner.transport import Transport
from spmd.rules.symbols import Symbolic, bound

# Symbols are shown and priced at this size times the number of ranks, and the last few sizes stay lowered.
NOMINAL_SIZE = 16
KEPT_SIZES = 8


class Origin(ABC):
    """A traced `function` whose arguments have these `names`. It is shown at its symbols' `nominal` sizes."""

    def __init__(
        self,
        function: Callable[..., Any],
        names: list[str],
        traced: TracedFunction,
        mesh: ProcessMesh,
        comm: Any,
        fuses: bool,
    ) -> None:
        self.function, self.names, self.traced = function, names, traced
        self.mesh, self._comm, self.fuses = mesh, comm, fuses
        self._connected: dict[int, Transport] = {}
        sizes = (size for var in traced.graph.inputs.values() for size in traced.graph.types[var].shape)
        self.nominal = {str(size): NOMINAL_SIZE * mesh.size for size in sizes if isinstance(size, Symbolic)}

    @abstractmethod
    def at(self, sizes: Mapping[str, int]) -> Lowered: ...

    @property
    def transport(self) -> Transport:
        # Not a cached_property: Python 3.11's has one lock for all plans, and joining waits for the other ranks.
        return self._connected.get(0) or self._connected.setdefault(0, pick_transport(self.mesh, self._comm))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether the function takes the traced path at these sizes."""
        return all(guard.holds(sizes) for guard in self.traced.graph.guards)

    def _finished(self, program: Plan, graph: Graph) -> Plan:
        # A NaN could be traced only as far as the fused kernel.
        return fuse_locally(program, graph) if self.fuses and not is_debugging_nans() else program


class Wishes(NamedTuple):
    """The options of `spmd.plan` that say how to trace and to choose."""

    layouts: Mapping[str, Any] | None
    out_layouts: Any
    donate: str | Iterable[str]
    strict: bool
    patterns: tuple[Pattern, ...]
    goal: Goal
    pipeline: Pipeline | None


class FromFunction(Origin):
    """The function is traced once. Layouts are chosen for each set of sizes."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], mesh: ProcessMesh, comm: Any, wishes: Wishes
    ) -> None:
        arguments = dict(zip(names := argument_names(function, len(args)), args))
        traced, given = trace(function, arguments, wishes.strict, wishes.patterns), leaves(arguments)
        super().__init__(function, names, traced, mesh, comm, bool(wishes.patterns))
        # The arguments without their data, to trace again for sizes at which the function takes another path.
        self._structure = map_leaves(lambda path, _: path, arguments)
        self._numbers = {name: x for name, x in given.items() if not (kind := type_of(x)) or not kind.shape}
        self._held = {name: x.layout for name, x in given.items() if isinstance(x, ShardedArray)}
        self._donated = frozenset(matched(dict.fromkeys(_globs(wishes.donate)), traced.graph.inputs, "donate"))
        self._wishes, self._lowered = wishes, lru_cache(KEPT_SIZES)(self._lower)

    def at(self, sizes: Mapping[str, int]) -> Lowered:
        return self._lowered(tuple((name, sizes[name]) for name in self.nominal))

    def _lower(self, named_sizes: tuple[tuple[str, int], ...]) -> Lowered:
        sizes, wishes = dict(named_sizes), self._wishes
        graph = (self.traced if self.holds(sizes) else self._trace_again(sizes)).graph
        graph, layouts = graph.with_sizes(sizes) if sizes else graph, (wishes.layouts, wishes.out_layouts)
        if wishes.pipeline:
            given = layouts, self._donated, self._held
            problem, chosen = choose_pipeline(graph, self.mesh, wishes.pipeline, *given, wishes.goal, self._finished)
        else:
            problem = pose(graph, self.mesh, *layouts, self._donated, self._held)
            chosen = choose(problem, wishes.goal, self._donated, lambda x: self._finished(x, problem.graph))
        return Lowered(problem.graph, lambda: self.transport, chosen, problem)

    def _trace_again(self, sizes: Mapping[str, int]) -> TracedFunction:
        graph = self.traced.graph
        specs = {name: ArraySpec(*bound(graph.types[var], sizes)) for name, var in graph.inputs.items()}
        arguments = map_leaves(lambda _, name: (specs | self._numbers)[name], self._structure)
        traced = trace(self.function, arguments, self._wishes.strict, self._wishes.patterns)
        if traced.graph.outputs.keys() != graph.outputs.keys():
            raise Error(f"With {dict(sizes)} the function returns or writes other arrays. Plan it for these sizes.")
        return traced


def _globs(donate: object) -> list[str]:
    if not isinstance(donate, Iterable | None):
        raise Error(f"donate is {donate!r}. Give the name of an argument, or a list of names.")
    return [donate] if isinstance(donate, str) else [*map(str, donate or ())]
