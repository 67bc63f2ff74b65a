"""What a user asks of a pipeline, the meshes of its stages, and the hops that carry a value between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.hops import Hop, all_reduce, move, reduce_scatter, send
from spmd.mesh.overlap import missing
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reshard import Hops, scattered
from spmd.planner.program import Move, Program, Repeat, Step

MAX_CHUNKS = 4096


@dataclass(frozen=True)
class Pipeline:
    """Cuts the loop of `accumulate` into one stage for each position along `axis`.

    interleave: the chunks of the model that each stage holds. 1 is the 1F1B schedule.
    cuts: the named values after which each chunk but the last ends. By default they are chosen by cost and memory.
    """

    axis: str = "pp"
    interleave: int = 1
    cuts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if type(self.interleave) is not int or not 1 <= self.interleave <= MAX_CHUNKS:
            raise Error(f"interleave is {self.interleave!r}. Give a whole number from 1 to {MAX_CHUNKS}.")
        if not isinstance(self.cuts, list | tuple) or not all(isinstance(name, str) for name in self.cuts):
            raise Error(f"cuts is {self.cuts!r}. Give a list of the names of values.")
        object.__setattr__(self, "cuts", tuple(self.cuts))


@lru_cache(maxsize=64)
def stage_meshes(mesh: ProcessMesh, axis: str) -> tuple[ProcessMesh, ...]:
    """For each position along `axis`, the mesh of the other axes."""
    if mesh[axis] > MAX_CHUNKS:
        raise Error(f"{mesh[axis]} stages are past the limit of {MAX_CHUNKS}. Use a shorter {axis} axis.")
    others = {name: mesh[name] for name in mesh.names if name != axis} or {axis: 1}
    grids = (mesh.grid.take(stage, mesh.names.index(axis)) for stage in range(mesh[axis]))
    return tuple(ProcessMesh(grid.ravel().tolist(), **others) for grid in grids)


@lru_cache(maxsize=1 << 14)
def relocated(layout: DistAttr, mesh: ProcessMesh) -> DistAttr:
    """`mesh` is another stage's, or that of all the stages, which then hold a copy each."""
    return layout if layout.mesh == mesh else DistAttr(mesh, layout.dims, layout.partial, layout.reduction)


@lru_cache(maxsize=1 << 14)
def relocated_hop(hop: Hop, mesh: ProcessMesh) -> Hop:
    received = hop.received
    if np.ndim(received) and len(mesh.names) > len(hop.source.mesh.names):
        sizes = dict(zip(hop.source.mesh.names, np.shape(received)))
        received = received.reshape([sizes.get(name, 1) for name in mesh.names])
    return replace(hop, source=relocated(hop.source, mesh), target=relocated(hop.target, mesh), received=received)


@lru_cache(maxsize=1 << 12)
def transfer(layout: DistAttr, mesh: ProcessMesh, axis: str, itemsize: float, cluster: Cluster) -> Hops:
    """Where it is quicker, the replicas within a node each send a part, and the receivers gather the parts."""
    own, target = layout.mesh, relocated(layout, mesh)
    ways: list[Hops] = [(send(layout, target, axis),)]
    free = (name for name in own.names if name not in layout.split_axes + layout.partial)
    near = tuple(name for name in free if cluster.neighbours(own, (name,)) == own[name] > 1)
    if near and layout.dims and not layout.has_halo and cluster.node(own.ranks[0]) != cluster.node(mesh.ranks[0]):
        part = scattered(layout, near)
        arrived = relocated(part, mesh)
        ways.append((move(layout, part, cluster), send(part, arrived, axis), move(arrived, target, cluster)))
    return min(ways, key=lambda hops: sum(hop.seconds(itemsize, cluster) for hop in hops))


def relocated_plan(program: Program, mesh: ProcessMesh) -> Program:
    """The same plan on other ranks. It must use one mesh only. With axes of other sizes, it can only be priced."""
    if mesh == program.mesh:
        return program
    slots = tuple(slot._replace(layout=relocated(slot.layout, mesh)) for slot in program.slots)
    return replace(program, mesh=mesh, slots=slots, steps=relocated_steps(program.steps, mesh))


def relocated_steps(steps: Sequence[Any], mesh: ProcessMesh) -> tuple[Any, ...]:
    def moved(step: Step) -> Step:
        if isinstance(step, Move):
            return step._replace(
                hop=(relocated_hop if step.hop.source.mesh.shape == mesh.shape else _resized)(step.hop, mesh)
            )
        if isinstance(step, Repeat) and step.schedule:
            passes = tuple(x._replace(steps=relocated_steps(x.steps, mesh)) for x in step.schedule.passes)
            return Repeat.of_passes(step.rounds, step.schedule._replace(meshes=(mesh,), passes=passes))
        return step._replace(steps=relocated_steps(step.steps, mesh)) if isinstance(step, Repeat) else step

    return tuple(map(moved, steps))


@lru_cache(maxsize=1 << 12)
def _resized(hop: Hop, mesh: ProcessMesh) -> Hop:
    source, target = relocated(hop.source, mesh), relocated(hop.target, mesh)
    if hop.kind in ("all_reduce", "reduce_scatter"):
        return all_reduce(source, hop.axes) if hop.kind == "all_reduce" else reduce_scatter(source, target)
    return replace(hop, source=source, target=target, received=0 if hop.is_local else missing(source, target))
