"""The Adam update."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import DType
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import op
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule, names, spell

# Each hyperparameter is at least 0 and less than this.
LIMITS = dict.fromkeys(("lr", "epsilon", "weight_decay", "l2"), math.inf) | {"beta1": 1, "beta2": 1}
# The entries of Adam's state that hold, by a parameter's path, an array of its shape.
PER_PARAMETER = ("master", "first", "second")


class AdamScalars(NamedTuple):
    """The entries of the op's last operand. They are data, so they may change between steps."""

    lr: Tensor
    beta1: Tensor
    beta2: Tensor
    epsilon: Tensor
    weight_decay: Tensor
    l2: Tensor
    grad_scale: Tensor
    skip: Tensor
    beta1_power: Tensor
    beta2_power: Tensor


def check_range(name: str, value: float, limit: float = math.inf) -> None:
    if not 0 <= value < limit:
        raise Error(f"{name} is {value}. Give a number that is at least 0 and less than {limit}.")


def checked_scalars(scalars: Array) -> AdamScalars:
    """Hyperparameters that are tensors are first known here."""
    values = AdamScalars(*scalars.tolist())
    for name, limit in LIMITS.items():
        check_range(name, getattr(values, name), limit)
    return values


def _rule(*shapes: Shape) -> Rule:
    dims = [names(len(shape), f"p{number}d") for number, shape in enumerate(shapes[:-1:4])]
    operands = [own for own in dims for _ in range(4)]
    return Rule(spell([*operands, [str(len(AdamScalars._fields))]], *(own for own in dims for _ in range(3))))


def _dtypes(*operands: DType) -> tuple[DType, ...]:
    return tuple(dtype for index, dtype in enumerate(operands[:-1]) if index % 4 != 1)


def _example(d: Draw) -> Example:
    scalars = AdamScalars(*d.floats((len(AdamScalars._fields),), 0.1, 0.9))._replace(skip=d.choice((0, 0, 1)))
    shapes = [d.shape(1, 2) for _ in range(d.integer(1, 2))]
    tensors = [d.floats(shape, low) for shape in shapes for low in (-2, -2, -2, 0.1)]
    return example(*tensors, np.array(scalars))


@op(
    _rule,
    dtypes=_dtypes,
    precise=True,
    overwrites=((0, 0), (1, 2), (2, 3)),
    merges=(4, 3),
    example=_example,
)
def adam(*operands: Array) -> tuple[Array, ...]:
    """Takes a parameter, its gradient and both moments, for any number of parameters, then `AdamScalars`.

    It returns each parameter and its moments after one step, or as they were if `skip` is set.
    """
    s, results = checked_scalars(operands[-1]), list[Array]()
    for param, grad, first, second in zip(*[iter(operands[:-1])] * 4):
        if s.skip:
            results += param.copy(), first.copy(), second.copy()
            continue
        grad = grad * s.grad_scale + s.l2 * param
        first = s.beta1 * first + (1 - s.beta1) * grad
        second = s.beta2 * second + (1 - s.beta2) * grad * grad
        update = first / (1 - s.beta1_power) / (np.sqrt(second / (1 - s.beta2_power)) + s.epsilon)
        results += param * (1 - s.lr * s.weight_decay) - s.lr * update, first, second
    return tuple(results)
