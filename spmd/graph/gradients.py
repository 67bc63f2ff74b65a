"""Reverse-mode gradients, recorded into the same global graph as the forward pass."""

from __future__ import annotations

from collections.abc import Sequence

from spmd.errors import Error
from spmd.graph.builder import Builder
from spmd.graph.ir import Node, Var, mark_of
from spmd.rules.op import call
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.shape import broadcast_to
from spmd.rules.recorder import Tensor
from spmd.rules.symbols import same, same_shape
from spmd.rules.value import TensorType


def backpropagate(
    builder: Builder, seeds: dict[Var, Tensor], nodes: list[Node], sources: set[Var]
) -> dict[Var, Tensor]:
    """The gradient of each source that the seeds depend on through `nodes`."""
    active, totals = set(sources), dict(seeds)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            if node.loops != builder.loops:
                raise Error("A gradient cannot pass through a repeated region. Take it inside.", node.source)
            active.update(var for var in node.outputs if builder.types[var].dtype.kind not in "biu")
    weights = {node.outputs[0]: node for node in nodes if (mark := mark_of(node)) and mark.weight}
    replay = Replay(builder, nodes)

    def operand(var: Var) -> Tensor:
        if (node := weights.get(var)) and not node.dropped:
            return builder.record(node.op, node.inputs, dict(node.attrs))[0]
        return builder.value(replay(var))

    outer = builder.differentiating
    try:
        for node in reversed(nodes):
            incoming = [totals.pop(var, None) for var in node.outputs]
            if all(dy is None for dy in incoming) or active.isdisjoint(node.inputs):
                continue
            builder.differentiating = node
            operands, results = [*map(operand, node.inputs)], tuple(builder.value(replay(x)) for x in node.outputs)
            for var, dx in zip(node.inputs, _through(node, incoming, operands, results)):
                if dx is not None and var in active:
                    dx = _as_gradient_of(dx, builder.types[var])
                    totals[var] = totals[var] + dx if var in totals else dx
    finally:
        builder.differentiating = outer
    return totals


def _through(
    node: Node, incoming: list[Tensor], operands: list[Tensor], results: tuple[Tensor, ...]
) -> Sequence[Tensor]:
    through_saved = any(dy is not None for dy in incoming[len(incoming) - node.op.saved :])
    if node.op.backward is None or through_saved or any(x.dtype.kind == "c" for x in (*operands, *results)):
        raise Error(
            f"{node.op} has no gradient for these operands. Write it with other NumPy functions of real "
            "numbers, or declare it with spmd.op and give it one.",
            node.source,
        )
    dy, out = (incoming[0], results[0]) if len(results) == 1 else (tuple(incoming), results)
    gradients = call(node.op.backward, [dy, *operands], {"out": out, **dict(node.attrs)})
    gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
    if len(gradients) != len(operands):
        raise Error(f"The gradient of {node.op} must return {len(operands)} values, one per operand.", node.source)
    return gradients


def _as_gradient_of(dx: Tensor, operand: TensorType) -> Tensor:
    """Undoes broadcasting and promotion."""
    if (extra := dx.ndim - len(operand.shape)) > 0:
        dx = dx.sum(tuple(range(extra)))
    sizes = zip(range(-1, -dx.ndim - 1, -1), operand.shape[::-1])
    if stretched := tuple(dim for dim, size in sizes if same(size, 1) and not same(dx.shape[dim], 1)):
        dx = dx.sum(stretched, keepdims=True)
    dx = cast(dx, operand.dtype)
    return dx if same_shape(dx.shape, operand.shape) else broadcast_to(dx, shape=operand.shape)


class Replay:
    """Records the ops of dropped values once more, when the backward pass first reads them."""

    def __init__(self, builder: Builder, nodes: Sequence[Node]) -> None:
        self.builder = builder
        self.makers = {var: node for node in nodes if node.dropped for var in node.outputs}
        self.copies: dict[Var, Var] = {}

    def __call__(self, wanted: Var) -> Var:
        builder, copies = self.builder, self.copies
        pending = [wanted] if wanted in self.makers else []
        while pending:
            if (var := pending.pop()) in copies:
                continue
            node = self.makers[var]
            if missing := [operand for operand in node.inputs if operand in self.makers and operand not in copies]:
                pending += [var, *reversed(missing)]
                continue
            results = builder.record(node.op, tuple(copies.get(x, x) for x in node.inputs), dict(node.attrs))
            builder.nodes[-1] = builder.nodes[-1]._replace(source=node.source, rewrite=node.rewrite)
            copies |= {old: new.variable for old, new in zip(node.outputs, results)}
        return copies.get(wanted, wanted)
