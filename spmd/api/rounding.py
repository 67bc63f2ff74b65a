"""Measures how far rounding alone can move each value of a graph, for the arguments at hand.

A plan adds in another order than one process does. Any order gives the exact sum of terms that are off by a few
ulps, so the graph is run with such errors put into every op that adds, and each element's spread is noted. That is
next to nothing, except where terms cancel, or where a later op magnifies what is left of them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from spmd.errors import Error
from spmd.graph.ir import Graph, Node, Var, evaluate
from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, accumulator, is_float, is_inexact
from spmd.rules.op import Op
from spmd.rules.signature import Rule

ULPS = 8
# Each draw of errors is also run negated, so that a value near zero is seen on both sides of it.
DRAWS = 4
# So few runs may well miss the largest effect.
MARGIN = 4


@np.errstate(all="ignore")
def rounding_bounds(graph: Graph, inputs: Mapping[str, Array], wanted: Collection[Var]) -> dict[Var, Array]:
    """For each element of the wanted values, the difference that rounding explains."""
    graph = replace(graph, outputs={str(var): var for var in wanted}).without(lambda _: False)
    centres = evaluate(graph, inputs)
    bounds = {var: np.asarray(MARGIN * _least_step(graph.types[var].dtype)) for var in wanted}
    for draw, sign in ((draw, sign) for draw in range(DRAWS) for sign in (1, -1)):
        try:
            values = evaluate(_perturbed(graph, np.random.default_rng(draw), sign), inputs)
        except (Error, ValueError):
            # Such as an index that was computed from a sum. This run then excuses nothing.
            continue
        for var in wanted:
            gap = MARGIN * distance(values[var], centres[var])
            bounds[var] = np.maximum(bounds[var], np.where(np.isfinite(gap), gap, 0))
    return bounds


@np.errstate(all="ignore")
def distance(x: Array, y: Array) -> Array:
    """Zero where they are the same infinity or both NaN, and infinite where only one is NaN."""
    gap = np.abs(np.subtract(x, y, dtype=np.result_type(x.dtype, np.float64)))
    return np.where((x == y) | ((x != x) & (y != y)), 0, np.where(gap > 0, gap, np.inf))


def _least_step(dtype: DType) -> float:
    """Near zero, floats are this far apart however small they are."""
    return float(np.spacing(dtype.type(0))) if is_float(dtype) else 0.0


def _adds(graph: Graph, node: Node) -> bool:
    call = graph.call(node)
    signature = call.signatures[0]
    is_sum = signature.rule.reduction in ("sum", "prod") and (node.op.precise or signature.reduced or signature.staged)
    return bool(is_sum) and is_inexact(call.results[0].dtype)


def _perturbed(graph: Graph, rng: np.random.Generator, sign: int) -> Graph:
    def kernel(x: Array) -> Array:
        wide = x.astype(accumulator(x.dtype))
        ulps = ULPS * np.finfo(wide.dtype).eps
        # Half precision is added in float32, and rounded once.
        own = ulps * np.abs(wide) if x.dtype == wide.dtype else np.spacing(np.abs(x)).astype(wide.dtype) * (x != 0)
        # Errors that lean one way, as those of a long running sum do, add up where random ones would cancel.
        errors = ulps * np.abs(wide) * rng.uniform(-1, 1) + own * rng.uniform(-1, 1, x.shape)
        moved = wide + sign * errors * (1 + 1j if x.dtype.kind == "c" else 1)
        return np.where(np.isfinite(wide), moved, wide).astype(x.dtype)

    perturb, types, nodes = Op("perturb", kernel, Rule("... -> ...")), [*graph.types], list[Node]()

    def perturbed(var: Var) -> Var:
        if not is_inexact(types[var].dtype):
            return var
        types.append(types[var])
        return len(types) - 1

    for node in graph.nodes:
        if not _adds(graph, node):
            nodes.append(node)
            continue
        inner = node._replace(inputs=tuple(map(perturbed, node.inputs)), outputs=tuple(map(perturbed, node.outputs)))
        before, after = (
            [Node(perturb, (a,), (b,), loops=node.loops) for a, b in pairs if a != b]
            for pairs in (zip(node.inputs, inner.inputs), zip(inner.outputs, node.outputs))
        )
        nodes += [*before, inner, *after]
    return replace(graph, types=tuple(types), nodes=tuple(nodes))
