"""Where a partial value must be reduced although the op that reads it is linear.

Linearity is a fact of real numbers. In floats, large parts of a small sum overflow when they are scaled up, a part
of zero times infinity is NaN, and negated parts that cancel add up to +0 where the negated sum is -0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spmd.graph.ir import Graph, Var
from spmd.mesh.block import Array
from spmd.mesh.reductions import is_float, is_inexact
from spmd.rules.op import ANY, OPS, Interval, Linearity
from spmd.rules.strategies import Call

# A factor is followed back through this many ops, and computed if it has at most this many elements.
DEPTH, MOST_ELEMENTS = 12, 1 << 16


def calls_of(graph: Graph) -> list[Call]:
    """Each node's call, with the linearities that it may not use there. Equal calls are one object."""
    shared: dict[Call, Call] = {}
    calls = [shared.setdefault(call := graph.call(node), call) for node in graph.nodes]
    bounds = _Bounds(graph)
    gains = [
        {x: _gain(call, x, node.inputs, bounds) for x in call.linearities if _is_rounded(call, x)}
        for node, call in zip(graph.nodes, calls)
    ]
    unsigned = _unsigned_zeros(graph, calls, gains)
    for index, (node, own) in enumerate(zip(graph.nodes, gains)):
        least = -1 if unsigned.issuperset(node.outputs) else math.ulp(0)
        if barred := frozenset(x for x, (low, high) in own.items() if not least <= low <= high <= 1):
            calls[index] = shared.setdefault(call := replace(calls[index], barred=barred), call)
    return calls


def _is_rounded(call: Call, linear: Linearity) -> bool:
    """Integers wrap alike in any order, and a maximum picks one of its parts."""
    return linear.reduction in ("sum", "prod") and is_inexact(call.results[0].dtype)


def _gain(call: Call, linear: Linearity, inputs: Sequence[Var], bounds: _Bounds) -> Interval:
    """What the parts are multiplied by. Unless the op says, any other float that it reads may do so without limit."""
    if call.only_moves:
        return 1, 1
    others = [var for i, var in enumerate(inputs) if i not in linear.operands and is_inexact(call.types[i].dtype)]
    if linear.reduction == "prod":
        return (1, 1) if call.op.reduces else ANY
    if call.op.gain:
        return call.op.gain(*map(bounds.of, others))
    return ANY if others or _has_float(call.attrs) else (1, 1)


def _has_float(attribute: Any) -> bool:
    return any(map(_has_float, attribute)) if isinstance(attribute, tuple) else isinstance(attribute, float)


def _unsigned_zeros(graph: Graph, calls: Sequence[Call], gains: Sequence[dict[Linearity, Interval]]) -> set[Var]:
    """The values that cannot be -0, and those whose zeros lose their sign before anything can tell."""
    carried = graph.carried
    found: set[Var] = set()
    for node, call, own in zip(graph.nodes, calls, gains):
        if _is_never_negative_zero(call, [var in found for var in node.inputs], own):
            found.update({*node.outputs} - carried)
    seen = {*graph.outputs.values(), *carried}
    for node, own in zip(graph.nodes[::-1], gains[::-1]):
        found.update(var for var in node.outputs if var not in seen)
        linear = {i for x in own if x.reduction == "sum" for i in x.operands} if found >= {*node.outputs} else ()
        seen.update(var for i, var in enumerate(node.inputs) if i not in linear)
    return found


def _is_never_negative_zero(call: Call, operands: Sequence[bool], gains: dict[Linearity, Interval]) -> bool:
    """NumPy's sums start from +0, and a sum is -0 only if all its terms are."""
    signature, sums = call.signatures[0], {x.operands: low for x, (low, _) in gains.items() if x.reduction == "sum"}
    if call.only_moves:
        return any(all(operands[i] for i in group) for group in sums)
    if call.op.elementwise:
        return any(operands[i] and (low > 0 or i != group[-1]) for group, low in sums.items() for i in group)
    return bool(sums and signature.reduced) and call.op.precise and len(call.results) == 1


class _Bounds:
    """The least and the greatest element that a value can have, whatever the arguments."""

    def __init__(self, graph: Graph) -> None:
        carried = graph.carried
        self.types = graph.types
        # A user's kernel is not run for planning.
        built_in = (node for node in graph.nodes if OPS.get(node.op.name) is node.op)
        self.makers = {var: node for node in built_in for var in node.outputs if var not in carried}
        self.values: dict[Var, Array | None] = {}

    def of(self, var: Var, depth: int = DEPTH) -> Interval:
        dtype, node = self.types[var].dtype, self.makers.get(var)
        if dtype.kind == "c":
            return ANY
        with np.errstate(all="ignore"):
            if (value := self._constant(var, depth)) is not None and value.size:
                return float(value.min()), float(value.max())
            if node and depth and node.op.view:
                return self.of(node.inputs[0], depth - 1)
            if node and depth and node.op.monotone and (is_float(dtype) or dtype == self.types[node.inputs[0]].dtype):
                ends = node.op.kernel(*(np.array(self.of(x, depth - 1)) for x in node.inputs), **dict(node.attrs))
                return float(ends[0]), min(float(ends[1]), ANY[1])
        return ANY

    def _constant(self, var: Var, depth: int) -> Array | None:
        if var not in self.values and depth and (node := self.makers.get(var)):
            if all(math.prod(self.types[x].shape) <= MOST_ELEMENTS for x in node.outputs):
                operands = [x for read in node.inputs if (x := self._constant(read, depth - 1)) is not None]
                if len(operands) == len(node.inputs):
                    self.values |= zip(node.outputs, node.op.evaluate(operands, node.attrs))
            self.values.setdefault(var, None)
        return self.values.get(var)
