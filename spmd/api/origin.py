"""Where a `Program` gets its program for a call."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spmd.api.arguments import refuse_other_fixed, refuse_other_names, sizes_of
from spmd.api.arrays import pick_communicator
from spmd.api.choosing import Goal, choose_whole, no_collection
from spmd.api.lazy.array import ShardedArray
from spmd.api.lowered import Lowered
from spmd.api.nans import is_debugging_nans
from spmd.api.nesting import TreeShape
from spmd.api.pipelines import choose_pipeline
from spmd.api.versions import KEPT, Programs, Sizes, Version, literals_of
from spmd.errors import Error, RetraceWarning
from spmd.frontend.numpy.function import ArraySpec, TracedFunction, argument_names, trace, type_of
from spmd.frontend.numpy.places import Route
from spmd.frontend.numpy.tracer import raising
from spmd.graph.ir import OUTSIDE, Graph, Layers
from spmd.graph.patterns import Pattern
from spmd.graph.tree import leaves, map_leaves, matching
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.chosen import Chosen, unfused
from spmd.planner.given import matched, pose
from spmd.planner.layers import unrolled
from spmd.planner.pipeline.stages import Pipeline
from spmd.planner.program import Program
from spmd.rules.symbols import Symbolic, bound
from spmd.runtime.communicator import Communicator
from spmd.runtime.cpu.backend import CPU

# Symbols are shown and priced at this size times the number of ranks.
NOMINAL_SIZE = 16
# A cache that fills, or a setting that changes now and then, is no cause for a warning.
TRACES_IN_A_ROW = 5


class Origin:
    """A traced `function` whose arguments have these `names`. It is shown at its symbols' `nominal` sizes."""

    first: Version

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
        self._connected: dict[int, Communicator] = {}
        sizes = (size for var in traced.graph.inputs.values() for size in traced.graph.types[var].shape)
        self.nominal = {str(size): NOMINAL_SIZE * mesh.size for size in sizes if isinstance(size, Symbolic)}

    def at(self, sizes: Mapping[str, int]) -> Lowered:
        return self.first.at(tuple((name, sizes[name]) for name in self.nominal))

    def version_for(self, args: tuple[Any, ...], given: Mapping[str, Any], shape: TreeShape | None) -> Version:
        """The one that serves this call. `shape` is that of the arguments, whose leaves are `given`."""
        if shape is None or shape is not self.first.accepted:
            refuse_other_names(self.traced, given)
            self.first.accepted = shape
        refuse_other_fixed(self.traced.fixed, given)
        return self.first

    def for_saving(self, sizes: Mapping[str, int]) -> tuple[TracedFunction, Lowered]:
        return self.traced, self.at(sizes)

    def unrolled(self) -> Origin:
        """This with each layer written out, and with arguments and results of its own."""
        if not self.traced.graph.layered:
            return self
        chosen, layers = self.at({}).chosen, next(iter(self.traced.graph.layered.values()))
        assignment = chosen.assignment
        assert assignment
        if assignment.problem.graph.layered:
            flat = Chosen.of(assignment := unrolled(assignment), chosen.lowered.cluster, self._finished)
            chosen = replace(flat, lower_bound=chosen.lower_bound, cap=chosen.cap)
        graph = assignment.problem.graph
        traced = replace(self.traced, graph=graph, results=_by_layer(self.traced.results, layers, graph.outputs))
        origin = Origin(self.function, self.names, traced, self.mesh, self._comm, self.fuses)
        lowered = Lowered(graph, lambda: origin.communicator, chosen, assignment.problem)
        origin.first = Version(traced, lambda sizes: lowered)
        return origin

    @property
    def communicator(self) -> Communicator:
        # Not a cached_property: Python 3.11's has one lock for all plans, and joining waits for the other ranks.
        return self._connected.get(0) or self._connected.setdefault(0, pick_communicator(self.mesh, self._comm))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether the function takes the traced path at these sizes."""
        return all(guard.holds(sizes) for guard in self.traced.graph.guards)

    def _finished(self, program: Program, graph: Graph) -> Program:
        # A NaN could be traced only as far as the fused kernel.
        return CPU.fuse(program, graph) if self.fuses and not is_debugging_nans() else program


class Options(NamedTuple):
    """The options of `spmd.plan` that say how to trace and to choose."""

    layouts: Mapping[str, Any] | None
    out_layouts: Any
    donate: str | Iterable[str]
    strict: bool
    patterns: tuple[Pattern, ...]
    goal: Goal
    pipeline: Pipeline | None = None
    # For some results, the argument whose layout each must have.
    ties: Mapping[str, str] | None = None


class FromFunction(Origin):
    """The function is traced again when a guard fails. Layouts are chosen for each graph and each set of sizes."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], mesh: ProcessMesh, comm: Any, options: Options
    ) -> None:
        arguments = dict(zip(names := argument_names(function, len(args)), args))
        traced, given = trace(function, arguments, options.strict, options.patterns), leaves(arguments)
        super().__init__(function, names, traced, mesh, comm, bool(options.patterns))
        # The arguments without their data, to trace again between calls.
        self._structure = map_leaves(lambda path, _: path, arguments)
        self._numbers = {name: x for name, x in given.items() if not (kind := type_of(x)) or not kind.shape}
        self._held = {name: x.layout for name, x in given.items() if isinstance(x, ShardedArray)}
        self._options, self._donate = options, _globs(options.donate)
        matched(dict.fromkeys(self._donate), traced.graph.inputs, "donate")
        self._programs = [self._programs_of(traced.graph)]
        self.first = Version(traced, self._programs[0].at)
        self._versions, self._traces_in_a_row = [self.first] * (not self.first.cause), 0

    def version_for(self, args: tuple[Any, ...], given: Mapping[str, Any], shape: TreeShape | None) -> Version:
        if not self.traced.guards:
            return super().version_for(args, given, shape)
        sizes, cause = self._sizes(given) if self.nominal else None, None
        for version in self._versions:
            guards = version.traced.guards
            assert guards
            if shape is None or shape is not version.accepted:
                if not guards.fit_structure(dict(zip(self.names, args))):
                    continue
                version.accepted = shape
            if sizes and not (self.holds(sizes) if version is self.first else version.sizes == sizes):
                continue
            if not guards.fit_values(given):
                cause = Route("depends on an argument that has changed", None, True)
            elif changed := guards.changed_outside():
                cause = changed._replace(name=f"reads {changed.name}, which has changed")
                self._versions = [x for x in self._versions if x is not version]
            else:
                self._traces_in_a_row = 0
                return version
        with no_collection():
            return self._traced_for(dict(zip(self.names, args)), given, cause)

    def _sizes(self, given: Mapping[str, Any]) -> dict[str, int]:
        graph = self.traced.graph
        return sizes_of(graph, given, [name for name in graph.inputs if name in given])

    def _traced_for(self, arguments: dict[str, Any], given: Mapping[str, Any], cause: Route | None) -> Version:
        first, options = self.traced, self._options
        assert first.guards
        # What the function itself puts into its arguments, and the fields of dataclasses, may change.
        free = (*first.guards.records, *(f"{path}." for path in (first.edits.contents if first.edits else ())))
        if not all(name.startswith(free) for name in given.keys() ^ {*first.graph.inputs, *first.fixed}):
            refuse_other_names(first, given)
        fixed = {name: x for name, x in first.fixed.items() if isinstance(x, int | str) and not name.startswith(free)}
        refuse_other_fixed(fixed, given)
        sizes, kinds = self._sizes(given), first.guards.kinds

        def as_planned(path: str, x: Any) -> Any:
            if isinstance(x, ShardedArray | int) and kinds.get(path) is float:
                return float(x)
            return x.dtype.type() if isinstance(x, ShardedArray) and kinds.get(path) is np.generic else x

        arguments = map_leaves(as_planned, arguments)
        traced = trace(self.function, arguments, options.strict, options.patterns, first.graph.inputs, is_call=True)
        assert traced.effects
        try:
            version = self._version_of(traced, sizes)
        except BaseException:
            traced.effects.undo()
            raise
        self._versions = [version, *self._versions[: KEPT - 1]] if not version.cause else self._versions
        self._traces_in_a_row += 1
        if (cause := version.cause or cause) and self._traces_in_a_row == TRACES_IN_A_ROW:
            message = (
                f"The function {cause.name}, so the plan traces it again at every call, which is slow. Pass what "
                "changes as arrays or floats among the arguments, return what it stores, and draw random numbers "
                "with spmd.nn.Random."
            )
            file, line = cause.source or ("<unknown>", 0)
            warnings.warn_explicit(
                f"{cause.source}: {message}" if cause.source else message, RetraceWarning, file, line
            )
        return version

    def _programs_of(self, graph: Graph, varying: Iterable[int] = ()) -> Programs:
        # A fused kernel does not raise for a floating-point error.
        return Programs(graph, self.fuses and not raising(np.geterr()), self._lower, {*varying})

    def _version_of(self, traced: TracedFunction, sizes: Mapping[str, int]) -> Version:
        new, literals = self._programs_of(traced.graph), literals_of(traced.graph)
        old = next((x for x in self._programs if x.structure == new.structure), None)
        varying = (old or new).varying_for(literals)
        programs = old if old and len(varying) == len(old.inputs) else self._programs_of(traced.graph, varying)
        programs.at(())
        self._programs = [programs, *(x for x in self._programs[: KEPT - 1] if x is not old)]
        return Version(traced, programs.at, {name: literals[var].array for name, var in programs.inputs.items()}, sizes)

    def for_saving(self, sizes: Mapping[str, int]) -> tuple[TracedFunction, Lowered]:
        """As the function is now, with the floats that decide its path among the fixed arguments."""
        traced, guards = self.traced, self.traced.guards
        if guards and (self.first.cause or guards.changed_outside() or not self.holds(sizes)):
            traced = self._trace_again(sizes)
        if traced.edits:
            raise Error(f"The function changes its argument {min(traced.edits.contents)}, which a saved plan cannot. "
                        "Return the new values instead.")  # fmt: skip
        if traced.effects and (route := traced.effects.lasting):
            raise Error(
                f"The function {route.name}, which a saved plan cannot. Do that outside it, and draw random numbers "
                "with spmd.nn.Random. If it only fills a cache, call the plan once before saving it.",
                route.source,
            )
        lowered = self.at(sizes) if traced is self.traced else self._programs_of(traced.graph).at(())
        return replace(
            traced, fixed={**traced.fixed, **(traced.guards.numbers.deciding() if traced.guards else {})}
        ), lowered

    def _lower(self, graph: Graph, fuses: bool, named_sizes: Sizes) -> Lowered:
        sizes, options = dict(named_sizes), self._options
        graph = graph if not sizes or self.holds(sizes) else self._trace_again(sizes).graph
        graph, layouts = graph.with_sizes(sizes) if sizes else graph, (options.layouts, options.out_layouts)
        arguments = [name for name in graph.inputs if not name.startswith(OUTSIDE)]
        donated = frozenset(name for glob in self._donate for name in matching(glob, arguments))
        finished = self._finished if fuses else unfused
        goal = options.goal._replace(cluster=options.goal.cluster.for_job(self.mesh.size))
        if options.pipeline:
            given = layouts, donated, self._held
            problem, chosen = choose_pipeline(graph, self.mesh, options.pipeline, *given, goal, finished)
        else:
            problem = pose(graph, self.mesh, *layouts, donated, self._held, options.ties)
            chosen = choose_whole(problem, goal, finished)
        if graph.layered and chosen.assignment and not chosen.assignment.problem.graph.layered:
            problem = chosen.assignment.problem
        return Lowered(problem.graph, lambda: self.communicator, chosen, problem)

    def _trace_again(self, sizes: Mapping[str, int]) -> TracedFunction:
        graph = self.traced.graph
        specs = {name: ArraySpec(*bound(graph.types[var], sizes)[:2]) for name, var in graph.inputs.items()}
        arguments = map_leaves(lambda _, name: (specs | self._numbers)[name], self._structure)
        return trace(self.function, arguments, self._options.strict, self._options.patterns)


def _by_layer(results: Any, layers: Layers, names: Collection[str]) -> Any:
    """Nested dicts of the names of outputs, with an entry for each layer that has one."""
    if not isinstance(results, dict):
        return results
    found = {}
    for is_layered, group in itertools.groupby(results.items(), lambda item: f".{layers}." in item[0]):
        for layer, (key, x) in itertools.product(layers.each() if is_layered else [layers], group):
            if not is_layered:
                found[key] = _by_layer(x, layers, names)
            elif (name := layers.renamed(x, layer)) in names:
                found[layers.renamed(key, layer)] = name
    return found


def _globs(donate: object) -> list[str]:
    if not isinstance(donate, Iterable | None):
        raise Error(f"donate is {donate!r}. Give the name of an argument, or a list of names.")
    return [donate] if isinstance(donate, str) else [*map(str, donate or ())]
