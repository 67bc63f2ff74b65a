"""Records scans, and stacks the values that their rounds make."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from spmd.graph.builder import Builder
from spmd.graph.ir import Carry, Scan, Var, resharded
from spmd.rules.op import Op
from spmd.rules.ops.elementwise import copy, identity
from spmd.rules.ops.indexing import put_row
from spmd.rules.ops.shape import broadcast_to
from spmd.rules.recorder import Tensor

# From the round's number, which a scan over layers lacks, and the carried values, to the next ones.
Body = Callable[[Tensor, list[Tensor]], Sequence[Tensor]]


def record_scan(builder: Builder, scan: Scan, body: Body, values: Sequence[Tensor]) -> tuple[int, list[Tensor]]:
    """Returns the scan's number, and the carried values after its last round."""
    # A loop overwrites what it carries, so it needs copies. Layers are written out, and need none.
    own, shared = (resharded, resharded) if scan.layers else (copy, identity)
    counter = [] if scan.layers else [builder.lift(scan.rounds - 1 if scan.reverse else 0)]
    starts = [apply(builder, own, builder.lift(x).variable) for x in (*counter, *values)]
    number, outer = len(builder.scans), builder.loops
    builder.scans.append(scan)
    builder.loops += (number,)
    try:
        currents = [apply(builder, shared, start) for start in starts]
        handles = [builder.value(apply(builder, identity, current)) for current in currents]
        index = handles.pop(0) if counter else None
        following = [*body(index, handles)]
        if index is not None:
            following.insert(0, index + (-1 if scan.reverse else 1))
        nexts = [apply(builder, own, builder.lift(x).variable) for x in following]
    finally:
        builder.loops = outer
    # After its last layer a value is one array again.
    layered = {var: builder.layered.pop(var) for var in nexts if scan.layers}
    finals = [apply(builder, shared, var) for var in nexts]
    builder.layered |= layered
    builder.scans[number] = scan._replace(carries=tuple(map(Carry, starts, currents, nexts, finals)))
    return number, [*map(builder.value, finals[len(counter) :])]


def apply(builder: Builder, op: Op, *inputs: Var) -> Var:
    """The result is never taken for a constant, since a later round may bring another value."""
    result: Var = builder.record(op, inputs, op.with_defaults({}))[0].variable
    builder.constants.discard(result)
    return result


def stacked(builder: Builder, number: int, var: Var) -> Var:
    """What `var` is in each round of a finished scan, as one array. The scan gets a carry that collects it."""
    scan, extent, kind = builder.scans[number], builder.extent(number), builder.types[var]
    first, count = builder.nodes[extent.start], len(builder.nodes)
    outer = builder.scopes[scan.carries[0].start]
    context = builder.differentiating, builder.dropping
    builder.differentiating, builder.dropping = first if first.backward else None, first.dropped
    try:
        with builder.inserting(extent.start, outer):
            zeros = broadcast_to(builder.lift(np.zeros((), kind.dtype)), shape=(scan.rounds, *kind.shape))
            start = apply(builder, copy, zeros.variable)
        with builder.inserting(extent.stop + len(builder.nodes) - count, (*outer, number)):
            current = apply(builder, identity, start)
            following = apply(builder, copy, apply(builder, put_row, current, var, scan.carries[0].current))
            builder.loops = outer
            final = apply(builder, identity, following)
    finally:
        builder.differentiating, builder.dropping = context
    builder.scans[number] = scan._replace(carries=(*scan.carries, Carry(start, current, following, final)))
    return final
