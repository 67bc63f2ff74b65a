"""A stencil as one generated loop, which runs once for the inside of a block and once for each edge that has a halo."""

from __future__ import annotations

import math

from spmd.mesh.block import Array
from spmd.rules.op import Site
from spmd.rules.ops.stencil import Stencil, apply_stencil
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.kernels.chain import elementwise_loop
from spmd.runtime.cpu.kernels.copies import copy_around
from spmd.runtime.cpu.registry import kernel_for

# A smaller grid is not worth compiling for.
FEWEST_POINTS = 1 << 10


@kernel_for(apply_stencil)
def _stencil_into(site: Site, *, stencil: Stencil) -> Writer:
    cells, is_hazardous = [*stencil.cells(site)], stencil.reads_what_it_overwrites

    def by_numpy(out: Array, *taps: Array) -> None:
        out[...] = stencil.value(taps)

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        out, results = arrays[-1], []
        is_in_place = arrays[0] is out
        if stencil.corner is not None and not cells:
            commands.copy(arrays[0], out)
        elif stencil.corner is not None:
            hull = [range(a.start, b.stop) for a, b in zip(cells[0], cells[-1])]
            copy_around(commands, arrays[0], out, stencil.place(hull, site))
        for cell in cells:
            taps, target = (
                [stencil.read(tap, cell, site, arrays) for tap in stencil.taps],
                out[stencil.place(cell, site)],
            )
            if is_in_place and is_hazardous:
                results.append((staged := commands.scratch(target.shape, out.dtype), target))
                target = staged
            if not stencil.links:
                commands.copy(taps[0], target)
            elif math.prod(stencil.grid) < FEWEST_POINTS:
                commands.call(by_numpy, target, *taps)
            else:
                elementwise_loop(commands, stencil.links, taps, target)
        for staged, target in results:
            commands.copy(staged, target)

    return write
