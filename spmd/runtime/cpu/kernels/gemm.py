"""A product is written straight into the result, and one pass over it does the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.mesh.reductions import accumulator
from spmd.rules.op import Function, Site
from spmd.rules.ops import gemm as ops
from spmd.rules.ops.contraction import matmul
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.elements import gelu_of, relu_of
from spmd.runtime.cpu.kernels.loss import loss_and_gradient
from spmd.runtime.cpu.kernels.products import multiply, widened
from spmd.runtime.cpu.llvm.flow import count, lanes
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.registry import compiled_for, takes_bfloat16, tuned_writer

# A gradient is added in strips of about this many elements, so that it never exists whole.
STRIP = 1 << 19
FEWEST_ROWS = 128
FORMS = {"gelu": gelu_of, "relu": relu_of}


@Kernel
def _epilogue(x: Grid, bias: Grid, outs: Sequence[Grid], *, activate: Function | None) -> None:
    """The first of the `outs` gets the activation, and the second its operand. `x` may lie where one does."""
    for row in count(x.shape[0]):
        for i in lanes(x.shape[1]):
            biased = x[row, i] + bias[i]
            for out, value in zip(outs, (activate(biased) if activate else biased, biased)):
                out[row, i] = value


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
        # Half precision is rounded only once the bias is in it.
        sums = outs[-1] if outs[-1].itemsize > 2 else commands.scratch(outs[-1].shape, np.float32)
        product(commands, x.mT if trans_x else x, y.mT if trans_y else y, sums)
        _epilogue(commands, commands.rows(sums), bias, [*map(commands.rows, outs)], activate=FORMS.get(activation))

    return write


def add_product(commands: CommandBuffer, total: Array, x: Array, y: Array, out: Array) -> None:
    with commands.scope():
        height = max(STRIP // out.shape[1], FEWEST_ROWS)
        product = commands.scratch((min(height, len(out)), out.shape[1]), accumulator(out.dtype))
        for strip in (slice(start, start + height) for start in range(0, len(out), height)):
            multiply(commands, x[strip], y, part := product[: len(out[strip])])
            commands.combine(np.add, total[strip], part, out[strip])


@compiled_for(ops.projected_loss)
def projected_loss(site: Site, *, inputs_first: bool, grad: str, **attrs: Any) -> Writer:
    operands = len(site.inputs)

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        (x, weight, labels, dy, *total), (loss, dx, *d_weight) = arrays[:operands], arrays[operands:]
        (x, dx), table = map(commands.rows, (x, dx)), weight.T if inputs_first else weight
        labels, dy, loss = map(commands.flat, (labels, dy, loss))
        height = ops.loss_rows(len(x), x.shape[1])
        logits, statistics = commands.scratch((height, len(table)), x.dtype), commands.scratch((2, height), loss.dtype)
        sums = [z if z.itemsize > 2 else commands.scratch(z.shape, np.float32) for z in d_weight]
        for rows in (slice(start, start + height) for start in range(0, len(x), height)):
            multiply(commands, x[rows], table.T, part := logits[: len(x[rows])])
            loss_and_gradient(commands, part, labels[rows], dy[rows], loss[rows], *statistics[:, : len(part)], **attrs)
            multiply(commands, part, table, dx[rows])
            for out in sums:
                factors = (part.T, x[rows]) if grad == "v k" else (x[rows].T, part)
                add_product(commands, total[0], *factors, out) if total else multiply(commands, *factors, out)
            total = sums
        commands.copy_each([*zip(sums, d_weight)])

    return write


@compiled_for(ops.linear_grad_add)
def linear_grad_add(site: Site, *, transposed: bool) -> Writer:
    operands = len(site.inputs)

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        (total, x, dy, *bias_total), (out, *bias_out) = arrays[:operands], arrays[operands:]
        x, dy = commands.rows(x), commands.rows(dy)
        add_product(commands, total, *((dy.T, x) if transposed else (x.T, dy)), out)
        for old, new in zip(bias_total, bias_out):
            commands.call(np.add.reduce, widened(commands, dy), 0, None, part := commands.scratch(new.shape, new.dtype))
            commands.call(np.add, old, part, new)

    return write


takes_bfloat16(ops.projected_loss, ops.gemm_bias, ops.gemm_bias_activation, ops.linear_grad_add)
