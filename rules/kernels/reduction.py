"""Reductions of many rows, for which NumPy makes a call for every row."""

from __future__ import annotations

import math
import operator
from functools import partial

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.native.flow import Variable, count, lanes
from spmd.rules.native.grids import Grid
from spmd.rules.native.kernel import MOST_LANES, Kernel
from spmd.rules.native.numbers import number, select
from spmd.rules.op import Function, Site, Writer
from spmd.rules.tape import Tape

LONGEST_ROW = 32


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
    return lambda tape, x, out: _place_of_best(tape, tape.rows(x), tape.flat(out), beats=beats)


argmax, argmin = partial(_extreme, operator.gt), partial(_extreme, operator.lt)


@Kernel
def _add_rows(x: Grid, out: Grid) -> None:
    for i in lanes(x.shape[1]):
        out[i] = 0
    for row in count(x.shape[0]):
        for i in lanes(x.shape[1]):
            out[i] += x[row, i]


def sum_of_rows(site: Site, *, axis: tuple[int, ...]) -> Writer | None:
    """As in the gradient of a bias. The order of the sums is NumPy's."""
    shape = site.inputs[0].shape
    matrix = math.prod(shape[: len(axis)]), math.prod(shape[len(axis) :])

    def write(tape: Tape, x: Array, out: Array) -> None:
        if x.flags.c_contiguous:
            _add_rows(tape, x.reshape(matrix), out.reshape(-1))
        else:
            tape.call(np.add.reduce, x, axis, x.dtype, out.reshape(shape[len(axis) :]))

    return write if axis == tuple(range(len(axis))) and matrix[1] >= MOST_LANES else None
