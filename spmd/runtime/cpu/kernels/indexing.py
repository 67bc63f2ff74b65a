"""An embedding and its gradient: whole rows read, or added, by index."""

from __future__ import annotations

import math

from spmd.mesh.block import Array, Block
from spmd.mesh.reductions import neutral
from spmd.rules.op import Site
from spmd.rules.ops import indexing as ops
from spmd.rules.ops.indexing import locate
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.flow import count, lanes, require, when
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.llvm.numbers import INDEX, Number, number, select
from spmd.runtime.cpu.registry import compiled_for


def span(block: Block, dim: int) -> tuple[int, int] | None:
    """The first index that the block holds along a dim, and the dim's size, if it holds one run."""
    starts, _ = block.runs(dim)
    return (int(starts[0]), block.global_shape[dim]) if len(starts) == 1 else None


def _place(index: Number, table: Grid, start: Number, size: Number) -> tuple[Number, Number]:
    """The local row, and whether the table has it."""
    index = index.to(INDEX)
    require((index >= -size) & (index < size))
    place = select(index < 0, index + size, index) - start
    return place, (place >= 0) & (place < table.shape[0])


@Kernel
def _take_rows(table: Grid, index: Grid, start: Number, size: Number, out: Grid) -> None:
    nothing = number(neutral("sum", out.dtype), out.dtype)
    for row in count(index.shape[0]):
        place, held = _place(index[row], table, start, size)
        source = table.at(select(held, place, 0))
        if len(table.shape) == 1:
            out[row] = select(held, source[()], nothing)
        else:
            for i in lanes(table.shape[1]):
                out[row, i] = select(held, source[i], nothing)


@Kernel
def _add_rows(table: Grid, index: Grid, start: Number, size: Number, updates: Grid) -> None:
    for row in count(index.shape[0]):
        place, held = _place(index[row], table, start, size)
        with when(held):
            if len(table.shape) == 1:
                table[place] += updates[row]
            else:
                for i in lanes(table.shape[1]):
                    table[place, i] += updates[row, i]


def _by_rows(kernel: Kernel, block: Block, axis: int, indices: int) -> Writer | None:
    if axis or indices != 1 or not all(block.shape) or not (held := span(block, 0)):
        return None
    row = [math.prod(block.shape[1:])] * (len(block.shape) > 1)

    def write(commands: CommandBuffer, table: Array, index: Array, rows: Array) -> None:
        table, rows = (commands.reshaped(x, (length, *row)) for x, length in ((table, len(table)), (rows, index.size)))
        kernel(commands, table, commands.flat(index), *held, rows, otherwise=lambda: locate(block, 0, [index]))

    return write


@compiled_for(ops.gather, integers=True)
def gather(site: Site, *, axis: int) -> Writer | None:
    return _by_rows(_take_rows, site.inputs[0], axis, len(site.inputs) - 1)


@compiled_for(ops.scatter_sum, integers=True)
def scatter_sum(site: Site, *, axis: int) -> Writer | None:
    if not (add := _by_rows(_add_rows, site.outputs[0], axis, len(site.inputs) - 1)):
        return None

    def write(commands: CommandBuffer, updates: Array, index: Array, out: Array) -> None:
        commands.call(out.fill, 0)
        add(commands, out, index, updates)

    return write


@compiled_for(ops.scatter_add, integers=True)
def scatter_add(site: Site, *, axis: int) -> Writer | None:
    if not (add := _by_rows(_add_rows, site.outputs[0], axis, len(site.inputs) - 2)):
        return None

    def write(commands: CommandBuffer, total: Array, updates: Array, index: Array, out: Array) -> None:
        commands.copy(total, out)
        add(commands, out, index, updates)

    return write
