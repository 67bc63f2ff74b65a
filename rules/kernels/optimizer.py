"""Adam in one pass over the parameter, and the squared norm that clipping needs."""

from __future__ import annotations

import math

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.kernels.simd import RUN, exact, flat, kernel
from spmd.rules.op import Site, Writer
from spmd.rules.ops.optimizer import AdamScalars, checked_scalars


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
    grad_scale, l2, beta1, gain1, beta2, gain2, correction, epsilon, keep, step = factors
    for i in range(len(param)):
        g = grad[i] * grad_scale + l2 * param[i]
        m, v = beta1 * first[i] + gain1 * g, beta2 * second[i] + gain2 * g * g
        first[i], second[i] = m, v
        param[i] = param[i] * keep - step * m / (np.sqrt(v) * correction + epsilon)


def _factors(s: AdamScalars) -> list[float]:
    moments = s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, 1 / math.sqrt(1 - s.beta2_power)
    return [s.grad_scale, s.l2, *moments, s.epsilon, 1 - s.lr * s.weight_decay, s.lr / (1 - s.beta1_power)]


def adam(site: Site) -> Writer:
    count = len(site.outputs) // 3

    def write(*arrays: Array) -> None:
        scalars = checked_scalars(arrays[4 * count])
        factors = np.array([] if scalars.skip else _factors(scalars))
        for number in range(count):
            param, grad, first, second = arrays[4 * number : 4 * number + 4]
            outs = arrays[4 * count + 1 + 3 * number :][:3]
            # The loop works in place: given separate results that overlap the operands, it would not vectorise.
            for old, new in zip((param, first, second), outs):
                if old is not new:
                    np.copyto(new, old)
            if not scalars.skip:
                wide = flat(grad).astype(param.dtype, copy=False)
                _adam(flat(outs[0]), wide, flat(outs[1]), flat(outs[2]), factors.astype(param.dtype))

    return write
