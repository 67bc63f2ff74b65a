"""Matrix products: by BLAS, or by our own kernel where BLAS would spend more time packing than multiplying."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import add

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.rules.op import Site
from spmd.rules.ops.contraction import einsum, matmul, matmul_terms, terms_of
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.kernels.half_products import by_instructions, by_packing, has_instructions
from spmd.runtime.cpu.llvm.flow import Lanes, Variable, count, lanes, ragged_lanes, when
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel, lanes_of
from spmd.runtime.cpu.llvm.numbers import Number, is_bfloat16, number, smaller
from spmd.runtime.cpu.registry import kernel_for, takes_bfloat16

# Rows whose sums stay in registers. Eight independent sums just keep the two multiply-add units of AVX2 busy;
# twelve fill its registers, and need fewer loads.
ROWS, TALL = 4, 6
# Multiply-adds of one product. Below the least, the call is all that costs.
LEAST_WORK, MOST_WORK = 1 << 14, 1 << 22
LEAST_SIDE = 32
# A vector times a matrix of this many bytes waits for memory. One core gets more of it by reading many rows at once.
LEAST_STREAMED, STREAMS = 1 << 21, 16


def times_panel(
    height: Number,
    depth: Number,
    left: Callable[[Number, Number], Number],
    panel: Callable[[Number], Number],
    put: Callable[[Number, Number], None],
    dtype: np.dtype[np.generic],
    start: Number | int = 0,
    step: int = ROWS,
) -> None:
    """Calls `put(row, vector)` with the sum over k of the scalar `left(row, k)` times the vector `panel(k)`."""
    for top in count(height, start, step):
        rows = [smaller(top + offset, height - 1) for offset in range(step)]
        sums = [Variable(number(0, dtype).spread()) for _ in rows]
        for k in count(depth):
            right = panel(k)
            for row, total in zip(rows, sums):
                total.value += left(row, k) * right
        for offset, total in enumerate(sums):
            with when(top + offset < height):
                put(top + offset, total.value)


@Kernel
def _product(xs: Grid, ys: Grid, outs: Grid, panel: Grid, tall_rows: Number) -> None:
    whole = Lanes(number(0))

    def columns(x: Grid, y: Grid, out: Grid, at: Lanes) -> None:
        for k in count(y.shape[0]):
            panel[k, whole] = y[k, at]
        is_whole = at.start + panel.shape[1] <= y.shape[1]

        def put(row: Number, total: Number) -> None:
            with when(is_whole):
                out[row, at.padded] = total
            with when(~is_whole):
                out[row, at] = total

        for start, stop, step in ((0, tall_rows, TALL), (tall_rows, x.shape[0], ROWS)):
            times_panel(
                stop, x.shape[1], lambda row, k: x[row, k], lambda k: panel[k, whole], put, x.dtype, start, step
            )

    for matrix in count(outs.shape[0]):
        for at in ragged_lanes(ys.shape[2]):
            columns(xs.at(matrix), ys.at(matrix), outs.at(matrix), at)


@Kernel
def _add_rows(weights: Grid, rows: Grid, out: Grid) -> None:
    for top in count(rows.shape[0], step=STREAMS):
        factors = [weights[top + offset] for offset in range(STREAMS)]
        for at in lanes(out.shape[0]):
            out[at] = reduce(add, (factor * rows[top + offset, at] for offset, factor in enumerate(factors)), out[at])


@cache
def _has_one_thread() -> bool:
    from threadpoolctl import threadpool_info

    return all(pool["num_threads"] == 1 for pool in threadpool_info() if pool["user_api"] == "blas")


def multiply(commands: CommandBuffer, x: Array, y: Array, out: Array) -> None:
    """`np.matmul` for matrices, or stacks of equally many, of float32, float64 or bfloat16."""
    if any(is_bfloat16(z.dtype) for z in (x, y, out)):
        with commands.scope():
            _multiply_halves(commands, x, y, out)
        return
    (depth, width), length = y.shape[-2:], lanes_of(out.dtype)
    is_plain = x.dtype == y.dtype == out.dtype in (np.float32, np.float64)
    is_long = y.nbytes >= LEAST_STREAMED and y.strides[-1] == y.itemsize and min(depth, width) >= 4 * STREAMS
    if is_plain and x.shape[:-1] == (1,) and is_long and _has_one_thread():
        commands.call(np.matmul, x[:, : (rest := depth % STREAMS)], y[:rest], out)
        _add_rows(commands, x[0, rest:], y[rest:], out[0])
        return
    is_small = LEAST_WORK <= x.shape[-2] * depth * width <= MOST_WORK and min(x.shape[-2], width) >= length
    if not is_small or x.ndim > 3 or not is_plain:
        commands.call(np.matmul, x, y, out)
        return
    with commands.scope():
        stacks, height = [z if z.ndim == 3 else z[None] for z in (x, y, out)], x.shape[-2]
        tall_rows = height - height % TALL
        # An even number of rows can be covered with none to spare.
        tall_rows -= TALL * (height % TALL == 2)
        _product(commands, *stacks, commands.scratch((depth, length), out.dtype), tall_rows)


def _multiply_halves(commands: CommandBuffer, x: Array, y: Array, out: Array) -> None:
    if x.ndim == 2 and x.size * y.shape[1] > MOST_WORK and min(*x.shape, y.shape[1]) >= LEAST_SIDE:
        if x.dtype == y.dtype and has_instructions():
            return by_instructions(commands, x, y, out)
        if _has_one_thread():
            return by_packing(commands, x, y, out)
    product = commands.scratch(out.shape, np.float32) if out.itemsize == 2 else out
    multiply(commands, widened(commands, x), widened(commands, y), product)
    commands.copy(product, out)


def widened(commands: CommandBuffer, x: Array) -> Array:
    """Bfloat16 as float32, in the order that it has."""
    if not is_bfloat16(x.dtype):
        return x
    return commands.copied(x.mT, np.float32).mT if x.mT.flags.c_contiguous else commands.copied(x, np.float32)


def contraction(terms: Sequence[str], site: Site, shapes: Sequence[Shape] = ()) -> Writer | None:
    """One matrix product. `shapes` are the operands' own, less any dims of size 1 that the terms leave out."""
    left, right, result = terms
    if site.output_dtypes[0].itemsize < 4:
        return None
    shapes = shapes or [block.shape for block in site.inputs]
    sizes = dict(zip(left + right, (*shapes[0], *shapes[1])))
    batch = [c for c in result if c in left and c in right]
    rows, columns = ([c for c in result if c not in other] for other in (right, left))
    inner = [c for c in left if c not in result]
    if rows and columns and result.index(columns[0]) < result.index(rows[0]):
        swapped = contraction((right, left, result), site, shapes[::-1])
        return swapped and (lambda commands, x, y, out: swapped(commands, y, x, out))

    def grouped(term: str, first: list[str], second: list[str]) -> tuple[list[int], list[int]]:
        order = [term.index(c) for c in batch + first + second]
        return order, [*(sizes[c] for c in batch), *(math.prod(sizes[c] for c in g) for g in (first, second))]

    (x_order, x_shape), (y_order, y_shape) = grouped(left, rows, inner), grouped(right, inner, columns)
    out_order, out_shape = grouped(result, rows, columns)
    in_order = out_order == sorted(out_order)

    def write(commands: CommandBuffer, x: Array, y: Array, out: Array) -> None:
        a = commands.reshaped(x.reshape(shapes[0]).transpose(x_order), x_shape)
        b = commands.reshaped(y.reshape(shapes[1]).transpose(y_order), y_shape)
        product = out.reshape(out_shape) if in_order else commands.scratch(out_shape, out.dtype)
        multiply(commands, a, b, product)
        if not in_order:
            target = out.transpose(out_order)
            commands.copy(product.reshape(target.shape), target)

    return write


@kernel_for(einsum)
def _einsum_into(site: Site, *, equation: str) -> Writer | None:
    return contraction(terms_of(equation), site)


@kernel_for(matmul)
def _matmul_into(site: Site) -> Writer | None:
    x, y = site.inputs
    terms, shapes = matmul_terms(x.shape, y.shape, site.outputs[0].shape[:-2])
    return contraction(terms, site, shapes)


takes_bfloat16(einsum, matmul)
