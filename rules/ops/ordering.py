"""Sorting. The sorted dim stays whole."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.rules.op import op
from spmd.rules.ops.indexing import scatter_along_axis
from spmd.rules.signature import Rule, names, spell


def _whole_along(x: Shape, *, axis: int) -> Rule:
    dims = names(len(x))
    return Rule(spell([dims], dims), whole=[dims[axis]])


@op(
    _whole_along,
    dtypes=lambda x: np.intp,
    example=lambda d: d.along_an_axis(descending=d.choice((False, True))),
)
def argsort(x: Array, *, axis: int, descending: bool = False) -> Array:
    """Always stable, so that ties do not depend on the layout."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@op(_whole_along, example=lambda d: d.along_an_axis())
def sort(x: Array, *, axis: int) -> Array:
    return np.sort(x, axis)


sort.gradient(lambda dy, x, *, axis: scatter_along_axis(dy, argsort(x, axis=axis), axis=axis, size=x.shape[axis]))
