"""Fuses an output projection, its cross-entropy and their gradients, so that the logits are never held whole.

No pattern can say this: the loss is read before its gradient is taken, so those readers have to wait.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from spmd.mesh.factors import is_whole
from spmd.planner.program import Compute, Fusion, Move, Program, Repeat, Step, slots_read
from spmd.rules.op import Op, freeze
from spmd.rules.ops.contraction import einsum, matmul, terms_of
from spmd.rules.ops.elementwise import UFUNCS, astype
from spmd.rules.ops.gemm import loss_rows, projected_loss
from spmd.rules.ops.loss import cross_entropy, cross_entropy_grad
from spmd.rules.ops.shape import transpose

# Fewer logits than this on a rank are left whole.
LEAST_LOGITS = 1 << 23
ADD = UFUNCS[np.add]


def with_projected_loss(
    program: Program, steps: list[Step], wanted: Collection[int], fused: list[Fusion]
) -> list[Step]:
    # A plan for GPUs also predicts other software, which holds the logits.
    if program.cluster.device.favours_half:
        return steps
    for gradient in [x for x in steps if isinstance(x, Compute) and x.op is cross_entropy_grad]:
        if (found := _found(program, steps, gradient, wanted)) and (
            new := _in_place_of(steps, gradient, *found, wanted)
        ):
            steps = new
            fused.append(Fusion(projected_loss.name, gradient.source))
    return steps


def _found(
    program: Program, steps: Sequence[Step], gradient: Compute, wanted: Collection[int]
) -> tuple[Compute, list[Compute]] | None:
    """The fused step, and those that it stands for."""
    readers = defaultdict[int, list[Step]](list)
    for step in steps:
        for slot in {*slots_read(step)}:
            readers[slot].append(step)
    (dy, logits, labels, *statistics), (d_logits,), slots = gradient.reads, gradient.writes, program.slots
    makers = {slot: x for x in steps if isinstance(x, Compute) for slot in x.writes}
    product, loss, layout = makers.get(logits), makers.get(statistics[0]), slots[logits].layout
    if not (product and loss and loss.op is cross_entropy and product.op in (einsum, matmul)):
        return None
    (x, weight), users = product.reads, [step for step in readers[d_logits] if isinstance(step, Compute)]
    if (inputs_first := _is_inputs_first(product, len(slots[weight].layout.shape))) is None:
        return None
    rows = math.prod(layout.block(layout.mesh.ranks[0]).shape[:-1])
    is_large = layout.largest_block >= LEAST_LOGITS and loss_rows(rows, slots[x].layout.shape[-1]) < rows
    is_local = is_whole(layout.dims[-1]) and not layout.partial and not slots[weight].layout.split_axes
    is_private = readers[logits] == [loss, gradient] and all(readers[slot] == [gradient] for slot in statistics)
    if not (is_large and is_local and is_private and len(users) == len(readers[d_logits])):
        return None
    for_weight, for_x = ([step for step in users if (x in step.reads) == reads_x] for reads_x in (True, False))
    grad = _grad_dims(for_weight[0], d_logits) if for_weight else ""
    if len(for_x) != 1 or len(for_weight) > 1 or grad is None or {logits, d_logits, *statistics} & {*wanted}:
        return None
    is_own = for_x[0].op is einsum and for_x[0].place == product.place
    if not is_own or slots[for_x[0].writes[0]].layout != slots[x].layout or slots[dy].layout != slots[labels].layout:
        return None

    def sole_reader(step: Compute, *ops: Op) -> list[Compute]:
        own = readers[step.writes[0]] if step.writes[0] not in wanted else []
        return [x for x in own if len(own) == 1 and isinstance(x, Compute) and x.op in ops]

    totals: list[int] = []
    if grad and (turned := sole_reader(for_weight[-1], transpose)) and dict(turned[0].attrs)["axes"] == (1, 0):
        grad, for_weight = grad[::-1], for_weight + turned
    if grad and (added := sole_reader((cast := [for_weight[-1], *sole_reader(for_weight[-1], astype)])[-1], ADD)):
        # The sum over micro-batches is there already. The embedding's part of a tied gradient is not.
        (result,), others = added[0].writes, {*added[0].reads} - {*cast[-1].writes}
        if len(others) == 1 and others.isdisjoint(makers) and slots[min(others)].layout == slots[result].layout:
            totals, for_weight = [*others], for_weight + cast[1:] + added
    new = gradient._replace(
        op=projected_loss,
        attrs=freeze(dict(gradient.attrs) | {"inputs_first": inputs_first, "grad": grad}),
        reads=(x, weight, labels, dy, *totals),
        writes=(loss.writes[0], *(step.writes[0] for step in for_x + for_weight[-1:])),
    )
    return new, [product, loss, *for_x, *for_weight]


def _is_inputs_first(product: Compute, weight_dims: int) -> bool | None:
    """None unless it is a linear layer."""
    if product.op is matmul:
        return True if weight_dims == 2 else None
    x, weight, result = terms_of(dict(product.attrs)["equation"])
    return weight[0] == x[-1] if x[:-1] == result[:-1] and sorted(weight) == sorted(x[-1] + result[-1]) else None


def _grad_dims(step: Compute, d_logits: int) -> str | None:
    """None unless it sums over the rows of its two operands."""
    if step.op is not einsum:
        return None
    *operands, result = terms_of(dict(step.attrs)["equation"])
    if operands[0][:-1] != operands[1][:-1] or sorted(result) != sorted(term[-1] for term in operands):
        return None
    return "v k" if result[0] == operands[step.reads.index(d_logits)][-1] else "k v"


def _in_place_of(
    steps: Sequence[Step], gradient: Compute, new: Compute, old: list[Compute], wanted: Collection[int]
) -> list[Step] | None:
    at = steps.index(gradient)
    before, waiting, late = list[Step](), list[Step](), {new.writes[0]}
    for step in (x for x in steps[:at] if x not in old):
        if late.isdisjoint(slots_read(step)):
            before.append(step)
        elif isinstance(step, Repeat):
            return None
        else:
            waiting.append(step)
            late.update(step.writes)
    after = [x for x in steps[at + 1 :] if x not in old]
    if not late.union(*(x.writes for x in after if not isinstance(x, Repeat))).isdisjoint(new.reads):
        return None
    # A weight that was gathered again for the backward pass is no longer needed.
    unread = {slot for x in old for slot in x.reads}.difference(wanted, new.reads, *map(slots_read, after))
    return [*before, new, *waiting, *(x for x in after if not (isinstance(x, Move) and x.writes[0] in unread))]
