"""Plans a pipeline: layouts are chosen for one stage's mesh, and the lowered plan is then cut."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from spmd.api.choosing import Goal, choose, refuse_excess
from spmd.errors import Error
from spmd.graph.ir import Graph
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.chosen import Chosen
from spmd.planner.given import pose
from spmd.planner.pipeline.parts import finished
from spmd.planner.pipeline.settings import Pipeline, stage_meshes
from spmd.planner.pipeline.staging import named_cuts, staged
from spmd.planner.pipeline.tied import with_separate_totals
from spmd.planner.pipeline.transfers import relocated
from spmd.planner.plan import Plan
from spmd.planner.problem import Problem

UNLIMITED = 1 << 62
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
    finish: Callable[[Plan, Graph], Plan],
) -> tuple[Problem, Chosen]:
    """The problem is that of the first stage's mesh."""
    first, cuts = stage_meshes(mesh, pipeline.axis)[0], named_cuts(graph, mesh, pipeline)
    alike = (x for x in held.items() if {*x[1].split_axes, *x[1].partial} <= {*first.names} - {pipeline.axis})
    held = {name: relocated(layout, first) for name, layout in alike}
    problem = pose(with_separate_totals(graph), first, *layouts, donated, held)
    given = problem.given
    if any(x.mesh != first for side in (given.inputs, given.outputs, given.marks) for x in side.values()):
        raise Error("A pipeline chooses each value's stage itself. Give layouts as text, with no mesh of their own.")
    cap, allowed = goal.memory or (goal.cluster.memory if goal.auto else None), UNLIMITED
    for _ in range(1 + RETRIES * goal.auto):
        whole = choose(problem, goal._replace(memory=allowed if goal.auto else None), donated, lambda plan: plan)
        lowered = staged(whole.lowered, mesh, pipeline, given.ties, cuts, cap or goal.cluster.memory)
        chosen = Chosen(lowered, finished(lowered, lambda part: finish(part, problem.graph)), cap=cap)
        if not cap or chosen.memory.peak_bytes <= cap:
            break
        allowed = int(whole.memory.peak_bytes * max(cap / chosen.memory.peak_bytes, 0.5) * MARGIN)
    refuse_excess(chosen, goal)
    return problem, chosen
