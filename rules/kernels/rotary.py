"""Rotary position embedding in one pass."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.kernels.simd import exact
from spmd.rules.op import Site, Writer
from spmd.rules.ops.rotary import turns


@exact
def _rotate(x: Array, cos: Array, sin: Array, out: Array) -> None:
    half = cos.shape[1]
    for row, position, head in np.ndindex(x.shape[:3]):
        old, new = x[row, position, head], out[row, position, head]
        for i in range(half):
            new[i] = old[i] * cos[position, i] - old[half + i] * sin[position, i]
        for i in range(half):
            new[half + i] = old[half + i] * cos[position, i] + old[i] * sin[position, i]


def rotary(site: Site, *, frequencies: tuple[float, ...], inverse: bool) -> Writer:
    cos, sin = turns(site.inputs[0], frequencies, inverse, site.input_dtypes[0])
    return lambda x, out: _rotate(np.ascontiguousarray(x), cos, sin, out)
