"""The Adam update."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import op, tuned_in
from spmd.rules.value import Tensor


class AdamScalars(NamedTuple):
    """The entries of the op's last operand. They are data, so they may change between steps."""

    lr: Tensor
    beta1: Tensor
    beta2: Tensor
    eps: Tensor
    weight_decay: Tensor
    beta1_power: Tensor
    beta2_power: Tensor
    grad_scale: Tensor


def _example(d: Draw) -> Example:
    shape = d.shape()
    scalars = d.floats((len(AdamScalars._fields),), 0.1, 0.9)
    return example(d.floats(shape), d.floats(shape), d.floats(shape), d.floats(shape, 0.1, 1), scalars)


@op(
    f"..., ..., ..., ..., {len(AdamScalars._fields)} -> ..., ..., ...",
    dtypes=lambda param, grad, first, second, scalars: (param, first, second),
    precise=True,
    tuned=tuned_in("optimizer", "adam"),
    overwrites=((0, 0), (1, 2), (2, 3)),
    example=_example,
)
def adam(param: Array, grad: Array, first: Array, second: Array, scalars: Array) -> tuple[Array, Array, Array]:
    """The parameter and both moments after one step, with decoupled weight decay."""
    s = AdamScalars(*scalars.tolist())
    grad = grad * s.grad_scale
    first = s.beta1 * first + (1 - s.beta1) * grad
    second = s.beta2 * second + (1 - s.beta2) * grad * grad
    update = first / (1 - s.beta1_power) / (np.sqrt(second / (1 - s.beta2_power)) + s.eps)
    return param * (1 - s.lr * s.weight_decay) - s.lr * update, first, second
