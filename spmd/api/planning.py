"""`spmd.plan`, and the callable that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from spmd.api.agreement import Agreement
from spmd.api.arguments import blocks_for, refuse_aliases, sizes_of
from spmd.api.arrays import as_mesh, pick_transport
from spmd.api.checking import Referee
from spmd.api.choosing import Goal, choose, goal_of, no_collection
from spmd.api.host_memory import require_room_for
from spmd.api.nans import is_debugging_nans, run_refusing_nans
from spmd.api.pipelines import choose_pipeline, pipeline_of
from spmd.api.ports import Nesting, Ports
from spmd.api.showing import Shown
from spmd.errors import Error
from spmd.graph.function import WRITTEN, ArraySpec, TracedFunction, argument_names, name_of, trace, type_of
from spmd.graph.ir import Graph
from spmd.graph.patterns import Pattern
from spmd.graph.rewrites import patterns_for
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner import plan as data
from spmd.planner.chosen import Chosen
from spmd.planner.fusion import fuse_locally
from spmd.planner.given import matched, pose
from spmd.planner.interpreter import Interpreter
from spmd.planner.memory import Memory
from spmd.planner.pipeline.running import interpreter_for
from spmd.planner.pipeline.settings import Pipeline
from spmd.planner.problem import Problem
from spmd.planner.recording import Watch
from spmd.planner.sharded import ShardedArray, give_up, moved
from spmd.planner.transport import Transport
from spmd.report.view import View
from spmd.rules.symbols import Symbolic, bound
from spmd.sim.timeline import Timeline, timeline_of

# Symbols are shown and priced at this size times the number of ranks, and the last few sizes stay lowered.
NOMINAL_SIZE = 16
KEPT_SIZES = 8


@dataclass
class Lowered:
    """A plan for fixed sizes, which is bound to its transport when it first runs."""

    graph: Graph
    program: data.Plan
    connect: Callable[[], Transport]
    chosen: Chosen
    problem: Problem | None = None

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


def plan(
    function: Callable[..., Any],
    *args: Any,
    mesh: ProcessMesh | str,
    layouts: Mapping[str, Any] | None = None,
    out_layouts: Any = None,
    donate: str | Iterable[str] = (),
    comm: Any = None,
    strict: bool = False,
    fuse: bool | Iterable[Pattern] = True,
    auto: bool = False,
    memory: int | float | str | None = None,
    cluster: str | os.PathLike[str] | None = None,
    time_limit: float | None = None,
    pipeline: Pipeline | str | None = None,
) -> Plan:
    """Traces `function(*args)` and chooses a layout for every value.

    args: arrays or `ArraySpec`s, nested in dicts, lists or tuples. Only their shapes and dtypes are read.
    layouts: layouts by argument path or glob. The rest is propagated from them.
    out_layouts: a layout for the result, or layouts nested like the results.
    donate: the arguments whose memory a call may reuse. Their successors among the results keep their layouts.
    comm: the mpi4py communicator to run on, by default the whole job's.
    strict: refuse a NumPy function with no rule, instead of gathering its operands.
    fuse: False turns pattern rewrites off; a list of `spmd.pattern`s is tried before the built-in ones.
    auto: search for the fastest layouts, in place of propagating the given ones, which are kept.
    memory: the most that a rank may hold, in bytes or like "80GB". A search takes the cluster's by default.
    cluster: the machines that times are predicted for: "cpu", "a100", "h100", or a TOML or JSON profile.
    time_limit: about how many seconds a search may take to improve on its first plan.
    pipeline: the mesh axis along which the loop of `accumulate` is cut into stages, or a `Pipeline`.
    """
    if not callable(function):
        raise Error(f"spmd.plan needs a function first, not a {type(function).__name__}.")
    goal = goal_of(auto, memory, cluster, time_limit)
    with no_collection():
        return Plan(function, args, as_mesh(mesh), layouts, out_layouts, donate, comm, strict, fuse, goal, pipeline)


class Plan(Shown):
    """What `spmd.plan` returns. Print it, call it like the function, or `check` it."""

    # That of the last call, which the next one most likely has too.
    _argument_nesting: Nesting | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        mesh: ProcessMesh,
        layouts: Mapping[str, Any] | None,
        out_layouts: Any,
        donate: str | Iterable[str],
        comm: Any,
        strict: bool,
        fuse: bool | Iterable[Pattern],
        goal: Goal,
        pipeline: Pipeline | str | None = None,
    ) -> None:
        self._pipeline = pipeline_of(pipeline, mesh)
        self._watch: Watch | None = None
        self._patterns, self._goal = patterns_for(fuse), goal
        self.mesh, self._function, self._comm, self._strict = mesh, function, comm, strict
        self._names, self._layouts = argument_names(function, len(args)), (layouts, out_layouts)
        self._traced = trace(function, dict(zip(self._names, args)), strict, self._patterns)
        graph, given = self._traced.graph, self._leaves(args)
        # The arguments without their data, to trace again for sizes at which the function takes another path.
        self._structure = map_leaves(lambda path, _: path, dict(zip(self._names, args)))
        self._numbers = {name: x for name, x in given.items() if not (kind := type_of(x)) or not kind.shape}
        self._held = {name: x.layout for name, x in given.items() if isinstance(x, ShardedArray)}
        self._written = [name.removeprefix(WRITTEN) for name in graph.outputs if name.startswith(WRITTEN)]
        patterns = dict.fromkeys([donate] if isinstance(donate, str) else map(str, donate))
        self._donated = frozenset(matched(patterns, graph.inputs, "donate"))
        sizes = (size for var in graph.inputs.values() for size in graph.types[var].shape)
        self._nominal = {str(size): NOMINAL_SIZE * mesh.size for size in sizes if isinstance(size, Symbolic)}
        self._lowered = lru_cache(KEPT_SIZES)(self._lower)
        self._shown = self._lowered(tuple(self._nominal.items()))

    @property
    def collectives(self) -> list[data.Collective]:
        """Each has a `kind`, its mesh `axes`, and `why` it is there."""
        return list(self._shown.program.collectives)

    @property
    def bytes_received(self) -> int:
        """The most that any rank receives in one run."""
        return self._shown.program.bytes_received

    @property
    def fused(self) -> list[data.Fusion]:
        """Each has the `pattern` that fired, and its `source` line."""
        return list(self._shown.program.fused)

    @property
    def objective_s(self) -> float:
        """The predicted seconds of all ops and collectives, one after another. A search minimises this."""
        return self._shown.chosen.objective

    @property
    def lower_bound_s(self) -> float | None:
        """No plan that the search could have chosen has a lower `objective_s`. None if there was no search."""
        return self._shown.chosen.lower_bound

    @property
    def step_s(self) -> float:
        """The predicted seconds of one run, with collectives overlapping ops where the cluster lets them."""
        return self._shown.timeline.seconds

    @property
    def peak_bytes(self) -> int:
        """The most memory that a rank holds at once, its arguments and results included."""
        return self._shown.memory.peak_bytes

    @property
    def layouts(self) -> dict[str, DistAttr]:
        """The layout of each argument, by path."""
        program = self._shown.program
        return {name: program.slots[slot].layout for name, slot in program.inputs.items()}

    @property
    def out_layouts(self) -> Any:
        """The layouts of the results, nested like them."""
        program = self._shown.program
        return map_leaves(lambda _, name: program.slots[program.outputs[name]].layout, self._traced.results)

    @cached_property
    def _view(self) -> View:
        shown = self._shown
        types = (self._traced.graph if self._holds(self._nominal) else shown.graph).types
        return View(name_of(self._function), shown.chosen, shown.timeline, types, self._nominal, shown.problem)

    def __repr__(self) -> str:
        return f"<plan of {name_of(self._function)} on {self.mesh!r}: {len(self.collectives)} collectives>"

    def __call__(self, *args: Any) -> Any:
        """Runs on MPI ranks under mpirun, else on virtual ranks. The results are `ShardedArray`s."""
        given = self._leaves(args)
        results = self._run(given, consume=True)
        for name in self._written:
            target, new = given[name], results[WRITTEN + name]
            if isinstance(target, ShardedArray):
                target._held = moved(new, target.layout)
            else:
                target[...] = np.asarray(new)
        return self._result_nesting.filled(results)[0]

    def check(self, *args: Any) -> float:
        """Runs the plan, and the function itself in one process, and raises `CheckError` if they differ.

        It returns the largest relative difference, and leaves the arguments as they are.
        """
        given = self._leaves(args)
        results = self._run(given, consume=False)
        referee = self._referee(sizes_of(self._traced, given))
        return referee.check_call(self._function, dict(zip(self._names, args)), results)

    def save(self, path: str | os.PathLike[str], sizes: Mapping[str, int] | None = None) -> None:
        """Writes it as JSON for `spmd.load_plan`. A plan with symbolic sizes is saved for the `sizes` given."""
        from spmd.api.saving import save_plan

        save_plan(self, path, sizes)

    def _referee(self, sizes: Mapping[str, int]) -> Referee:
        return Referee(self._at(sizes).graph, self._at(sizes).interpreter)

    @cached_property
    def _transport(self) -> Transport:
        return pick_transport(self.mesh, self._comm)

    def _leaves(self, args: tuple[Any, ...]) -> dict[str, Any]:
        if len(args) != len(self._names):
            raise Error(f"The plan takes {len(self._names)} arguments ({', '.join(self._names)}), not {len(args)}.")
        found: dict[str, Any] = {}
        if self._argument_nesting and self._argument_nesting.collect(args, found):
            return found
        tree = dict(zip(self._names, args))
        found, paths = leaves(tree), map_leaves(lambda path, _: path, tree)
        self._argument_nesting = Nesting(tuple(paths.values()))
        return found

    @cached_property
    def _result_nesting(self) -> Nesting:
        return Nesting([self._traced.results])

    def _holds(self, sizes: Mapping[str, int]) -> bool:
        return all(guard.holds(sizes) for guard in self._traced.graph.guards)

    def _lower(self, named_sizes: tuple[tuple[str, int], ...]) -> Lowered:
        sizes, traced = dict(named_sizes), self._traced
        if not self._holds(sizes):
            traced = self._trace_again(sizes)
        graph = traced.graph.with_sizes(sizes) if sizes else traced.graph

        def finish(program: data.Plan, posed: Graph) -> data.Plan:
            # A NaN could be traced only as far as the fused kernel.
            return fuse_locally(program, posed) if self._patterns and not is_debugging_nans() else program

        if self._pipeline:
            given = self._layouts, self._donated, self._held
            problem, chosen = choose_pipeline(graph, self.mesh, self._pipeline, *given, self._goal, finish)
        else:
            problem = pose(graph, self.mesh, *self._layouts, self._donated, self._held)
            chosen = choose(problem, self._goal, self._donated, lambda program: finish(program, problem.graph))
        return Lowered(problem.graph, chosen.program, lambda: self._transport, chosen, problem)

    def _trace_again(self, sizes: Mapping[str, int]) -> TracedFunction:
        graph = self._traced.graph
        specs = {name: ArraySpec(*bound(graph.types[var], sizes)) for name, var in graph.inputs.items()}
        arguments = map_leaves(lambda _, name: (specs | self._numbers)[name], self._structure)
        traced = trace(self._function, arguments, self._strict, self._patterns)
        if traced.graph.outputs.keys() != graph.outputs.keys():
            raise Error(f"With {dict(sizes)} the function returns or writes other arrays. Plan it for these sizes.")
        return traced

    def _at(self, sizes: Mapping[str, int]) -> Lowered:
        return self._lowered(tuple((name, sizes[name]) for name in self._nominal)) if sizes else self._shown

    def _run(self, given: Mapping[str, Any], consume: bool) -> dict[str, ShardedArray]:
        inputs = {} if self._nominal else self._shown.ports.ready(given)
        lowered, transport = self._at(sizes_of(self._traced, given, inputs)), self._transport
        program = lowered.program
        spent = [name for name in self._donated if isinstance(given[name], ShardedArray)] if consume else []
        refuse_aliases(given, {*spent, *self._written})
        lowered.agreement.require(given)
        for name in [name for name in program.inputs if name not in inputs]:
            slot, owned = program.slots[program.inputs[name]], name in self._donated
            inputs[name] = blocks_for(name, given[name], slot.layout, slot.dtype, transport, owned)
        for name in () if consume else self._donated:
            inputs[name] = {rank: block.copy() for rank, block in inputs[name].items()}
        interpreter = lowered.interpreter
        for name in spent:
            give_up(given[name])
        refuses_nans = not self._watch and is_debugging_nans()
        run = run_refusing_nans(interpreter, inputs) if refuses_nans else interpreter.run(inputs, self._watch)
        return lowered.ports.results(run)
