"""Sums the two gradients of a tied weight apart, so that they meet once in a step and not in every micro-batch."""

from __future__ import annotations

from dataclasses import replace

from spmd.graph.ir import Carry, Graph, Node, Var


def with_separate_totals(graph: Graph) -> Graph:
    """Each carried `total + f(a + b)`, where the backward pass made `a + b` and f is linear, becomes two totals."""
    for number, loop in enumerate(graph.scans):
        makers = {var: node for node in graph.nodes for var in node.outputs}
        for carry in loop.carries:
            if path := _path(graph, makers, carry):
                graph = _separated(graph, number, carry, path)
                makers = {var: node for node in graph.nodes for var in node.outputs}
    return graph


def _sums(graph: Graph, node: Node) -> bool:
    """Whether the op is linear in all its operands together, and keeps their shape."""
    shapes = {graph.types[var].shape for var in node.inputs + node.outputs}
    return len(shapes) == 1 and ("sum", tuple(range(len(node.inputs)))) in graph.call(node).linearities


def _path(graph: Graph, makers: dict[Var, Node], carry: Carry) -> list[Node]:
    """The nodes from `a + b` to the next total."""
    path, var, is_added = list[Node](), carry.next, False
    while (node := makers.get(var)) and node.loops and _sums(graph, node):
        path.insert(0, node)
        if len(node.inputs) == 1:
            var = node.inputs[0]
        elif not node.op.commutative:
            break
        elif node.inputs[0] == carry.current:
            var, is_added = node.inputs[1], True
        else:
            return path if is_added and node.backward and carry.final in makers else []
    return []


def _separated(graph: Graph, number: int, carry: Carry, path: list[Node]) -> Graph:
    """The old total keeps `b`, and a new one takes `a`. `accumulate` starts both at zero."""
    types, (junction, *rest) = list(graph.types), path

    def fresh(like: Var) -> Var:
        types.append(types[like])
        return len(types) - 1

    copies = {var: fresh(var) for var in (*carry, *(node.outputs[0] for node in rest))}
    own_final, doubled, nodes = fresh(carry.final), {*copies}, []
    first, second = ({junction.outputs[0]: term} for term in junction.inputs)
    for node in graph.nodes:
        if doubled.isdisjoint(node.outputs):
            nodes.append(node)
            continue
        for names in (second | {carry.final: own_final}, first | copies):
            inputs, outputs = (tuple(names.get(var, var) for var in side) for side in (node.inputs, node.outputs))
            nodes.append(node._replace(inputs=inputs, outputs=outputs))
        if node.outputs == (carry.final,):
            nodes.append(node._replace(op=junction.op, inputs=(copies[carry.final], own_final)))
    loops = list(graph.scans)
    others = (x for x in loops[number].carries if x != carry)
    carries = (*others, carry._replace(final=own_final), Carry(*(copies[var] for var in carry)))
    loops[number] = loops[number]._replace(carries=carries)
    return replace(graph, types=tuple(types), nodes=tuple(nodes), scans=tuple(loops))
