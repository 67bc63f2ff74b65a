"""`argmax` and `argmin` of many short rows, a row to each lane. NumPy makes a call for every row."""

from __future__ import annotations

import operator
from functools import partial

from spmd.rules.native.flow import Variable, count, lanes
from spmd.rules.native.grids import Grid
from spmd.rules.native.kernel import Kernel
from spmd.rules.native.numbers import number, select
from spmd.rules.op import Function, Site, Writer

LONGEST_ROW = 32


@Kernel
def _place_of_best(x: Grid, out: Grid, *, beats: Function) -> None:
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
