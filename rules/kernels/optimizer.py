"""Adam in one pass over the parameter, and the squared norm that clipping needs."""

from __future__ import annotations

import math

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.kernels.simd import alike, exact, flat, kernel
from spmd.rules.op import Site, Writer
from spmd.rules.ops.optimizer import AdamScalars

# Squares are summed in the operand's precision over this many elements, and in float64 beyond.
RUN = 4096


@kernel
def _sum_of_squares(x: Array) -> float:
    total = 0.0
    for start in range(0, len(x), RUN):
        run, part = x[start : start + RUN], x.dtype.type(0)
        for i in range(len(run)):
            part += run[i] * run[i]
        total += part
    return total


def squared_l2_norm(site: Site) -> Writer:
    return lambda x, out: out.fill(_sum_of_squares(flat(x)))


@exact
def _adam(param: Array, grad: Array, first: Array, second: Array, factors: Array) -> None:
    grad_scale, beta1, gain1, beta2, gain2, correction, eps, keep, step = factors
    for i in range(len(param)):
        g = grad[i] * grad_scale
        m, v = beta1 * first[i] + gain1 * g, beta2 * second[i] + gain2 * g * g
        first[i], second[i] = m, v
        param[i] = param[i] * keep - step * m / (np.sqrt(v) * correction + eps)


def adam(site: Site) -> Writer | None:
    def write(param: Array, grad: Array, first: Array, second: Array, scalars: Array, *outs: Array) -> None:
        # The loop works in place: given separate results that overlap the operands, it would not vectorise.
        for old, new in zip((param, first, second), outs):
            if not np.may_share_memory(old, new):
                np.copyto(new, old)
        s = AdamScalars(*scalars.tolist())
        moments = s.grad_scale, s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, 1 / math.sqrt(1 - s.beta2_power)
        factors = np.array([*moments, s.eps, 1 - s.lr * s.weight_decay, s.lr / (1 - s.beta1_power)], param.dtype)
        _adam(flat(outs[0]), flat(grad), flat(outs[1]), flat(outs[2]), factors)

    return write if alike(site, 0, 1, 2, 3) else None
