"""The memory that is sure to be held at each moment, as a sum over ports. It never exceeds what a plan holds."""

from __future__ import annotations

import math

from spmd.graph.ir import Var
from spmd.planner.problem import Problem
from spmd.planner.search.network import KEPT, Network, Span


def holdings(network: Network, has_donations: bool) -> list[Span]:
    """No two spans that overlap in time can share a buffer."""
    problem, choices = network.problem, network.choices
    owned, end = _owned(problem, network.crossing, has_donations), len(choices) - 1
    if len({choice.fixed.outputs[0].mesh for choice in choices if choice.fixed} | {problem.mesh}) > 1:
        # Values on different meshes need not meet on any one rank.
        return []
    arguments = set(problem.graph.inputs.values())
    spans = [
        span
        for span in network.spans
        # An argument that is kept as it is takes no memory, but is then no better than the argument itself.
        if span.var in owned or (span.var in arguments and network.stations[span.port[0]].kind == KEPT)
    ]
    waiting: dict[Var, list[Span]] = {}
    for span in spans:
        waiting.setdefault(span.var, []).append(span)
    for index, choice in enumerate(choices):
        if not choice.reads and not choice.node:
            spans.append(Span((index, 1), choice.writes[0], 0, end))
            continue
        op, operands = choice.call.op, len(choice.call.types)
        if choice.node and (op.view or any(signature.staged for signature in choice.call.signatures)):
            continue
        for var, slot in {var: slot for slot, var in enumerate(choice.reads)}.items():
            if var in owned and not any(span.first <= index <= span.last for span in waiting.get(var, ())):
                spans.append(Span((index, slot), var, index, index if choice.node else end))
        reused = {result for result, _ in op.overwrites}
        spans += [
            Span((index, operands + n), var, index, index)
            for n, var in enumerate(choice.writes)
            if n not in reused and var in owned
        ]
    return [span for span in spans if span.first <= span.last]


def _owned(problem: Problem, crossing: set[Var], has_donations: bool) -> set[Var]:
    """The values whose memory is theirs alone: no argument's, and not seen through another value."""
    types, owned = problem.graph.types, set[Var]()
    carried = {var for loop in problem.graph.loops for carry in loop.carries for var in carry}
    borrowed = set(problem.graph.inputs.values() if has_donations else ()) | carried
    for node in problem.graph.nodes:
        if node.op.view:
            base = node.inputs[0]
            grows = sum(math.prod(types[var].shape) for var in node.outputs) > math.prod(types[base].shape)
            if base in borrowed:
                borrowed.update(node.outputs)
            elif base in owned and len(problem.readers[base]) == 1 and base not in crossing and not grows:
                owned.update(node.outputs)
            continue
        borrowed.update(node.outputs[new] for new, old in node.op.overwrites if node.inputs[old] in borrowed)
        owned.update(var for var in node.outputs if var not in borrowed)
    return owned - _heirs(problem) if has_donations else owned


def _heirs(problem: Problem) -> set[Var]:
    """The results, and the values that become them in place. Any of them may lie in a donated argument's memory."""
    heirs = set(problem.graph.outputs.values())
    for node in reversed(problem.graph.nodes):
        if node.op.view and not heirs.isdisjoint(node.outputs):
            heirs.add(node.inputs[0])
        heirs.update(node.inputs[old] for new, old in node.op.overwrites if node.outputs[new] in heirs)
    return heirs
