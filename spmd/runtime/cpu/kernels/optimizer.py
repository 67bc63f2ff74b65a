"""Adam in one pass over the parameter, and the squared norm that clipping needs."""

from __future__ import annotations

import math

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.op import Site
from spmd.rules.ops import optimizer as ops
from spmd.rules.ops import reduction
from spmd.rules.ops.optimizer import checked_scalars
from spmd.runtime.commands import CommandBuffer, Writer
from spmd.runtime.cpu.llvm.flow import lanes, summed, when
from spmd.runtime.cpu.llvm.functions import sqrt
from spmd.runtime.cpu.llvm.grids import Grid
from spmd.runtime.cpu.llvm.kernel import Kernel
from spmd.runtime.cpu.llvm.numbers import DOUBLE
from spmd.runtime.cpu.registry import compiled_for, is_compiled, kernel_for, takes_bfloat16

_FACTORS = 11


@Kernel
def _sum_of_squares(x: Grid, total: Grid | None, out: Grid) -> None:
    squares = summed(x.shape[0], lambda i: x[i] * x[i], DOUBLE).to(out.dtype)
    out[0] = total[0] + squares if total else squares


def _add_squares(commands: CommandBuffer, total: Array | None, x: Array, out: Array) -> None:
    # In the order of memory, so that a transposed gradient is not copied.
    _sum_of_squares(commands, commands.flat(x.T if x.flags.f_contiguous else x), total, out)


@compiled_for(reduction.add_squares)
def add_squares(site: Site) -> Writer | None:
    return _add_squares if site.input_dtypes[0] == site.input_dtypes[1] else None


@compiled_for(reduction.squared_l2_norm)
def squared_l2_norm(site: Site) -> Writer:
    return lambda commands, x, out: _add_squares(commands, None, x, out)


@Kernel
def _adam(params: Grid, grad: Grid, first: Grid, second: Grid, factors: Grid) -> None:
    skip, grad_scale, l2, beta1, gain1, beta2, gain2, correction, epsilon, keep, step = (
        factors[index].to(params.dtype) for index in range(_FACTORS)
    )
    with when(skip == 0):
        for i in lanes(params.shape[0]):
            param = params[i]
            g = grad[i].to(params.dtype) * grad_scale + l2 * param
            first[i], second[i] = m, v = beta1 * first[i] + gain1 * g, beta2 * second[i] + gain2 * g * g
            params[i] = param * keep - step * m / (sqrt(v) * correction + epsilon)


def _set_factors(scalars: Array, factors: Array) -> None:
    s = checked_scalars(scalars)
    if s.skip:
        factors[0] = 1
        return
    moments = s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, 1 / math.sqrt(1 - s.beta2_power)
    factors[:] = 0, s.grad_scale, s.l2, *moments, s.epsilon, 1 - s.lr * s.weight_decay, s.lr / (1 - s.beta1_power)


@kernel_for(ops.adam)
def adam(site: Site) -> Writer | None:
    # It serves empty blocks, and casts the scalars and gradients itself.
    count, dtypes = len(site.outputs) // 3, site.output_dtypes
    if not is_compiled(Site((), site.outputs, (), dtypes)):
        return None

    def write(commands: CommandBuffer, *arrays: Array) -> None:
        factors = commands.scratch((_FACTORS,), np.float64)
        commands.call(_set_factors, arrays[4 * count], factors)
        for number in range(count):
            param, grad, first, second = arrays[4 * number : 4 * number + 4]
            outs = arrays[4 * count + 1 + 3 * number :][:3]
            for old, new in zip((param, first, second), outs):
                commands.copy(old, new)
            with commands.scope():
                _adam(commands, *map(commands.flat, (outs[0], grad, outs[1], outs[2])), factors)

    return write


takes_bfloat16(ops.adam, reduction.add_squares, reduction.squared_l2_norm)
