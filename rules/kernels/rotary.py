"""Rotary position embedding in one pass."""

from __future__ import annotations

from spmd.rules.native.flow import count, lanes
from spmd.rules.native.grids import Grid
from spmd.rules.native.kernel import Kernel
from spmd.rules.op import Site, Writer
from spmd.rules.ops.rotary import turns


@Kernel
def _rotate(x: Grid, cosines: Grid, sines: Grid, out: Grid) -> None:
    half = cosines.shape[1]
    for row in count(x.shape[0]):
        for position in count(x.shape[1]):
            for head in count(x.shape[2]):
                old, new = x.at(row, position, head), out.at(row, position, head)
                for i in lanes(half):
                    first, second, cos, sin = old[i], old[i.shifted(half)], cosines[position, i], sines[position, i]
                    new[i], new[i.shifted(half)] = first * cos - second * sin, second * cos + first * sin


def rotary(site: Site, *, frequencies: tuple[float, ...], inverse: bool) -> Writer:
    cos, sin = turns(site.inputs[0], frequencies, inverse, site.input_dtypes[0])
    return lambda tape, x, out: _rotate(tape, x, cos, sin, out)
