"""Random bits as a function of seed, step, op key and global index, so that no layout changes them.

A seed holds the run's seed, its step, and perhaps the number of a micro-batch. The tensors of successive
micro-batches take successive positions, as if they were joined along their first dim.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Block, Shape

# The increment and the two multipliers of the SplitMix64 generator.
GOLDEN, FIRST, SECOND = (
    np.uint64(0x9E3779B97F4A7C15),
    np.uint64(0xBF58476D1CE4E5B9),
    np.uint64(0x94D049BB133111EB),
)


def mix(stream: Any, index: Any) -> Any:
    """Draw number `index` of a stream. Both are uint64, as arrays or inside a kernel."""
    z = stream + (index + np.uint64(1)) * GOLDEN
    z = (z ^ (z >> np.uint64(30))) * FIRST
    z = (z ^ (z >> np.uint64(27))) * SECOND
    return z ^ (z >> np.uint64(31))


def stream_of(seed: Array, key: int) -> np.uint64:
    state = np.zeros(1, np.uint64)
    for word in (*seed[:2].tolist(), key):
        state = mix(state, np.array([word], np.uint64))
    return state[0]


def micro_batch_size(seed: Array, shape: Shape) -> int:
    """Times the seed's last word, this is the position at which a tensor of `shape` starts."""
    return math.prod(shape) if len(seed) > 2 else 0


def flat_indices(indices: Sequence[Array], shape: Shape) -> Array:
    """The row-major positions, in an array of `shape`, of the grid that `indices` span."""
    flat = np.zeros((), np.uint64)
    for index, size in zip(indices, shape):
        flat = flat[..., None] * np.uint64(size) + index.astype(np.uint64)
    return flat


def block_indices(block: Block) -> list[Array]:
    return [block.indices(dim) for dim in range(len(block.dims))]


def bits(seed: Array, key: int, indices: Sequence[Array], shape: Shape) -> Array:
    flat = flat_indices(indices, shape)
    start = seed[-1:].astype(np.uint64) * np.uint64(micro_batch_size(seed, shape))
    return mix(stream_of(seed, key), start + flat.reshape(-1)).reshape(flat.shape)


def drop_below(rate: float) -> np.uint64:
    """An element is dropped if its bits are less than this."""
    return np.uint64(min(int(rate * 2**64), 2**64 - 1))
