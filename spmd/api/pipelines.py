"""Plans a pipeline: layouts are chosen for one stage's mesh, and the lowered plan is then cut."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from spmd.api.choosing import Goal, choose
from spmd.errors import Error
from spmd.graph.ir import Graph
from spmd.graph.tree import map_leaves
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.chosen import Chosen, Finish, unfused
from spmd.planner.given import pose
from spmd.planner.pipeline.parts import finished
from spmd.planner.pipeline.placement import named_cuts, staged
from spmd.planner.pipeline.stages import Pipeline, relocated, stage_meshes
from spmd.planner.pipeline.tied import with_separate_totals
from spmd.planner.problem import Assignment, Problem

# A search sees the plan before it is cut. If a stage does not fit, it is asked this often for a leaner one.
RETRIES, MARGIN = 3, 0.9


def pipeline_of(pipeline: Any, mesh: ProcessMesh) -> Pipeline | None:
    """None if there is only one stage."""
    pipeline = Pipeline(pipeline) if isinstance(pipeline, str) else pipeline
    if not isinstance(pipeline, Pipeline | None):
        raise Error(f"pipeline is {pipeline!r}. Give the name of a mesh axis, or a spmd.Pipeline.")
    return pipeline if pipeline and mesh[pipeline.axis] > 1 else None


def choose_pipeline(
    graph: Graph,
    mesh: ProcessMesh,
    pipeline: Pipeline,
    layouts: tuple[Any, Any],
    donated: Collection[str],
    held: Mapping[str, DistAttr],
    goal: Goal,
    finish: Finish,
) -> tuple[Problem, Chosen]:
    """The problem is that of the first stage's mesh."""
    first = stage_meshes(mesh, pipeline.axis)[0]

    def moved(layout: Any) -> Any:
        is_alike = isinstance(layout, DistAttr) and {*layout.split_axes, *layout.partial} <= {*first.names}
        return relocated(layout, first) if is_alike and pipeline.axis not in layout.split_axes else layout

    specs = [map_leaves(lambda _, layout: moved(layout), side) for side in layouts]
    held = {name: layout for name, x in held.items() if (layout := moved(x)).mesh == first}
    problem = pose(with_separate_totals(graph), first, specs[0], specs[1], donated, held)
    given, cap = problem.given, goal.memory or (goal.cluster.memory if goal.auto else None)
    if any(x.mesh != first for side in (given.inputs, given.outputs, given.marks) for x in side.values()):
        raise Error(f"A pipeline chooses each value's stage itself. Give layouts on the axes of {first}.")

    def cut(whole: Chosen, bound: float | None = None) -> Chosen:
        assert whole.assignment
        own = whole.assignment.problem
        cuts = named_cuts(own.graph, mesh, pipeline)
        lowered = staged(whole.lowered, mesh, pipeline, own.given.ties, cuts, cap or goal.cluster.memory)
        return Chosen(lowered, finished(lowered, lambda part: finish(part, own.graph)), bound, cap, whole.assignment)

    searched = partial(_searched, problem, goal, cut)
    return problem, choose(problem, goal, lambda x: cut(Chosen.of(x, goal.cluster, unfused)), searched)


def _searched(
    problem: Problem, goal: Goal, cut: Callable[..., Chosen], cap: int | None, seed: Assignment | None
) -> Chosen:
    """The first plan that fits once it is cut, or else the leanest. Cutting only adds steps, so the bound holds."""
    from spmd.planner.search.solve import search

    def within(allowed: int | None, seconds: float) -> Chosen:
        return search(problem, goal.cluster, allowed, seconds, unfused, goal.dialect, seed)

    whole = within(None, goal.time_limit / (2 if cap else 1))
    best = cut(whole, whole.lower_bound)
    for _ in range(RETRIES):
        if not cap or best.memory.peak_bytes <= cap:
            break
        allowed = int(whole.memory.peak_bytes * cap / best.memory.peak_bytes * MARGIN)
        whole = within(allowed, goal.time_limit / 2 / RETRIES)
        best = min(best, cut(whole, best.lower_bound), key=lambda chosen: chosen.memory.peak_bytes)
        if whole.memory.peak_bytes > allowed:
            break
    return best
