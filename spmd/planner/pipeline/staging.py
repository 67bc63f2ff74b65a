"""From a plan for one stage's mesh to the pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from spmd.errors import Error, suggest
from spmd.graph.ir import Graph
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.pipeline.balance import balanced
from spmd.planner.pipeline.body import Body
from spmd.planner.pipeline.placement import placed
from spmd.planner.pipeline.schedules import Order
from spmd.planner.pipeline.settings import Pipeline, stage_meshes
from spmd.planner.program import Plan, Staging


def staged(
    whole: Plan, mesh: ProcessMesh, pipeline: Pipeline, ties: Mapping[str, str], cuts: Sequence[int], cap: int | None
) -> Plan:
    """`whole` is lowered for the first stage's mesh. Without `cuts`, they are chosen to fit the memory `cap`."""
    body, meshes = Body(whole), stage_meshes(mesh, pipeline.axis)
    order = Order(len(meshes), pipeline.interleave, body.loop.rounds)
    if not cuts:
        places = body.cuts(order.passes // 2)
        loads, temporaries = body.loads(places)
        firsts = balanced(loads, order, cap and max(cap - temporaries, 1))
        cuts = [places[first - 1] for first in firsts[1:-1]]
    return restaged(Staging(whole, pipeline.axis, tuple(cuts), ties), mesh, body)


def restaged(staging: Staging, mesh: ProcessMesh, body: Body | None = None) -> Plan:
    """The pipeline that `staging` describes."""
    whole, axis, cuts, ties = staging
    meshes = stage_meshes(mesh, axis)
    if whole.mesh != meshes[0] or (len(cuts) + 1) % len(meshes) or list(cuts) != sorted({*cuts}):
        raise Error(
            f"{len(cuts)} cuts do not fit {len(meshes)} stages. Give them in the model's order, none twice, "
            "and one fewer than the stages times their interleaved chunks."
        )
    return replace(placed(body or Body(whole), cuts, mesh, meshes, axis, ties), staging=staging)


def named_cuts(graph: Graph, mesh: ProcessMesh, pipeline: Pipeline) -> list[int]:
    """The places just after the values that the pipeline's `cuts` name."""
    names, chunks = pipeline.cuts, mesh[pipeline.axis] * pipeline.interleave
    if names and len(names) != chunks - 1:
        raise Error(f"{len(names)} cuts do not make {chunks} chunks. Give {chunks - 1}.")
    places = {graph.labels.get(x.outputs[0], ""): x.place + 1 for x in graph.nodes if names and not x.backward}
    if unknown := [name for name in names if not name or name not in places]:
        raise Error(f"No value is named {unknown[0]!r}, so no stage can end there. {suggest(unknown[0], places)}")
    return [places[name] for name in names]
