"""Rotary position embedding. A position is an element's global index, so the op needs no table as an operand."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.mesh.reductions import DType
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, op
from spmd.rules.signature import Rule


@lru_cache(maxsize=64)
def turns(block: Block, frequencies: tuple[float, ...], inverse: bool, dtype: DType) -> tuple[Array, Array]:
    """The cosine and sine of each local position's angles."""
    angles = np.outer(block.indices(1), frequencies) * (-1 if inverse else 1)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def _example(d: Draw) -> Example:
    frequencies = tuple(d.floats((d.integer(1, 3),), 0.1, 1).tolist())
    x = d.floats((*d.shape(3, 3), 2 * len(frequencies)))
    return example(x, frequencies=frequencies, inverse=d.choice((False, True)))


@op(
    lambda x, *, frequencies: Rule("b s h (2 d) -> b s h (2 d)", whole="d", sizes={"d": len(frequencies)}),
    linear="x",
    precise=True,
    example=_example,
)
def rotary(x: Array, *, frequencies: tuple[float, ...], inverse: bool = False, at: Site) -> Array:
    """Turns elements i and i + dim/2 by the position times frequency i."""
    cos, sin = (table[:, None] for table in turns(at.inputs[0], frequencies, inverse, x.dtype))
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


rotary.gradient(lambda dy, x, *, frequencies, inverse: rotary(dy, frequencies=frequencies, inverse=not inverse))
