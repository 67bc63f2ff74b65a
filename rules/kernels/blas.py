"""A two-operand contraction as one matrix product, with transposes left to BLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence

from spmd.mesh.block import Array, Shape
from spmd.rules.kernels.products import multiply
from spmd.rules.op import Site, Writer
from spmd.rules.tape import Tape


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
        return swapped and (lambda tape, x, y, out: swapped(tape, y, x, out))

    def grouped(term: str, first: list[str], second: list[str]) -> tuple[list[int], list[int]]:
        order = [term.index(c) for c in batch + first + second]
        return order, [*(sizes[c] for c in batch), *(math.prod(sizes[c] for c in g) for g in (first, second))]

    (x_order, x_shape), (y_order, y_shape) = grouped(left, rows, inner), grouped(right, inner, columns)
    out_order, out_shape = grouped(result, rows, columns)
    in_order = out_order == sorted(out_order)

    def write(tape: Tape, x: Array, y: Array, out: Array) -> None:
        a = tape.reshaped(x.reshape(shapes[0]).transpose(x_order), x_shape)
        b = tape.reshaped(y.reshape(shapes[1]).transpose(y_order), y_shape)
        product = out.reshape(out_shape) if in_order else tape.scratch(out_shape, out.dtype)
        multiply(tape, a, b, product)
        if not in_order:
            target = out.transpose(out_order)
            tape.copy(product.reshape(target.shape), target)

    return write
