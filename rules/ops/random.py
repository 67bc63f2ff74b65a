"""Random numbers and dropout. The same seed gives the same bits in any layout."""

from __future__ import annotations

import math

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import DType
from spmd.rules.counter import bits, block_indices, drop_below
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, op
from spmd.rules.ops.creation import of_shape
from spmd.rules.signature import Rule

BFLOAT16_DIGITS = 8


def _rule(seed: Shape, *, shape: Shape) -> Rule:
    return of_shape(shape, str(seed[0]))


def _example(d: Draw) -> Example:
    return example(d.seed(), shape=d.shape(), key=d.size(), dtype=np.dtype(np.float64))


@op(_rule, dtypes=lambda seed, *, dtype: dtype, example=_example)
def random_uniform(seed: Array, *, shape: Shape, key: int, dtype: DType, at: Site) -> Array:
    """On [0, 1), with no more bits than the dtype holds, so that rounding never gives 1."""
    digits = min(int(np.finfo(dtype).nmant) + 1, 53) if dtype.kind == "f" else BFLOAT16_DIGITS
    drawn = bits(seed, key, block_indices(at.outputs[0]), shape) >> np.uint64(64 - digits)
    return (drawn * 2.0**-digits).astype(dtype)


@op(_rule, dtypes=lambda seed, *, dtype: dtype, example=_example)
def random_normal(seed: Array, *, shape: Shape, key: int, dtype: DType, at: Site) -> Array:
    """Box and Muller's transform of the two halves of one draw."""
    drawn = bits(seed, key, block_indices(at.outputs[0]), shape)
    radius = np.sqrt(-2 * np.log(((drawn >> np.uint64(32)) + 0.5) * 2.0**-32))
    return (radius * np.cos(drawn.astype(np.uint32) * (2 * math.pi * 2.0**-32))).astype(dtype)


@op(
    lambda x, seed: Rule(f"..., {seed[0]} -> ..."),
    linear="x",
    precise=True,
    overwrites=((0, 0),),
    draws=True,
    example=lambda d: example(d.floats(d.shape()), d.seed(), rate=0.4, key=d.size()),
)
def dropout(x: Array, seed: Array, *, rate: float, key: int, at: Site) -> Array:
    block = at.inputs[0]
    kept = bits(seed, key, block_indices(block), block.global_shape) >= drop_below(rate)
    return np.where(kept, x * (1 / (1 - rate)), 0)


dropout.gradient(lambda dy, x, seed, *, rate, key: (dropout(dy, seed, rate=rate, key=key), None))


@op(
    lambda x, seed: Rule(f"..., {seed[0]} -> ..., ..."),
    dtypes=lambda x, seed: (x, np.dtype(bool)),
    saved=1,
    draws=True,
    example=lambda d: example(d.floats(d.shape()), d.seed(), rate=0.4, key=d.size()),
)
def dropout_with_mask(x: Array, seed: Array, *, rate: float, key: int, at: Site) -> tuple[Array, Array]:
    """As `dropout`, but the gradient reads a stored mask and draws no bits."""
    kept = bits(seed, key, block_indices(at.inputs[0]), at.inputs[0].global_shape) >= drop_below(rate)
    return apply_mask.kernel(x, kept, rate=rate), kept


@op(
    "..., ... -> ...",
    linear="x",
    example=lambda d: example(x := d.floats(d.shape()), d.floats(x.shape) > 0, rate=0.4),
)
def apply_mask(x: Array, kept: Array, *, rate: float) -> Array:
    return np.where(kept, x * (1 / (1 - rate)), 0).astype(x.dtype)


apply_mask.gradient(lambda dy, x, kept, *, rate: (apply_mask(dy, kept, rate=rate), None))
dropout_with_mask.gradient(lambda dy, x, seed, *, out, rate: (apply_mask(dy[0], out[1], rate=rate), None))
