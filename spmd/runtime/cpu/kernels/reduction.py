"""Reductions of many rows, for which NumPy makes a call for every row."""

from __future__ import annotations

import math
import operator
from functools import partial

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import REDUCTIONS, identity
from spmd.rules.op import Function, Site
from spmd.rules.ops.reduction import REDUCE, argmax, argmin
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.flow import Variable, count, lanes
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import MOST_LANES, Kernel
from spmd.runtime.cpu.llvm.numbers import number, select
from spmd.runtime.cpu.registry import compiled_for, is_compiled, kernel_for

LONGEST_ROW = 32
# More float32 terms than this, added one by one, lose digits that a check would miss.
LONG_SUM = 1 << 10


@Kernel
def _place_of_best(x: Grid, out: Grid, *, beats: Function) -> None:
    """A row to each lane."""
    for rows in lanes(x.shape[0]):
        best, place = Variable(x[rows, 0]), Variable(number(0).spread())
        for column in count(x.shape[1], start=1):
            value, so_far = x[rows, column], best.value
            # The first NaN wins.
            is_better = beats(value, so_far) | ((value != value) & (so_far == so_far))
            best.value, place.value = select(is_better, value, so_far), select(is_better, column, place.value)
        out[rows] = place.value


def _extreme(beats: Function, site: Site, *, axis: int) -> Writer | None:
    shape = site.inputs[0].shape
    if axis != len(shape) - 1 or shape[axis] > LONGEST_ROW:
        return None
    return lambda commands, x, out: _place_of_best(commands, commands.rows(x), commands.flat(out), beats=beats)


compiled_for(argmax, integers=True)(partial(_extreme, operator.gt))
compiled_for(argmin, integers=True)(partial(_extreme, operator.lt))


@Kernel
def _add_rows(x: Grid, out: Grid) -> None:
    for i in lanes(x.shape[1]):
        out[i] = 0
    for row in count(x.shape[0]):
        for i in lanes(x.shape[1]):
            out[i] += x[row, i].to(out.dtype)


def _total(site: Site, *, axis: tuple[int, ...], keepdims: bool) -> Writer:
    """NumPy adds pairwise only along consecutive memory, and a plan's arrays need not lie as the user's did."""
    shape = site.inputs[0].shape
    terms, dims = math.prod(shape[dim] for dim in axis), tuple(range(len(shape)))

    def write(commands: CommandBuffer, x: Array, out: Array) -> None:
        is_pairwise = x.flags.c_contiguous and axis == dims[len(dims) - len(axis) :]
        sums = out if is_pairwise or terms <= LONG_SUM or x.itemsize == 8 else commands.scratch(out.shape, np.float64)
        if x.flags.c_contiguous and axis == dims[: len(axis)] and out.size >= MOST_LANES:
            _add_rows(commands, x.reshape(terms, -1), sums.reshape(-1))
        else:
            commands.call(np.add.reduce, x, axis, sums.dtype, sums, keepdims)
        commands.copy(sums, out)

    return write


def _reduced(kind: str, site: Site, *, axis: tuple[int, ...], keepdims: bool) -> Writer:
    if kind == "sum" and is_compiled(site):
        return _total(site, axis=axis, keepdims=keepdims)
    reduce, first = REDUCTIONS[kind].reduce, identity(kind, site.input_dtypes[0])
    return lambda commands, x, out: commands.call(reduce, x, axis, x.dtype, out, keepdims, first)


for _kind, _op in REDUCE.items():
    kernel_for(_op)(partial(_reduced, _kind))
