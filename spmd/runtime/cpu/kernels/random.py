"""Normal numbers, and dropout that draws its bits as it goes and stores no mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array, Block, Shape
from spmd.rules import counter
from spmd.rules.op import Site
from spmd.rules.ops import random as ops
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.flow import count, lanes
from spmd.runtime.cpu.llvm.functions import rough_cos_of_turns, rough_log, sqrt
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.llvm.numbers import DOUBLE, Number, number, select
from spmd.runtime.cpu.registry import compiled_for


def row_starts(indices: list[Array], shape: Shape) -> Array:
    """For each row of the grid that `indices` span, the position at which it starts in a tensor of `shape`."""
    return counter.flat_indices([*indices[:-1], np.zeros(1)], shape)[..., 0]


def _positions(block: Block) -> list[Array]:
    indices = counter.block_indices(block)
    return [row_starts(indices, block.global_shape).reshape(-1), indices[-1].astype(np.uint64)]


def _stream(seed: Grid, key: Number, micro_batch_size: Number) -> Number:
    """Advanced to where this micro-batch starts, which saves an addition for each element."""
    stream = number(0, np.uint64)
    for word in (seed[0], seed[1], key):
        stream = counter.mix(stream, word.to(np.uint64))
    return stream + seed[seed.shape[0] - 1].to(np.uint64) * micro_batch_size.to(np.uint64) * counter.GOLDEN


class Dropping(NamedTuple):
    stream: Number
    below: Number
    gain: Number

    @staticmethod
    def arguments(seed: Array, shape: Shape, key: int, rate: float) -> list[object]:
        below = int(counter.drop_below(rate).view(np.int64))
        return [seed, key, counter.micro_batch_size(seed, shape), below, 1 / (1 - rate)]

    @staticmethod
    def of(seed: Grid, key: Number, size: Number, below: Number, gain: Number) -> Dropping:
        """Takes the `arguments`, inside a kernel."""
        return Dropping(_stream(seed, key, size), below.to(np.uint64), gain)

    def keeps(self, position: Number) -> Number:
        return counter.mix(self.stream, position) >= self.below


@Kernel
def _drop(x: Grid, starts: Grid, columns: Grid, out: Grid, arguments: Sequence[Any]) -> None:
    dropping = Dropping.of(*arguments)
    for row in count(x.shape[0]):
        for i in lanes(x.shape[1]):
            out[row, i] = select(dropping.keeps(starts[row] + columns[i]), x[row, i] * dropping.gain, 0)


@compiled_for(ops.dropout)
def dropout(site: Site, *, rate: float, key: int) -> Writer | None:
    if not site.inputs[0].shape:
        return None
    positions = _positions(site.inputs[0])

    def write(commands: CommandBuffer, x: Array, seed: Array, out: Array) -> None:
        arguments = Dropping.arguments(seed, site.inputs[0].global_shape, key, rate)
        _drop(commands, commands.rows(x), *positions, commands.rows(out), arguments)

    return write


@Kernel
def _normal(out: Grid, starts: Grid, columns: Grid, seed: Grid, key: Number, size: Number) -> None:
    stream = _stream(seed, key, size)
    for row in count(out.shape[0]):
        for i in lanes(out.shape[1]):
            drawn = counter.mix(stream, starts[row] + columns[i])
            radius = sqrt(-2 * rough_log(((drawn >> 32).to(np.uint32).to(DOUBLE) + 0.5) * 2.0**-32))
            out[row, i] = radius * rough_cos_of_turns(drawn.to(np.int32).to(DOUBLE) * 2.0**-32)


@compiled_for(ops.random_normal)
def random_normal(site: Site, *, key: int) -> Writer | None:
    if site.output_dtypes[0] != np.float32 or not site.outputs[0].shape:
        return None
    positions, shape = _positions(site.outputs[0]), site.outputs[0].global_shape

    def write(commands: CommandBuffer, seed: Array, out: Array) -> None:
        _normal(commands, commands.rows(out), *positions, seed, key, counter.micro_batch_size(seed, shape))

    return write
