"""`spmd.plan`, and the callable that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from spmd.api.arguments import refuse_aliases, sizes_of
from spmd.api.arrays import as_mesh
from spmd.api.checking import Referee
from spmd.api.choosing import goal_of, no_collection
from spmd.api.lazy.array import ShardedArray
from spmd.api.lazy.tape import WAITING, run_waiting
from spmd.api.lowered import Lowered
from spmd.api.nans import is_debugging_nans, run_refusing_nans
from spmd.api.nesting import TreeShape
from spmd.api.origin import FromFunction, Options, Origin
from spmd.api.pipelines import pipeline_of
from spmd.api.versions import Version
from spmd.errors import Error
from spmd.files import FilePath, write_text
from spmd.frontend.numpy.function import name_of
from spmd.frontend.numpy.patterns import patterns_for
from spmd.graph.ir import WRITTEN
from spmd.graph.patterns import Pattern
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner import program as data
from spmd.planner.pipeline.stages import Pipeline
from spmd.report.listing import listing
from spmd.report.page import frame, page
from spmd.report.reasons import reason_for
from spmd.report.spans import predicted_events
from spmd.report.summary import summary
from spmd.report.text import joined
from spmd.report.trace import write_trace
from spmd.report.view import View
from spmd.runtime.arrays import give_up, overwrite, own_blocks
from spmd.runtime.binding import Watch
from spmd.runtime.collectives import Blocks
from spmd.runtime.communicator import Communicator, Turn
from spmd.runtime.executor import Executor

UNEQUAL = (
    "That must give the same on every rank. Draw random numbers with spmd.nn.Random, or seed every rank's generator "
    "alike, and read a clock outside the function."
)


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
    auto: bool | str = False,
    memory: int | float | str | None = None,
    cluster: str | os.PathLike[str] | None = None,
    time_limit: float | None = None,
    pipeline: Pipeline | str | None = None,
) -> Plan:
    """Traces `function(*args)` and chooses a layout for every value.

    args: arrays or `ArraySpec`s, nested in dicts, lists, tuples or dataclasses. Only their shapes and dtypes are read.
    layouts: layouts by argument path ("params.h.0.w"), its start, or a glob. The rest is propagated from them.
        An exact path beats a glob, and a later glob an earlier one. A `ShardedArray` brings its own.
    out_layouts: a layout for the result, layouts nested like the results, or a dict by path.
    donate: the arguments whose memory a call may reuse. Each is paired with a result of its shape and dtype, which gets
        its layout. A donated `ShardedArray` cannot be used again, but its copies and its `local` stay as they are. A
        plain array is copied first.
    comm: the mpi4py communicator to run on, by default the whole job's.
    strict: refuse a NumPy function with no rule, instead of gathering its operands.
    fuse: False turns pattern rewrites off; a list of `spmd.pattern`s is tried before the built-in ones.
    auto: search for the fastest layouts, in place of propagating the given ones, which are kept.
        "torch", "jax" or "paddle" searches within what that framework can express.
    memory: the most that a rank may hold, in bytes or like "80GB". A search takes the cluster's by default.
    cluster: the machines that times are predicted for: a preset such as "cpu" or "h100", or a TOML or JSON profile.
    time_limit: about how many seconds a search may take to improve on its first plan.
    pipeline: the mesh axis along which the loop of `accumulate` is cut into stages, or a `Pipeline`.
    """
    if not callable(function):
        raise Error(f"spmd.plan needs a function first, not a {type(function).__name__}.")
    goal, mesh = goal_of(auto, memory, cluster, time_limit), as_mesh(mesh)
    options = Options(layouts, out_layouts, donate, strict, patterns_for(fuse), goal, pipeline_of(pipeline, mesh))
    with no_collection():
        return Plan(FromFunction(function, args, mesh, comm, options))


class Plan:
    """What `spmd.plan` returns. Print it, call it like the function, or `check` it.

    A call gives a `ShardedArray` for each result. `plan.mesh` is its `ProcessMesh`.
    """

    def __init__(self, origin: Origin) -> None:
        # Its figures and reports are those of `_shown`, in which layers may be scans.
        self.mesh, self._source, self._shown = origin.mesh, origin, origin.at(origin.nominal)
        self._watch: Watch | None = None
        # That of the last call's arguments, which the next one most likely has too.
        self._last_shape: TreeShape | None = None

    @cached_property
    def _origin(self) -> Origin:
        return self._source.unrolled()

    @cached_property
    def _lowered(self) -> Lowered:
        """What runs."""
        return self._shown if self._origin is self._source else self._origin.at({})

    @property
    def collectives(self) -> list[data.Collective]:
        """Each has a `kind`, its mesh `axes`, `why` it is there, and its `tensor`, `shape`, `bytes`, `backward` and
        `source`. One in a loop or a scan over layers is listed once, and runs `count` times.
        """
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
        return {name: program.slots[slot].layout for name, slot in program.by_path(program.inputs).items()}

    @property
    def out_layouts(self) -> Any:
        """The layouts of the results, nested like them."""
        program = self._lowered.program
        return map_leaves(lambda _, name: program.slots[program.outputs[name]].layout, self._origin.traced.results)

    @cached_property
    def _view(self) -> View:
        return self._view_of(self._shown)

    def _view_of(self, shown: Lowered) -> View:
        origin = self._source
        types = (origin.traced.graph if origin.holds(origin.nominal) else shown.graph).types
        return View(name_of(origin.function), shown.chosen, shown.timeline, types, origin.nominal, shown.problem)

    def __repr__(self) -> str:
        return f"<plan of {name_of(self._source.function)} on {self.mesh!r}: {len(self.collectives)} collectives>"

    def __str__(self) -> str:
        return joined(listing(self._view))

    def summary(self) -> str:
        """One screen: time, memory, traffic, the arguments' layouts and the costliest collectives."""
        return joined(summary(self._view))

    def why(self, subject: str | int) -> str:
        """Explains a tensor, given its name, or a collective, given its index in `collectives`."""
        return joined(reason_for(self._view, subject).lines())

    def write_html(self, path: FilePath) -> None:
        """Writes one self-contained page on which to explore the plan."""
        write_text(path, page(self._view))

    def write_trace(self, path: FilePath) -> None:
        """Writes the predicted timeline as a Chrome trace, which Perfetto opens."""
        write_trace(path, predicted_events(self._view))

    def _repr_html_(self) -> str:
        return frame(self._view)

    def __call__(self, *args: Any) -> Any:
        """Runs on MPI ranks under mpirun, else on virtual ranks. The results are `ShardedArray`s."""
        with Turn(self._communicator):
            given = self._leaves(args)
            version = self._origin.version_for(args, given, self._last_shape)
            effects, edits = version.traced.effects, version.traced.edits
            try:
                if version.written or version.cause or edits or version.tests_identity:
                    version.refuse_shared(dict(zip(self._origin.names, args)), given)
                results = self._run(version, given, consume=True)
                for name in version.written:
                    target, new = given[name], results[WRITTEN + name]
                    if isinstance(target, ShardedArray) and target.base is None:
                        overwrite(target, new)
                    else:
                        target[...] = new
                if edits:
                    edits.apply(dict(zip(self._origin.names, args)), results)
                if effects and effects.changes:
                    effects.commit(results, given)
            finally:
                if effects and effects.changes:
                    effects.undo()
        return version.nesting.filled(results)[0]

    def check(self, *args: Any) -> float:
        """Runs the plan, and the function itself in one process, and raises `CheckError` if they differ.

        It returns the largest relative difference, and leaves the arguments as they are.
        """
        with Turn(self._communicator):
            given = self._leaves(args)
            version, names = self._origin.version_for(args, given, self._last_shape), self._origin.names
            if version.traced.effects:
                version.traced.effects.undo()
            results = self._run(version, given, consume=False)
            lowered = version.at(self._sizes(version, given))
            reference, arguments = version.reference(self._origin.function, names), dict(zip(names, args))
            return Referee(lowered.graph, lowered.executor).check_call(
                reference, {**arguments, **version.constants}, results
            )

    def save(self, path: str | os.PathLike[str], sizes: Mapping[str, int] | None = None) -> None:
        """Writes it as JSON for `spmd.load_plan`. A plan with symbolic sizes is saved for the `sizes` given."""
        from spmd.api.saving import save_plan

        save_plan(self._origin, path, sizes)

    def _referee(self) -> Referee:
        return Referee(self._lowered.graph, self._lowered.executor)

    @property
    def _communicator(self) -> Communicator:
        return self._origin.communicator

    def _leaves(self, args: tuple[Any, ...]) -> dict[str, Any]:
        if WAITING:
            run_waiting(self._communicator)
        if len(args) != len(names := self._origin.names):
            raise Error(f"The plan takes {len(names)} arguments ({', '.join(names)}), not {len(args)}.")
        if self._last_shape and (found := self._last_shape.leaves(args)) is not None:
            return found
        found = leaves(dict(zip(names, args)))
        self._last_shape = TreeShape.of(args, [*found])
        return found

    def _sizes(self, version: Version, given: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
        if version is not self._origin.first or not self._origin.nominal:
            return ()
        sizes = sizes_of(version.traced.graph, given)
        return tuple((name, sizes[name]) for name in self._origin.nominal)

    def _run(self, version: Version, given: Mapping[str, Any], consume: bool) -> dict[str, ShardedArray]:
        lowered = version.at(self._sizes(version, given))
        given = {**given, **version.constants} if version.constants else given
        inputs, spent, others = lowered.ports.ready(given)
        sizes_of(lowered.graph, given, others)
        program = lowered.program
        sharded = [name for name in others if isinstance(given[name], ShardedArray)]
        arguments, given = given, {**given, **{name: given[name]._stored() for name in sharded}} if sharded else given
        unready = [name for name in sharded if name in program.donated]
        spent = spent + unready if consume else []
        # No view of a ready argument is in the user's hands, so it can share memory only with itself.
        if version.written or unready or (spent and sharded) or len({*map(id, given.values())}) < len(given):
            refuse_aliases(arguments, spent + version.written, others)
        try:
            lowered.agreement.require(given)
        except Error as error:
            if version.cause:
                raise Error(
                    f"{error.message} The function {version.cause.name}. {UNEQUAL}", version.cause.source
                ) from None
            raise
        inputs |= lowered.ports.fitted(given, others)
        for name in () if consume else program.donated:
            inputs[name] = {rank: block.copy() for rank, block in inputs[name].items()}
        executor = lowered.executor
        give_up(map(given.__getitem__, spent))
        if ignored := version.traced.ignored:
            with np.errstate(**dict.fromkeys(ignored, "ignore")):  # type: ignore[arg-type]
                blocks = self._perform(executor, inputs)
        else:
            blocks = self._perform(executor, inputs)
        results = lowered.ports.results(blocks, program.outputs)
        # Another plan on virtual ranks has a lock of its own, and a thread may have donated these to it meanwhile.
        for name in {*sharded}.difference(unready):
            own_blocks(given[name])
        return results

    def _perform(self, executor: Executor, inputs: Mapping[str, Blocks]) -> Mapping[str, Blocks]:
        refuses_nans = not self._watch and is_debugging_nans()
        return run_refusing_nans(executor, inputs) if refuses_nans else executor.run(inputs, self._watch)


def load_plan(path: FilePath, *, ops: Iterable[Any] = (), comm: Any = None) -> Plan:
    """Reads what `plan.save` wrote, and verifies every op's layouts against its rule.

    ops: the ops of the plan that were declared with `spmd.op`, since code is not saved.
    comm: the mpi4py communicator to run on, by default the whole job's.
    """
    from spmd.api.saving import loaded

    with no_collection():
        return Plan(loaded(path, ops, comm))
