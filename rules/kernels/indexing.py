"""The gradient of an embedding: whole rows added by index."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.kernels.simd import exact, flat
from spmd.rules.op import Site, Writer
from spmd.rules.ops.indexing import locate


@exact
def _add_rows(updates: Array, places: Array, out: Array) -> None:
    for row in range(len(places)):
        if places[row] >= 0:
            target = out[places[row]]
            for i in range(len(target)):
                target[i] += updates[row, i]


def scatter_sum(site: Site, *, axis: int) -> Writer | None:
    def write(updates: Array, index: Array, out: Array) -> None:
        (place,), held = locate(site.outputs[0], 0, [index])
        out.fill(0)
        _add_rows(flat(updates).reshape(index.size, -1), flat(np.where(held, place, -1)), out.reshape(len(out), -1))

    return write if axis == 0 and len(site.inputs) == 2 and all(site.outputs[0].shape) else None
