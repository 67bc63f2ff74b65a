"""A reshard's steps, and a picture of who holds what."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import bounds
from spmd.mesh.overlap import missing
from spmd.mesh.reshard import plan_reshard
from spmd.report.text import WIDTH, size_text, table, time_text
from spmd.rules.strategies import run_edges

MOST_CELLS, MOST_NAMED = 16, 4


def facts(source: DistAttr, target: DistAttr, itemsize: int, cluster: Cluster) -> dict[str, Any]:
    """There is a lower bound only where neither side is partial."""
    reshard = plan_reshard(source, target, itemsize, cluster)
    steps = [
        {
            "kind": hop.kind,
            "axes": list(hop.axes),
            "layout": str(hop.target),
            "bytes": int(np.max(hop.received)) * itemsize,
            "seconds": hop.seconds(itemsize, cluster),
        }
        for hop in reshard.hops
    ]
    bound = None if source.partial or target.partial else int(np.max(missing(source, target))) * itemsize
    return {"steps": steps, "bytes_received": reshard.received * itemsize, "bound": bound, "seconds": reshard.seconds}


def explanation(source: DistAttr, target: DistAttr, found: dict[str, Any]) -> str:
    rows = [
        (f"{s['kind']}{' over ' * bool(s['axes'])}{'+'.join(s['axes'])}", f"-> [{s['layout']}]", size_text(s["bytes"]))
        for s in found["steps"]
    ]
    bound = "a partial has no simple bound" if found["bound"] is None else f"the bound is {size_text(found['bound'])}"
    return "\n".join(
        [
            "Steps",
            *(table(rows) or ["  none"]),
            f"A rank receives at most {size_text(found['bytes_received'])}; {bound}.",
            f"Predicted time: {time_text(found['seconds'])}",
            *picture("Before", source),
            *picture("After", target),
        ]
    )


def picture(title: str, layout: DistAttr) -> list[str]:
    """The ranks that hold each block, over the first two dims that are split."""
    mesh, shape = layout.mesh, layout.shape
    split = [dim for dim, factors in enumerate(layout.dims) if any(factor.axes for factor in factors)]
    drawn = sorted([*split, *(dim for dim in range(len(shape)) if dim not in split)][:2])
    cuts = [_intervals(layout, dim) for dim in drawn] + [[(0, 0)]] * (2 - len(drawn))
    parts = f", each with a part of the {layout.reduction}" if layout.partial else ""
    lines = ["", f"{title}: [{layout}] on {mesh}; the ranks that hold each block{parts}"]
    if 0 in shape:
        return [*lines, "  (no elements)"]
    holds = [_holders(layout, dim, cut[:MOST_CELLS]) for dim, cut in zip(drawn, cuts)]
    holds += [[np.True_]] * (2 - len(drawn))
    heads = [[f"{a}:{b}" if b else "" for a, b in cut[:MOST_CELLS]] for cut in cuts]
    rows = [["\\".join(f"d{dim}" for dim in drawn), *heads[1]]]
    for head, row in zip(heads[0], holds[0]):
        rows.append([head, *(_ranks(mesh.grid[np.broadcast_to(row & cell, mesh.shape)]) for cell in holds[1])])
    while len(rows[0]) > 2 and max(map(len, table(rows))) > WIDTH:
        rows = [row[:-1] for row in rows]
    is_cut_off = len(rows) - 1 < len(cuts[0]) or len(rows[0]) - 1 < len(cuts[1])
    return lines + table(rows) + ["  (the first blocks only)"] * is_cut_off


def _intervals(layout: DistAttr, dim: int) -> list[tuple[int, int]]:
    edges = list(itertools.islice(run_edges(layout.dims[dim], layout.mesh), MOST_CELLS + 2))
    return list(itertools.pairwise([*edges, layout.shape[dim]]))


def _holders(layout: DistAttr, dim: int, intervals: list[tuple[int, int]]) -> list[Any]:
    """For each interval, which ranks hold it, over the mesh's shape."""
    found = []
    for index, _ in intervals:
        held: Any = np.True_
        for factor in reversed(layout.dims[dim]):
            index, digit = divmod(index, factor.size)
            start, stop = bounds(factor, layout.mesh, layout.mesh.all_coords)
            held = held & (start <= digit) & (digit < stop)
        found.append(held)
    return found


def _ranks(ranks: Any) -> str:
    named = ",".join(map(str, ranks[:MOST_NAMED].tolist()))
    return named if len(ranks) <= MOST_NAMED else f"{named},..({len(ranks)})"
