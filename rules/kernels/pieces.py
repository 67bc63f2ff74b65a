"""Copies and sums of the many small arrays of a bucket. As kernels they run in one batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.native.flow import lanes
from spmd.rules.native.grids import Grid
from spmd.rules.native.kernel import Kernel
from spmd.rules.tape import AT_ONCE, Tape

# Fewer are not worth loading the compiler for.
MANY = 8


def are_many(tape: Tape, arrays: Sequence[Array]) -> bool:
    """Whether kernels serve these better than NumPy's calls. Binding one takes longer than such a call."""
    return tape is not AT_ONCE and len(arrays) >= MANY


def _fit(*arrays: Array) -> bool:
    return all(x.dtype == arrays[0].dtype in (np.float32, np.float64) and x.flags.c_contiguous for x in arrays)


@Kernel
def _copy(x: Grid, out: Grid) -> None:
    for i in lanes(x.shape[0]):
        out[i] = x[i]


@Kernel
def _add(x: Grid, y: Grid, out: Grid) -> None:
    for i in lanes(x.shape[0]):
        out[i] = x[i] + y[i]


def copy_each(tape: Tape, pairs: Sequence[tuple[Array, Array]]) -> None:
    many = are_many(tape, [source for source, _ in pairs])
    for source, target in pairs:
        if many and _fit(source, target):
            _copy(tape, source.reshape(-1), target.reshape(-1))
        else:
            tape.copy(source, target)


def combine(tape: Tape, ufunc: np.ufunc, x: Array, y: Array, out: Array, is_one_of_many: bool) -> None:
    if is_one_of_many and ufunc is np.add and _fit(x, y, out):
        _add(tape, x.reshape(-1), y.reshape(-1), out.reshape(-1))
    else:
        tape.call(ufunc, x, y, out=out, dtype=out.dtype)
