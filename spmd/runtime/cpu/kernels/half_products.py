"""Large products of bfloat16 matrices, with float32 sums."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from spmd.mesh.block import Array
from spmd.runtime.commands import CommandBuffer
from spmd.runtime.cpu.llvm.compiler import processor_features
from spmd.runtime.cpu.llvm.flow import Lanes, Variable, count, lanes, when
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import MOST_LANES, Kernel
from spmd.runtime.cpu.llvm.numbers import Number, number, smaller

# A panel of the right operand stays in the first cache, and a block of the left one in the second.
DEPTH, HEIGHT, WIDTH, TALLEST = 256, 192, 1024, 1152


@cache
def has_instructions() -> bool:
    """PyTorch brings oneDNN, which picks among them."""
    return bool({"avx512bf16", "amx-bf16"} & processor_features() and importlib.util.find_spec("torch"))


def by_instructions(commands: CommandBuffer, x: Array, y: Array, out: Array) -> None:
    import torch

    def tensor(z: Array) -> Any:
        is_shared = z.flags.writeable and min(z.strides) > 0
        return torch.from_numpy((z if is_shared else commands.copied(z)).view(np.int16)).view(torch.bfloat16)

    product = out if out.dtype == x.dtype else commands.scratch(out.shape, x.dtype)
    commands.call(torch.mm, tensor(x), tensor(y), out=tensor(product))
    commands.copy(product, out)


def _pack(x: Grid, out: Grid, rows: tuple[Number, Number], columns: tuple[Number, Number]) -> None:
    for row in count(rows[1]):
        for at in lanes(columns[1]):
            out[row, at.padded] = x[rows[0] + row, at.shifted(columns[0])]


def _pack_turned(x: Grid, out: Grid, rows: tuple[Number, Number], columns: tuple[Number, Number], tall: int) -> None:
    """Each row of `out` gets `tall` columns. A store's other lanes are overwritten by the next."""
    for row in count(rows[1]):
        for column in count(columns[1], step=tall):
            at, place = Lanes(columns[0] + column, x.shape[1]), (column // tall, Lanes(row * tall))
            with when(is_inside := at.start + MOST_LANES <= x.shape[1]):
                out[place] = x[rows[0] + row, at.padded]
            with when(~is_inside):
                out[place] = x[rows[0] + row, at]


def _add_tile(
    left: Callable[[int, Number], Number], panel: Grid, depth: Number, sums: Sequence[Grid], is_first: Number
) -> None:
    whole, totals = Lanes(number(0)), [Variable(number(0, np.float32).spread()) for _ in sums]

    def add(k: Number) -> None:
        right = panel[k, whole]
        for row, total in enumerate(totals):
            total.value += left(row, k) * right

    for k in count(unrolled := depth & ~3, step=4):
        for offset in range(4):
            add(k + offset)
    for k in count(depth, unrolled):
        add(k)
    with when(is_first):
        for out, total in zip(sums, totals):
            out[whole] = total.value
    with when(~is_first):
        for out, total in zip(sums, totals):
            out[whole] += total.value


@Kernel
def _product(x: Grid, y: Grid, out: Grid, block: Grid, panels: Grid, sums: Grid, *, tall: int, turned: bool) -> None:
    """Both operands are widened as they are packed. If `turned`, `x` is given transposed."""
    (height, width), depth = out.shape, y.shape[0]

    def rows_from(top: Number) -> Callable[[int, Number], Number]:
        if turned:
            own = block.at(top // tall)
            return lambda row, k: own[k * tall + row]
        return lambda row, k: block[top + row, k]

    for left in count(width, step=WIDTH):
        wide = smaller(width - left, WIDTH)
        for front in count(depth, step=DEPTH):
            deep = smaller(depth - front, DEPTH)
            for column in count(wide, step=MOST_LANES):
                _pack(
                    y,
                    panels.at(column // MOST_LANES),
                    (front, deep),
                    (left + column, smaller(wide - column, MOST_LANES)),
                )
            for top in count(height, step=HEIGHT):
                high = smaller(height - top, HEIGHT)
                if turned:
                    _pack_turned(x, block, (front, deep), (top, high), tall)
                else:
                    _pack(x, block, (top, high), (front, deep))
                for panel in count((wide + MOST_LANES - 1) // MOST_LANES):
                    for row in count(high, step=tall):
                        tile = [sums.at(panel, top + row + offset) for offset in range(tall)]
                        _add_tile(rows_from(row), panels.at(panel), deep, tile, front == 0)
                with when(front + deep == depth):
                    for row in count(top + high, top):
                        for at in lanes(wide):
                            out[row, at.shifted(left)] = sums[at.start // MOST_LANES, row, Lanes(number(0))]


def by_packing(commands: CommandBuffer, x: Array, y: Array, out: Array) -> None:
    # Twelve vector registers hold the sums.
    tall, turned = 12 if "avx512f" in processor_features() else 6, x.strides[0] < x.strides[1]
    shapes = (
        (HEIGHT // tall, DEPTH * tall + MOST_LANES) if turned else (HEIGHT, DEPTH + MOST_LANES),
        (WIDTH // MOST_LANES, DEPTH, MOST_LANES),
        (WIDTH // MOST_LANES, min(len(x), TALLEST) + tall + 1, MOST_LANES),
    )
    memory = [commands.scratch(shape, np.float32) for shape in shapes]
    for rows in (slice(start, start + TALLEST) for start in range(0, len(x), TALLEST)):
        _product(commands, x[rows].T if turned else x[rows], y, out[rows], *memory, tall=tall, turned=turned)
