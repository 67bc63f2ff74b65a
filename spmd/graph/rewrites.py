"""Applies patterns to a trace. It comes before the gradient, which would hold on to their inner values."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from spmd.errors import Error
from spmd.graph.builder import Builder
from spmd.graph.ir import Node, Var, ancestors
from spmd.graph.matcher import Match, Matcher
from spmd.rules.ops.creation import constant
from spmd.rules.ops.elementwise import identity
from spmd.rules.symbols import same_shape


def rewrite(builder: Builder, first: int, wanted: Collection[Var]) -> None:
    """Rewrites the nodes from `first` on. Each variable keeps its value, so the handles on them stay valid."""
    if not builder.patterns:
        return
    old, renamed = builder.nodes[first:], dict[Var, Var]()
    needed, nodes = {*map(id, ancestors(old, wanted, builder.scans))}, {}
    for index, node in enumerate(old):
        if node.op is identity and builder.scopes[node.inputs[0]] == node.loops:
            renamed[node.outputs[0]] = renamed.get(node.inputs[0], node.inputs[0])
        elif id(node) in needed:
            nodes[index] = node

    literals = {node.outputs[0]: node for node in nodes.values() if node.op is constant}

    def number(var: Var) -> Any:
        if var not in builder.constants or builder.types[var].shape:
            return None
        return dict(literals[var].attrs)["value"].array if var in literals else builder.fold(var)

    matches = Matcher(nodes, wanted, builder.value, number, renamed).matches(builder.patterns)
    replaced, due = {var for match in matches for var in match.roots}, dict[int, list[Match]]()
    for match in matches:
        due.setdefault(match.after, []).append(match)
    del builder.nodes[first:]
    for index, node in enumerate(old):
        if replaced.isdisjoint(node.outputs):
            builder.nodes.append(node)
        for match in due.get(index, ()):
            _record_result(builder, match, node)


def _record_result(builder: Builder, match: Match, last: Node) -> None:
    start, outer, builder.loops = len(builder.nodes), builder.loops, last.loops
    try:
        results = match.pattern.result(match.found)
        new = [builder.lift(x).variable for x in (results if isinstance(results, tuple) else (results,))]
    finally:
        builder.loops = outer
    before, after = ([builder.types[var] for var in side] for side in (match.roots, new))
    if len(before) != len(after) or not all(
        a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in zip(before, after)
    ):
        raise Error(
            f"The pattern {match.pattern.name} gives {', '.join(map(str, after))} in place of "
            f"{', '.join(map(str, before))}. Correct its result, or rule this case out with where=.",
            last.source,
        )
    origin = last._replace(rewrite=(match.pattern.name, match.roots[0]))
    builder.nodes[start:] = [
        origin._replace(op=x.op, inputs=x.inputs, outputs=x.outputs, attrs=x.attrs) for x in builder.nodes[start:]
    ]
    builder.nodes += [last._replace(op=identity, inputs=(a,), outputs=(b,), attrs=()) for a, b in zip(new, match.roots)]
