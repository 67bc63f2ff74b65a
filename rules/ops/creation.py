"""Ops with no operand. Each rank makes only its own block."""

from __future__ import annotations

from typing import Any

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import DType
from spmd.rules.draw import example
from spmd.rules.op import Site, op
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule, names, spell

INDEX = np.dtype(np.int64)


class Literal:
    """A read-only copy of an array, which can be an attribute. Without `copy` it is a view, and may change."""

    def __init__(self, array: Any, copy: bool = True) -> None:
        self.is_copy = copy
        self.array: Array = np.array(array, order="C") if copy else np.asarray(array).view()
        if not self.array.dtype.isnative:
            self.array = self.array.astype(self.array.dtype.newbyteorder("="))
        self.array.flags.writeable = False
        small = self.array.size <= 64
        self._key = (self.array.shape, self.array.dtype, self.array.tobytes()) if small else id(self)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __repr__(self) -> str:
        return str(self.array) if self.array.ndim == 0 else f"<{self.array.dtype}{list(self.array.shape)}>"


def of_shape(shape: Shape, *operands: str) -> Rule:
    """The rule of an op that makes a result of this shape."""
    dims = names(len(shape))
    return Rule(spell([[operand] for operand in operands], dims), sizes=dict(zip(dims, shape)))


@op(
    lambda *, value: of_shape(value.array.shape),
    dtypes=lambda *, value: value.array.dtype,
    example=lambda d: example(value=Literal(d.floats(d.shape(0)))),
)
def constant(*, value: Literal, at: Site) -> Array:
    return at.outputs[0].take(value.array)


@op(
    lambda *, count: of_shape((count,)),
    dtypes=lambda *, dtype: dtype,
    example=lambda d: example(count=d.size(), start=d.integer(-3, 3), step=d.choice((1, -2))),
)
def arange(*, count: int, start: int = 0, step: int = 1, dtype: DType = INDEX, at: Site) -> Array:
    return (start + step * at.outputs[0].indices(0)).astype(dtype)


def positions(shape: Shape, axis: int) -> Tensor:
    """The indices along `axis`, shaped to broadcast against an array of this shape."""
    return arange(count=shape[axis]).reshape(shape[axis], *[1] * (len(shape) - 1 - axis))
