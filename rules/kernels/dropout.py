"""Dropout that draws its bits as it goes, and stores no mask."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.rules import counter
from spmd.rules.kernels.simd import exact, flat, rows
from spmd.rules.op import Site, Writer

_mix = numba.njit(forceinline=True)(counter.mix)


@exact
def _drop(x: Array, starts: Array, columns: Array, stream: Any, below: Any, gain: float) -> None:
    scale, zero = x.dtype.type(gain), x.dtype.type(0)
    for row in range(len(x)):
        for i in range(x.shape[1]):
            x[row, i] = x[row, i] * scale if _mix(stream, starts[row] + columns[i]) >= below else zero


def drop_in_place(x: Array, indices: list[Array], shape: Shape, stream: np.uint64, rate: float) -> None:
    """`x` is C-ordered, and holds the grid `indices` of a tensor of `shape`."""
    starts = counter.flat_indices([*indices[:-1], np.zeros(1)], shape)
    _drop(rows(x), flat(starts), indices[-1].astype(np.uint64), stream, counter.drop_below(rate), 1 / (1 - rate))


def dropout(site: Site, *, rate: float, key: int) -> Writer | None:
    indices, shape = counter.block_indices(site.inputs[0]), site.inputs[0].global_shape

    def write(x: Array, seed: Array, out: Array) -> None:
        np.copyto(out, x)
        drop_in_place(out, indices, shape, counter.stream_of(seed, key), rate)

    return write if shape else None
