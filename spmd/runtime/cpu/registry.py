"""Which ops have a tuned kernel. The files in `kernels/` register their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import accumulator, is_float
from spmd.rules.op import Attrs, Function, Op, Site, call
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.numbers import is_native

# Makes a `Writer` for a site and the attributes that it names, or returns None to leave it to the reference kernel.
Maker = Callable[..., Writer | None]
# By the op's reference kernel, which its variants share. A user's op may have a built-in one's name.
KERNELS: dict[Function, Maker] = {}


def kernel_for(op: Op) -> Callable[[Maker], Maker]:
    return lambda make: KERNELS.setdefault(op.kernel, make)


def compiled_for(op: Op, integers: bool = False) -> Callable[[Maker], Maker]:
    """As `kernel_for`, for a kernel that serves only the sites that `is_compiled` accepts."""

    def register(make: Maker) -> Maker:
        def guarded(site: Site, **attrs: Any) -> Writer | None:
            return call(make, [site], attrs) if is_compiled(site, integers) else None

        KERNELS[op.kernel] = guarded
        return make

    return register


def is_compiled(site: Site, integers: bool = False) -> bool:
    """Whether it has floats of one precision, or perhaps integers, and no empty operand."""
    dtypes = site.input_dtypes + site.output_dtypes
    if len({*filter(is_float, dtypes)}) > 1 or not all(map(is_native, dtypes)):
        return False
    return all(all(block.shape) for block in site.inputs) and site.output_dtypes[0].kind in ("fiu" if integers else "f")


def tuned_writer(op: Op, attrs: Attrs, site: Site) -> Writer | None:
    if (make := KERNELS.get(op.kernel)) is None:
        return None
    sides = (tuple(map(accumulator, side)) for side in (site.input_dtypes, site.output_dtypes))
    wide = Site(site.inputs, site.outputs, *sides) if op.precise else site
    write = call(make, [wide], dict(attrs))
    return _through_float32(write, len(site.inputs)) if write and wide != site else write


def _through_float32(write: Writer, operands: int) -> Writer:
    """Lets a tuned kernel, and so BLAS, serve half precision."""

    def widened(commands: CommandBuffer, *arrays: Array) -> None:
        inputs, outputs = arrays[:operands], arrays[operands:]
        wide = [x if x.dtype == accumulator(x.dtype) else commands.scratch(x.shape, np.float32) for x in outputs]
        write(
            commands, *(x if x.dtype == accumulator(x.dtype) else commands.copied(x, np.float32) for x in inputs), *wide
        )
        for out, result in zip(outputs, wide):
            commands.copy(result, out)

    return widened
