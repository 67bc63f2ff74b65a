"""Matrix products fused with what follows them. They are put into a plan after its layouts are chosen."""

from __future__ import annotations

from typing import Any

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import accumulator
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import op
from spmd.rules.ops.activation import gelu, relu
from spmd.rules.ops.loss import cross_entropy, cross_entropy_grad
from spmd.rules.signature import Rule

# The ops that may follow a product.
ACTIVATIONS = {declared.name: declared for declared in (gelu, relu)}


def _operands(trans_x: bool, trans_y: bool) -> str:
    return f"... {'k m' if trans_x else 'm k'}, ... {'n k' if trans_y else 'k n'}, n"


def _example(d: Draw, **attrs: Any) -> Example:
    batch, (m, k, n), trans_x, trans_y = d.shape(0, 2), d.shape(3, 3), *(d.choice((False, True)) for _ in "xy")
    x = d.floats((*batch, *((k, m) if trans_x else (m, k))))
    y = d.floats((*d.broadcastable(batch), *((n, k) if trans_y else (k, n))))
    return example(x, y, d.floats((n,)), trans_x=trans_x, trans_y=trans_y, **attrs)


@op(
    lambda *shapes, trans_x, trans_y: Rule(f"{_operands(trans_x, trans_y)} -> ... m n", reduced="k"),
    linear="x + bias, y + bias",
    flops=2,
    precise=True,
    example=_example,
)
def gemm_bias(x: Array, y: Array, bias: Array, *, trans_x: bool = False, trans_y: bool = False) -> Array:
    return (x.mT if trans_x else x) @ (y.mT if trans_y else y) + bias


def _activated_rule(*shapes: Shape, trans_x: bool, trans_y: bool, keep: bool) -> Rule:
    return Rule(f"{_operands(trans_x, trans_y)} -> ... m n{', ... m n' * keep}")


@op(
    _activated_rule,
    flops=2,
    precise=True,
    example=lambda d: _example(d, activation=d.choice([*ACTIVATIONS]), keep=d.choice((False, True))),
)
def gemm_bias_activation(
    x: Array,
    y: Array,
    bias: Array,
    *,
    activation: str,
    trans_x: bool = False,
    trans_y: bool = False,
    keep: bool = False,
) -> tuple[Array, ...]:
    """With `keep` it also returns the activation's operand, which the backward pass needs."""
    biased = gemm_bias.kernel(x, y, bias, trans_x=trans_x, trans_y=trans_y)
    return (ACTIVATIONS[activation].kernel(biased), biased)[: 1 + keep]


def _grad_rule(total: Shape, x: Shape, dy: Shape, *bias_total: Shape, transposed: bool) -> Rule:
    weight, bias = "n m" if transposed else "m n", ", n" * len(bias_total)
    return Rule(f"{weight}, ... m, ... n{bias} -> {weight}{bias}", reduced="...")


def _grad_example(d: Draw) -> Example:
    rows, (m, n), transposed = d.shape(1, 2), d.shape(2, 2), d.choice((False, True))
    shapes = ((n, m) if transposed else (m, n), (*rows, m), (*rows, n), (n,))
    return example(*map(d.floats, shapes[: d.integer(3, 4)]), transposed=transposed)


@op(
    _grad_rule,
    linear="total + dy + bias_total",
    dtypes=lambda total, x, dy, *bias_total: (total, *bias_total),
    flops=2,
    precise=True,
    overwrites=((0, 0), (1, 3)),
    example=_grad_example,
)
def linear_grad_add(total: Array, x: Array, dy: Array, *bias_total: Array, transposed: bool) -> tuple[Array, ...]:
    """Adds a linear layer's weight gradient, and its bias gradient, to their running totals."""
    rows = tuple(range(x.ndim - 1))
    grad = np.tensordot(x, dy, (rows, rows))
    return total + (grad.T if transposed else grad), *(bias + dy.sum(rows) for bias in bias_total)


# Each part of the logits reads the weight anew, which pays only for this many rows.
LEAST_LOSS_ROWS = 256


def loss_rows(rows: int, width: int) -> int:
    """How many rows of logits are held at once."""
    return -(-rows // max(rows // max(LEAST_LOSS_ROWS, width // 4), 1))


def _loss_rule(*shapes: Shape, inputs_first: bool, grad: str) -> Rule:
    operands = f"... k, {'k v' if inputs_first else 'v k'}, ..., ...{f', {grad}' * (len(shapes) > 4)}"
    return Rule(f"{operands} -> ..., ... k{f', {grad}' * bool(grad)}", whole="... k v")


def _loss_example(d: Draw) -> Example:
    rows, (k, v), inputs_first, grad = (
        d.shape(1, 2),
        d.shape(2, 2),
        d.choice((False, True)),
        d.choice(("", "v k", "k v")),
    )
    operands = (
        d.floats((*rows, k)),
        d.floats((k, v) if inputs_first else (v, k)),
        d.ints(rows, -1, v - 1),
        d.floats(rows),
    )
    total = [d.floats((v, k) if grad == "v k" else (k, v))] * (bool(grad) and d.choice((False, True)))
    return example(
        *operands, *total, inputs_first=inputs_first, grad=grad, smoothing=d.choice((0.0, 0.1)), ignore_index=-1
    )


@op(
    _loss_rule,
    dtypes=lambda x, weight, labels, dy, *total, grad: (accumulator(x), x, *(total or [weight] * bool(grad))),
    flops=lambda *, grad: 6 if grad else 4,
    precise=True,
    overwrites=((2, 4),),
    example=_loss_example,
)
def projected_loss(
    x: Array, weight: Array, labels: Array, dy: Array, *total: Array,
    inputs_first: bool, grad: str, smoothing: float, ignore_index: int,
) -> tuple[Array, ...]:  # fmt: skip
    """The cross-entropy of `x` times `weight`, and its gradients. A tuned kernel never holds all the logits.

    `grad` has the dims of the weight's gradient, if that is wanted. It is added to the `total`.
    """
    table, attrs = weight.T if inputs_first else weight, {"smoothing": smoothing, "ignore_index": ignore_index}
    loss, *statistics = cross_entropy(logits := x @ table.T, labels, **attrs)
    d_logits, rows = cross_entropy_grad(dy, logits, labels, *statistics, **attrs), tuple(range(x.ndim - 1))
    if not grad:
        return loss, d_logits @ table
    d_table = np.tensordot(d_logits, x, (rows, rows))
    return loss, d_logits @ table, sum(total, d_table if grad == "v k" else d_table.T)
