"""Holds a trainer's fixed order of ranks against the mesh's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.train.frameworks.job import Job
from spmd.train.strategies import BATCH

# The dims of a trainer's two grids of ranks, outermost first: for the dense layers, and for the experts.
Order = tuple[tuple[str, ...], tuple[str, ...]]
USUAL: Order = ("pp", "replicas", "shards", "cp", "tp"), ("pp", "replicas", "others", "ep", "expert_tp")
# The ranks that communicate, by their dims.
DENSE = {
    "tp": ("tp",),
    "cp": ("cp",),
    "pp": ("pp",),
    "sharding": ("shards", "cp"),
    "data-parallel": ("replicas", "shards", "cp"),
}
SPARSE = {"ep": ("ep",), "expert-sharding": ("others",), "expert-data-parallel": ("replicas", "others")}


def placed(job: Job, orders: Sequence[Order] = (USUAL,)) -> tuple[Order, list[str]]:
    """An order whose groups each span as many nodes as the mesh's do, and a note unless they are the very same."""
    mesh, dims, per_node = job.parallel.mesh, _dims(job), job.cluster.ranks_per_node
    sizes, ours = {name: mesh.count(axes) for name, axes in dims.items()}, dict(zip(mesh.names, mesh.shape))
    pairs: dict[Order, dict[str, tuple[Array, Array]]] = {order: {} for order in orders}
    for order in orders:
        for grid, kinds in zip(order, (DENSE, SPARSE if job.model.experts else {})):
            theirs = {name: sizes[name] for name in grid}
            for kind, names in kinds.items():
                pairs[order][kind] = _groups(ours, (x for name in names for x in dims[name])), _groups(theirs, names)
    for order in orders:
        if all(np.array_equal(*pair) for pair in pairs[order].values()):
            return order, []
    for order in orders:
        if all(np.array_equal(_nodes(a, per_node), _nodes(b, per_node)) for a, b in pairs[order].values()):
            note = (
                f"The ranks are in another order than the mesh's, which is as good on --cluster {job.cluster.name!r}."
            )
            return order, [note]
    nodes = ((kind, _nodes(a, per_node), _nodes(b, per_node)) for kind, (a, b) in pairs[orders[0]].items())
    kind, asked, given = next(x for x in nodes if not np.array_equal(x[1], x[2]))
    shards = sorted(dims["shards"], key=lambda axis: axis in dims["ep"])
    axes = [*dims["pp"], *dims["replicas"], *shards, *dims["cp"], *dims["tp"]]
    way_out = "Give --mesh " + ",".join(f"{x}={mesh[x]}" for x in [*(x for x in mesh.names if x not in axes), *axes])
    if axes == [x for x in mesh.names if x in axes]:
        way_out = "Its experts lie on the innermost ranks, so add ep:cp to --strategy, or leave cp out"
    raise Error(
        f"{job.trainer} cannot order its ranks as {mesh}: with {per_node} ranks to a node, {kind} groups would span "
        f"{given.mean():g} nodes, not {asked.mean():g}. {way_out}."
    )


def _dims(job: Job) -> dict[str, tuple[str, ...]]:
    """The mesh axes that make up each dim of a trainer's grids."""
    replicas, experts = job.replica_axes, job.parallel.expert_axes
    shards = tuple(axis for axis in job.axes(*BATCH) if axis not in replicas)
    return {name: job.axes(name) for name in ("pp", "cp", "tp")} | {
        "replicas": replicas,
        "shards": shards,
        "ep": experts,
        "others": tuple(axis for axis in (*shards, *job.axes("cp")) if axis not in experts),
        "expert_tp": tuple(axis for axis in job.axes("tp") if axis not in experts),
    }


def _groups(sizes: Mapping[str, int], along: Iterable[str]) -> Array:
    """A row of ranks for each group, in rising order."""
    inner = sorted(map([*sizes].index, along))
    grid = np.arange(math.prod(sizes.values())).reshape([*sizes.values()])
    return np.moveaxis(grid, inner, range(-len(inner), 0)).reshape(-1, math.prod(grid.shape[x] for x in inner))


def _nodes(groups: Array, per_node: int) -> Array:
    return np.sort(1 + np.count_nonzero(np.diff(groups // per_node), axis=1))
