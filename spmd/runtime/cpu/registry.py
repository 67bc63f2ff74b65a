"""Which ops have a tuned kernel. The files in `kernels/` register their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import accumulator, is_float
from spmd.rules.op import Attrs, Function, Op, Site, call
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.numbers import computed_as, is_bfloat16, is_native

# Makes a `Writer` for a site and the attributes that it names, or returns None to leave it to the reference kernel.
Maker = Callable[..., Writer | None]
# By the op's reference kernel, which its variants share. A user's op may have a built-in one's name.
KERNELS: dict[Function, Maker] = {}
_TAKE_BFLOAT16: set[Function] = set()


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


def takes_bfloat16(*ops: Op) -> None:
    """Their writers are made for float32, but are given arrays of bfloat16 as they are, unless those have one dim."""
    _TAKE_BFLOAT16.update(op.kernel for op in ops)


def tuned_writer(op: Op, attrs: Attrs, site: Site) -> Writer | None:
    if (make := KERNELS.get(op.kernel)) is None:
        return None
    sides, converts = (site.input_dtypes, site.output_dtypes), op.kernel in _TAKE_BFLOAT16
    widened = accumulator if op.precise else computed_as if converts else np.dtype
    wide = Site(site.inputs, site.outputs, *(tuple(map(widened, side)) for side in sides))
    write = call(make, [wide], dict(attrs))
    return _through_float32(write, len(site.inputs), converts) if write and wide != site else write


def _through_float32(write: Writer, operands: int, converts: bool) -> Writer:
    """Lets a tuned kernel, and so BLAS, serve half precision."""

    def is_taken(x: Array) -> bool:
        return x.dtype == accumulator(x.dtype) or (converts and is_bfloat16(x.dtype) and x.ndim > 1)

    def widened(commands: CommandBuffer, *arrays: Array) -> None:
        inputs, outputs = arrays[:operands], arrays[operands:]
        wide = [x if is_taken(x) else commands.scratch(x.shape, np.float32) for x in outputs]
        write(commands, *(x if is_taken(x) else commands.copied(x, np.float32) for x in inputs), *wide)
        for out, result in zip(outputs, wide):
            commands.copy(result, out)

    return widened
