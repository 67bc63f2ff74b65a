"""The named strategies that a searched step is held against."""

from __future__ import annotations

import contextlib
import itertools
import math

from spmd.errors import Error
from spmd.graph.ir import Graph, Var
from spmd.mesh.factors import axes_of
from spmd.planner.chosen import Chosen
from spmd.train.strategies import BATCH, DATA, Parallelism, parallelism


def named_strategies(auto: Parallelism) -> list[Parallelism]:
    """Those that the mesh's axes allow, first those with `sp`."""
    found: dict[object, Parallelism] = {}
    for names in itertools.product(("", *DATA), ("", "tp", "tp+sp"), ("", "cp")):
        with contextlib.suppress(Error):
            parallel = parallelism("+".join(filter(None, names)), auto.mesh, auto.interleave, auto.stage_layers)
            used = frozenset(name for name in parallel.axes if parallel.count(name) > 1)
            # Where strategies of data share an axis, the one that shards most is all that counts.
            found.setdefault((used - {*DATA}, *map(parallel.count, ("fsdp", "zero")), parallel.count(*BATCH)), parallel)
    alike = (parallel for parallel in found.values() if parallel.count("pp") == auto.count("pp"))
    return sorted(alike, key=lambda parallel: "sp" not in parallel.axes)


def peak_without_sp(chosen: Chosen, axis: str) -> int:
    """From a plan with `sp` along the axis: at least the activations that it cuts by token would be whole."""
    memory, program = chosen.memory, chosen.program
    held = (x for x in memory.buffers if x.is_saved and x.first <= memory.peak_step <= x.last)
    cut = (x for x in held if any(axis in axes_of(dim) for dim in program.slots[x.slot].layout.dims[1:2]))
    return memory.peak_bytes + sum(x.nbytes for x in cut) * (program.mesh[axis] - 1)


def saved_bytes(graph: Graph) -> float:
    """What all ranks together keep for the backward pass, at least, if it computes no more than was traced."""
    bases: dict[Var, Var] = {}
    sizes: dict[Var, float] = {}
    for node in graph.nodes:
        for var in (var for var in node.inputs if node.backward and var in bases):
            least = min(math.prod(graph.types[x].shape) * graph.types[x].itemsize for x in (var, bases[var]))
            least *= graph.layered[var].rounds if var in graph.layered else 1
            sizes[bases[var]] = max(sizes.get(bases[var], 0), least)
        if not node.backward and (not node.op.view or node.inputs[0] in bases):
            bases |= {var: bases[node.inputs[0]] if node.op.view else var for var in node.outputs}
    return sum(sizes.values())
