"""Reverse-mode gradients, recorded into the same global graph as the forward pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from spmd.errors import Error
from spmd.graph.builder import Builder
from spmd.graph.ir import Node, Var
from spmd.graph.recomputation import ForwardValues
from spmd.graph.scans import record_scan
from spmd.mesh.block import Block
from spmd.mesh.reductions import accumulator, is_fp8
from spmd.rules.op import Site, call
from spmd.rules.ops.elementwise import cast, identity
from spmd.rules.ops.shape import broadcast_to
from spmd.rules.recorder import Tensor
from spmd.rules.symbols import same, same_shape
from spmd.rules.value import TensorType


def backpropagate(
    builder: Builder, seeds: dict[Var, Tensor], nodes: list[Node], sources: set[Var]
) -> dict[Var, Tensor]:
    """The gradient of each source that the seeds depend on through `nodes`."""
    backward, outer = _Backward(builder, dict(seeds), nodes, sources), builder.differentiating
    try:
        backward.through(nodes, len(builder.loops))
    finally:
        builder.differentiating = outer
    return backward.totals


class _Backward:
    def __init__(self, builder: Builder, totals: dict[Var, Tensor], nodes: list[Node], sources: set[Var]) -> None:
        self.builder, self.totals, self.forward = builder, totals, ForwardValues(builder, nodes)
        carries = [carry for scan in builder.scans for carry in scan.carries]
        # A scan's own gradient passes these.
        self.skipped = {var for carry in carries for var in (carry.current, carry.final)}
        self.active, count = {*sources}, 0
        while count < len(self.active):
            count = len(self.active)
            for node in (node for node in nodes if not self.active.isdisjoint(node.inputs)):
                self.active.update(var for var in node.outputs if builder.types[var].dtype.kind not in "biu")
            self.active.update(carry.current for carry in carries if carry.next in self.active)
            count = count if carries else len(self.active)

    def through(self, nodes: Sequence[Node], depth: int) -> None:
        for scan, group in itertools.groupby(reversed(nodes), lambda node: node.loops[depth : depth + 1]):
            if scan:
                self._scan(scan[0], [*group][::-1], depth)
            else:
                for node in (node for node in group if node.outputs[0] not in self.skipped):
                    self._node(node)

    def _node(self, node: Node) -> None:
        builder, totals = self.builder, self.totals
        incoming = [totals.pop(var, None) for var in node.outputs]
        if all(dy is None for dy in incoming) or self.active.isdisjoint(node.inputs):
            return
        builder.differentiating = node
        operands = [builder.value(self.forward.operand(var)) for var in node.inputs]
        results = tuple(builder.value(self.forward.read(var)) for var in node.outputs)
        declared = len(incoming) - node.op.saved if node.op.backward else 0
        if node.op.traceable and any(dy is not None for dy in incoming[declared:]):
            self._add(node, self._through_kernel(node, [None] * declared + incoming[declared:], operands))
            incoming[declared:] = [None] * (len(incoming) - declared)
        if any(dy is not None for dy in incoming):
            self._add(node, _through(node, incoming, operands, results))

    def _through_kernel(self, node: Node, incoming: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
        builder, kinds = self.builder, [[self.builder.types[var] for var in x] for x in (node.inputs, node.outputs)]
        blocks, dtypes = (
            [tuple(map(f, side)) for side in kinds] for f in (lambda x: Block.whole(x.shape), lambda x: x.dtype)
        )
        own = [identity(cast(x, accumulator(x.dtype)) if node.op.precise else x) for x in operands]
        first = len(builder.nodes)
        made = call(node.op.kernel, own, {"at": Site(*blocks, *dtypes), **dict(node.attrs)})  # type: ignore[arg-type]
        pairs = zip(made if isinstance(made, tuple) else (made,), incoming)
        seeds = {identity(x).variable: cast(dy, x.dtype) for x, dy in pairs if dy is not None}
        sources = {x.variable for x, var in zip(own, node.inputs) if var in self.active}
        found = backpropagate(builder, seeds, builder.nodes[first:], sources)
        return [found.get(x.variable) for x in own]

    def _add(self, node: Node, gradients: Sequence[Tensor]) -> None:
        builder, totals = self.builder, self.totals
        for var, dx in zip(node.inputs, gradients):
            if dx is None or var not in self.active:
                continue
            if callable(dx):
                totals[var] = dx(self._taken(var))
            else:
                dx = _as_gradient_of(dx, builder.types[var])
                totals[var] = totals[var] + dx if var in totals else dx
            for term in (x for x in (dx, totals[var]) if hasattr(x, "variable")):
                builder.gradients.setdefault(term.variable, var)

    def _taken(self, var: Var) -> Tensor:
        """Its gradient so far."""
        shape, dtype, _ = self.builder.types[var]
        total = self.totals.pop(var, None)
        return broadcast_to(self.builder.lift(np.zeros((), dtype)), shape=shape) if total is None else total

    def _scan(self, number: int, body: list[Node], depth: int) -> None:
        """Its gradient is a scan the other way. That carries those of its carries, and of what all its rounds read."""
        builder, totals, scan = self.builder, self.totals, self.builder.scans[number]
        carries, inside = [x for x in scan.carries if x.current in self.active], {x for n in body for x in n.outputs}
        if totals.keys().isdisjoint([*inside, *(carry.final for carry in carries)]):
            return
        own = inside.union(carry.start for carry in scan.carries)
        read = dict.fromkeys(var for node in body for var in node.inputs if var in self.active and var not in own)
        shared = [var for var in read if var not in builder.layered]

        def one_round(index: Tensor, values: list[Tensor]) -> list[Tensor]:
            totals.update(zip([*(carry.next for carry in carries), *shared], values))
            self.forward.enter(scan, index)
            self.through(body, depth + 1)
            builder.differentiating = body[0]
            return [*map(self._taken, [*(carry.current for carry in carries), *shared])]

        builder.differentiating = body[-1]
        first = [*map(self._taken, [*(carry.final for carry in carries), *shared])]
        _, last = record_scan(builder, scan._replace(carries=(), reverse=not scan.reverse), one_round, first)
        totals.update(zip([*(carry.start for carry in carries), *shared], last))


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
    dx = dx if is_fp8(operand.dtype) else cast(dx, operand.dtype)
    return dx if same_shape(dx.shape, operand.shape) else broadcast_to(dx, shape=operand.shape)
