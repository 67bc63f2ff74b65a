"""A two-operand contraction as one call of `np.matmul`, with transposes left to BLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.rules.op import Site, Writer


def contraction(left: str, right: str, result: str, site: Site, shapes: Sequence[Shape] = ()) -> Writer | None:
    """`shapes` are the operands' own, less any dims of size 1 that the terms leave out."""
    if site.output_dtypes[0].itemsize < 4:
        return None
    shapes = shapes or [block.shape for block in site.inputs]
    sizes = dict(zip(left + right, (*shapes[0], *shapes[1])))
    batch = [c for c in result if c in left and c in right]
    rows, columns = ([c for c in result if c not in other] for other in (right, left))
    inner = [c for c in left if c not in result]
    if rows and columns and result.index(columns[0]) < result.index(rows[0]):
        swapped = contraction(right, left, result, site, shapes[::-1])
        return swapped and (lambda x, y, out: swapped(y, x, out))

    def grouped(term: str, first: list[str], second: list[str]) -> tuple[list[int], list[int]]:
        order = [term.index(c) for c in batch + first + second]
        return order, [*(sizes[c] for c in batch), *(math.prod(sizes[c] for c in g) for g in (first, second))]

    (x_order, x_shape), (y_order, y_shape) = grouped(left, rows, inner), grouped(right, inner, columns)
    out_order, out_shape = grouped(result, rows, columns)
    in_order = out_order == sorted(out_order)

    def write(x: Array, y: Array, out: Array) -> None:
        a = x.reshape(shapes[0]).transpose(x_order).reshape(x_shape)
        b = y.reshape(shapes[1]).transpose(y_order).reshape(y_shape)
        if in_order:
            np.matmul(a, b, out=out.reshape(out_shape))
        else:
            target = out.transpose(out_order)
            target[...] = np.matmul(a, b).reshape(target.shape)

    return write
