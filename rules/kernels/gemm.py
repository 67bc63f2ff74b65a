"""BLAS writes a product straight into the result, and one pass over it does the rest."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.rules.kernels.activation import gelu_into
from spmd.rules.kernels.simd import exact, flat, rows
from spmd.rules.op import Site, Writer
from spmd.rules.ops.contraction import matmul

# A gradient is added in strips of about this many elements, so that it never exists whole.
STRIP = 1 << 19
FEWEST_ROWS = 128


@exact
def _add_bias(x: Array, bias: Array) -> None:
    for row in range(len(x)):
        for i in range(len(bias)):
            x[row, i] += bias[i]


@exact
def _bias_gelu(x: Array, bias: Array, out: Array) -> None:
    # Through a row of its own, since a loop whose result may overlap its operand would not vectorise.
    biased = np.empty_like(bias)
    for row in range(len(x)):
        for i in range(len(bias)):
            x[row, i] += bias[i]
            biased[i] = x[row, i]
        gelu_into(biased, out[row])


@exact
def _bias_relu(x: Array, bias: Array, out: Array) -> None:
    biased, zero = np.empty_like(bias), x.dtype.type(0)
    for row in range(len(x)):
        for i in range(len(bias)):
            x[row, i] += bias[i]
            biased[i] = x[row, i]
        for i in range(len(bias)):
            out[row, i] = zero if biased[i] <= zero else biased[i]


def gemm_epilogue(site: Site, *, trans_x: bool, trans_y: bool, activation: str = "") -> Writer | None:
    blocks = (
        Block((*block.dims[:-2], *block.dims[-2:][:: -1 if transposed else 1]))
        for block, transposed in zip(site.inputs, (trans_x, trans_y))
    )
    multiply = matmul.writer((), replace(site, inputs=tuple(blocks), input_dtypes=site.input_dtypes[:2]))
    activate = {"gelu": _bias_gelu, "relu": _bias_relu}.get(activation)
    if multiply is None:
        return None

    def write(x: Array, y: Array, bias: Array, *outs: Array) -> None:
        multiply(x.mT if trans_x else x, y.mT if trans_y else y, outs[-1])
        if activate:
            activate(rows(outs[-1]), flat(bias), rows(outs[0]))
        else:
            _add_bias(rows(outs[0]), flat(bias))

    return write


def linear_grad_add(site: Site, *, transposed: bool) -> Writer:
    count = len(site.inputs)

    def write(*arrays: Array) -> None:
        (total, x, dy, *bias_total), (out, *bias_out) = arrays[:count], arrays[count:]
        x, dy = (operand.reshape(-1, operand.shape[-1]) for operand in (x, dy))
        left, right = (dy.T, x) if transposed else (x.T, dy)
        height = max(STRIP // out.shape[1], FEWEST_ROWS)
        product = np.empty((min(height, len(out)), out.shape[1]), out.dtype)
        for start in range(0, len(out), height):
            strip = slice(start, start + height)
            np.add(total[strip], np.matmul(left[strip], right, out=product[: len(out[strip])]), out=out[strip])
        for old, new in zip(bias_total, bias_out):
            np.add(old, dy.sum(0), out=new)

    return write
