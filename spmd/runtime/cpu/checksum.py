"""A checksum of an array's values, fast enough for every argument of every call."""

from __future__ import annotations

import zlib

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.pieces import chunks
from spmd.rules import counter
from spmd.runtime.commands import IMMEDIATE
from spmd.runtime.cpu.llvm.flow import summed
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel

# Up to this size, zlib is done before the kernel has paid for its call.
FEW_BYTES = 1 << 16
CHUNK_BYTES = 1 << 21


def checksum(array: Array) -> int:
    """Below 2**63. It does not depend on the array's strides, alignment or byte order."""
    dtype = array.dtype
    if dtype.hasobject:
        return 0
    if dtype.char in "gG":
        # A long double has padding, whose bytes are arbitrary.
        with np.errstate(all="ignore"):
            parts = [y for x in (array.real, array.imag) for y in np.frexp(x)]
            parts += [x - x.astype(float) for x in parts[::2]]
            return checksum(np.array(parts, float))
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if array.nbytes <= FEW_BYTES:
        return zlib.crc32((array if native is dtype else array.astype(native)).tobytes())
    total, crc = np.zeros(1, np.uint64), 0
    for chunk in chunks(array, max(CHUNK_BYTES // dtype.itemsize, 1)):
        data = np.ascontiguousarray(chunk, native).reshape(-1).view(np.uint8)
        end = data.size & -8
        _add_words(IMMEDIATE, data[:end].view(np.uint64), total)
        crc = zlib.crc32(data[end:].data, crc)
    return total.item() >> 1 ^ crc


@Kernel
def _add_words(words: Grid, total: Grid) -> None:
    own = summed(words.shape[0], lambda i: counter.mix(words[i], i.indices.to(np.uint64)), np.uint64)
    total[0] = counter.mix(own, total[0])
