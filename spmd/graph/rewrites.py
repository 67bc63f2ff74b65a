"""Applies patterns to a trace. It comes before the gradient, which would hold on to their inner values."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from spmd.errors import Error
from spmd.graph.attention_pattern import flash_attention
from spmd.graph.gelu_pattern import gelu
from spmd.graph.handles import Traced
from spmd.graph.ir import Node, Var, ancestors
from spmd.graph.matcher import Match, Matcher
from spmd.graph.patterns import Pattern
from spmd.graph.tracer import Tracer
from spmd.rules.ops.creation import constant
from spmd.rules.ops.elementwise import identity
from spmd.rules.symbols import same_shape

BUILT_IN = (flash_attention, gelu)


def patterns_for(fuse: bool | Iterable[Pattern]) -> tuple[Pattern, ...]:
    """No pattern for False; else the user's own, which have the first pick, and the built-in ones."""
    if isinstance(fuse, bool):
        return BUILT_IN if fuse else ()
    own = tuple(fuse) if isinstance(fuse, Iterable) else (fuse,)
    if not all(isinstance(x, Pattern) for x in own):
        raise Error(f"fuse={fuse!r} is no list of patterns. Give True, False, or functions under @spmd.pattern.")
    return own + BUILT_IN


def rewrite(tracer: Tracer, first: int, wanted: Collection[Var]) -> None:
    """Rewrites the nodes from `first` on. Each variable keeps its value, so the handles on them stay valid."""
    if not tracer.patterns:
        return
    old, renamed = tracer.nodes[first:], dict[Var, Var]()
    needed, nodes = {*map(id, ancestors(old, wanted, tracer.regions))}, {}
    for index, node in enumerate(old):
        if node.op is identity and tracer.scopes[node.inputs[0]] == node.loops:
            renamed[node.outputs[0]] = renamed.get(node.inputs[0], node.inputs[0])
        elif id(node) in needed:
            nodes[index] = node

    literals = {node.outputs[0]: node for node in nodes.values() if node.op is constant}

    def number(var: Var) -> Any:
        if var not in tracer.constants or tracer.types[var].shape:
            return None
        return dict(literals[var].attrs)["value"].array if var in literals else tracer.fold(var)

    matches = Matcher(nodes, wanted, lambda var: Traced(tracer, var), number, renamed).matches(tracer.patterns)
    replaced, due = {var for match in matches for var in match.roots}, dict[int, list[Match]]()
    for match in matches:
        due.setdefault(match.after, []).append(match)
    del tracer.nodes[first:]
    for index, node in enumerate(old):
        if replaced.isdisjoint(node.outputs):
            tracer.nodes.append(node)
        for match in due.get(index, ()):
            _record_result(tracer, match, node)


def _record_result(tracer: Tracer, match: Match, last: Node) -> None:
    start, outer, tracer.loops = len(tracer.nodes), tracer.loops, last.loops
    try:
        results = match.pattern.result(match.found)
        new = [tracer.lift(x).variable for x in (results if isinstance(results, tuple) else (results,))]
    finally:
        tracer.loops = outer
    before, after = ([tracer.types[var] for var in side] for side in (match.roots, new))
    if len(before) != len(after) or not all(
        a.dtype == b.dtype and same_shape(a.shape, b.shape) for a, b in zip(before, after)
    ):
        raise Error(
            f"The pattern {match.pattern.name} gives {', '.join(map(str, after))} in place of "
            f"{', '.join(map(str, before))}. Correct its result, or rule this case out with where=.",
            last.source,
        )
    origin = last._replace(rewrite=(match.pattern.name, match.roots[0]))
    tracer.nodes[start:] = [
        origin._replace(op=x.op, inputs=x.inputs, outputs=x.outputs, attrs=x.attrs) for x in tracer.nodes[start:]
    ]
    tracer.nodes += [last._replace(op=identity, inputs=(a,), outputs=(b,), attrs=()) for a, b in zip(new, match.roots)]
