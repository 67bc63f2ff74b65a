"""GELU, SwiGLU and softmax."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.op import Site
from spmd.rules.ops import activation as ops
from spmd.rules.ops.activation import GELU_GATE_CUBIC, GELU_LINEAR, GELU_SATURATED, silu_slope
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.elements import gelu_of
from spmd.runtime.cpu.llvm.flow import Fold, count, lanes
from spmd.runtime.cpu.llvm.functions import exp
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.llvm.numbers import Number, larger, number, smaller
from spmd.runtime.cpu.registry import compiled_for, takes_bfloat16


def _on_flat_arrays(kernel: Kernel, site: Site) -> Writer | None:
    def write(commands: CommandBuffer, *arrays: Array) -> None:
        kernel(commands, *map(commands.flat, arrays))

    return write if len({block.shape for block in site.inputs}) == 1 else None


@Kernel
def _gelu(x: Grid, out: Grid) -> None:
    for i in lanes(x.shape[0]):
        out[i] = gelu_of(x[i])


@compiled_for(ops.gelu)
def gelu(site: Site) -> Writer | None:
    return _on_flat_arrays(_gelu, site)


@Kernel
def _gelu_grad(dy: Grid, xs: Grid, out: Grid) -> None:
    for i in lanes(xs.shape[0]):
        x = xs[i]
        cubic = GELU_GATE_CUBIC * smaller(GELU_SATURATED, x * x)
        gate = 1 / (1 + exp(-x * (GELU_LINEAR + cubic)))
        out[i] = dy[i] * (gate + gate * (1 - gate) * x * (GELU_LINEAR + 3 * cubic))


@compiled_for(ops.gelu_grad)
def gelu_grad(site: Site) -> Writer | None:
    return _on_flat_arrays(_gelu_grad, site)


@Kernel
def _swiglu(gate: Grid, value: Grid, out: Grid) -> None:
    for i in lanes(gate.shape[0]):
        out[i] = gate[i] / (1 + exp(-gate[i])) * value[i]


@compiled_for(ops.swiglu)
def swiglu(site: Site) -> Writer | None:
    return _on_flat_arrays(_swiglu, site)


@Kernel
def _swiglu_grad(dys: Grid, gates: Grid, value: Grid, d_gate: Grid, d_value: Grid) -> None:
    for i in lanes(gates.shape[0]):
        dy, gate = dys[i], gates[i]
        opening = 1 / (1 + exp(-gate))
        d_gate[i] = dy * value[i] * silu_slope(gate, opening)
        d_value[i] = dy * (gate * opening)


@compiled_for(ops.swiglu_grad)
def swiglu_grad(site: Site) -> Writer | None:
    return _on_flat_arrays(_swiglu_grad, site)


def largest(row: Grid) -> Number:
    """It passes over a NaN, which then shows in the exponentials that follow."""
    top = Fold(larger, number(-np.inf, row.dtype))
    for i in lanes(row.shape[0]):
        top.take(row[i], i)
    return top.result


@Kernel
def _softmax(x: Grid, out: Grid) -> None:
    for row in count(x.shape[0]):
        top, total = largest(x.at(row)), Fold(lambda a, b: a + b, number(0, x.dtype))
        for i in lanes(x.shape[1]):
            # The square reaches the tiny weights that `exp` gives as zero, whose logarithm a user may take.
            root = exp(0.5 * (x[row, i] - top))
            out[row, i] = weight = root * root
            total.take(weight, i)
        inverse = 1 / total.result
        for i in lanes(x.shape[1]):
            out[row, i] *= inverse


@compiled_for(ops.softmax)
def softmax(site: Site, *, axis: int) -> Writer | None:
    def write(commands: CommandBuffer, x: Array, out: Array) -> None:
        _softmax(commands, commands.rows(x), commands.rows(out))

    return write if axis == len(site.inputs[0].shape) - 1 else None


takes_bfloat16(ops.gelu, ops.gelu_grad, ops.swiglu, ops.swiglu_grad)
