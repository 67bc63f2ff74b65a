"""Holds a searched step against the named strategies.

The search minimises a sum, to within a gap. Overlap and fusion are not in that sum, so a named strategy that is
close in it can be a little faster in the simulation.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

from spmd.api.choosing import goal_of
from spmd.api.planning import Plan
from spmd.errors import Error
from spmd.mesh.process_mesh import ProcessMesh
from spmd.train.strategies import DATA, Parallelism, parallelism

# What planning a strategy takes for each op, and the share of the search's time limit that all of them may take.
SECONDS_PER_OP, SHARE = 4e-4, 1 / 6
# Where the simulated time is this close to the sum, a proven gap this narrow tells that there is little to gain.
FAITHFUL, NARROW = 0.015, 0.002


def named_strategies(mesh: ProcessMesh) -> list[Parallelism]:
    """Those that the mesh's axes allow. `cp` is left out, since it may pad the batch."""
    found: dict[object, Parallelism] = {}
    for names in itertools.product(("", *DATA), ("", "tp", "tp+sp")):
        with contextlib.suppress(Error):
            parallel = parallelism("+".join(filter(None, names)), mesh)
            used = frozenset(name for name in parallel.axes if parallel.count(name) > 1)
            # Where strategies of data share an axis, the one that shards most is all that counts.
            found.setdefault(
                (used - {*DATA}, parallel.count(*DATA), parallel.count("fsdp"), parallel.count("zero")), parallel
            )
    return [parallel for parallel in found.values() if parallel.count("cp") == 1]


def fastest(planned: Callable[..., Plan], parallel: Parallelism, **planning: Any) -> Plan:
    """The searched plan, unless there is time to try the named strategies, and one fits and is predicted faster."""
    searched = planned(parallel, **planning)
    goal = goal_of(planning.get("auto", False), *map(planning.get, ("memory", "cluster", "time_limit")))
    own = searched._shown.chosen
    if not (parallel.auto and goal.auto) or goal.dialect or parallel.count("pp") > 1 or parallel.mesh.size == 1:
        return searched
    is_proven = math.isclose(own.lower_bound or 0.0, own.objective, rel_tol=NARROW)
    if is_proven and math.isclose(searched.step_s, own.objective, rel_tol=FAITHFUL):
        return searched
    baselines, best = named_strategies(parallel.mesh), searched
    if len(baselines) * len(searched._shown.graph.nodes) * SECONDS_PER_OP > SHARE * goal.time_limit:
        return searched
    for baseline in baselines:
        # It is refused if it exceeds the memory that was asked for.
        with contextlib.suppress(Error):
            plan = planned(baseline, **planning | {"auto": False})
            if plan.step_s < best.step_s and plan.peak_bytes <= (own.cap or plan.peak_bytes):
                best = plan
    chosen = best._shown.chosen
    chosen.cap, chosen.lower_bound = own.cap, min(own.lower_bound or 0.0, chosen.objective)
    return best
