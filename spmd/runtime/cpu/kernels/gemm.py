"""A product is written straight into the result, and one pass over it does the rest."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.rules.op import Function, Site
from spmd.rules.ops import gemm as ops
from spmd.rules.ops.contraction import matmul
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.elements import gelu_of, relu_of
from spmd.runtime.cpu.kernels.products import multiply
from spmd.runtime.cpu.llvm.flow import count, lanes
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.registry import compiled_for, tuned_writer

# A gradient is added in strips of about this many elements, so that it never exists whole.
STRIP = 1 << 19
FEWEST_ROWS = 128
FORMS = {"gelu": gelu_of, "relu": relu_of}


@Kernel
def _epilogue(x: Grid, bias: Grid, out: Grid | None, *, activate: Function | None) -> None:
    """Adds the bias where the product lies. The activation goes to `out`, or there too."""
    for row in count(x.shape[0]):
        for i in lanes(x.shape[1]):
            x[row, i] = biased = x[row, i] + bias[i]
            if activate:
                (out or x)[row, i] = activate(biased)


@compiled_for(ops.gemm_bias)
@compiled_for(ops.gemm_bias_activation)
def gemm_epilogue(site: Site, *, trans_x: bool, trans_y: bool, activation: str = "") -> Writer | None:
    blocks = (
        Block((*block.dims[:-2], *block.dims[-2:][:: -1 if transposed else 1]))
        for block, transposed in zip(site.inputs, (trans_x, trans_y))
    )
    product = tuned_writer(matmul, (), replace(site, inputs=tuple(blocks), input_dtypes=site.input_dtypes[:2]))
    if product is None:
        return None

    def write(commands: CommandBuffer, x: Array, y: Array, bias: Array, *outs: Array) -> None:
        product(commands, x.mT if trans_x else x, y.mT if trans_y else y, outs[-1])
        activated = commands.rows(outs[0]) if len(outs) > 1 else None
        _epilogue(commands, commands.rows(outs[-1]), bias, activated, activate=FORMS.get(activation))

    return write


@compiled_for(ops.linear_grad_add)
def linear_grad_add(site: Site, *, transposed: bool) -> Writer:
    operands = len(site.inputs)

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        (total, x, dy, *bias_total), (out, *bias_out) = arrays[:operands], arrays[operands:]
        x, dy = commands.rows(x), commands.rows(dy)
        left, right = (dy.T, x) if transposed else (x.T, dy)
        height = max(STRIP // out.shape[1], FEWEST_ROWS)
        product = commands.scratch((min(height, len(out)), out.shape[1]), out.dtype)
        for start in range(0, len(out), height):
            strip = slice(start, start + height)
            multiply(commands, left[strip], right, part := product[: len(out[strip])])
            commands.call(np.add, total[strip], part, out[strip])
        for old, new in zip(bias_total, bias_out):
            commands.call(np.add.reduce, dy, 0, None, part := commands.scratch(new.shape, new.dtype))
            commands.call(np.add, old, part, new)

    return write
