"""GELU, SwiGLU and softmax."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.kernels.simd import alike, exact, exp, flat, kernel, normalize, rows
from spmd.rules.op import Site, Writer
from spmd.rules.ops.activation import GELU_CUBIC, GELU_SCALE


@exact
def gelu_into(x: Array, out: Array) -> None:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    one, a, b = x.dtype.type(1), x.dtype.type(2 * GELU_SCALE), x.dtype.type(2 * GELU_SCALE * GELU_CUBIC)
    for i in range(len(x)):
        out[i] = x[i] / (one + exp(-x[i] * (a + b * x[i] * x[i])))


def gelu(site: Site) -> Writer:
    return lambda x, out: gelu_into(flat(x), flat(out))


@exact
def _gelu_grad(dy: Array, x: Array, out: Array) -> None:
    one, a, b = x.dtype.type(1), x.dtype.type(2 * GELU_SCALE), x.dtype.type(2 * GELU_SCALE * GELU_CUBIC)
    for i in range(len(x)):
        cubic = b * x[i] * x[i]
        gate = one / (one + exp(-x[i] * (a + cubic)))
        out[i] = dy[i] * gate * (one + x[i] * (one - gate) * (a + cubic + cubic + cubic))


def gelu_grad(site: Site) -> Writer | None:
    return (lambda dy, x, out: _gelu_grad(flat(dy), flat(x), flat(out))) if alike(site, 0, 1) else None


@exact
def _swiglu(gate: Array, value: Array, out: Array) -> None:
    one = gate.dtype.type(1)
    for i in range(len(gate)):
        out[i] = gate[i] / (one + exp(-gate[i])) * value[i]


def swiglu(site: Site) -> Writer | None:
    return (lambda *arrays: _swiglu(*map(flat, arrays))) if alike(site, 0, 1) else None


@exact
def _swiglu_grad(dy: Array, gate: Array, value: Array, d_gate: Array, d_value: Array) -> None:
    one = gate.dtype.type(1)
    for i in range(len(gate)):
        opening = one / (one + exp(-gate[i]))
        d_gate[i] = dy[i] * value[i] * opening * (one + gate[i] * (one - opening))
        d_value[i] = dy[i] * gate[i] * opening


def swiglu_grad(site: Site) -> Writer | None:
    return (lambda *arrays: _swiglu_grad(*map(flat, arrays))) if alike(site, 0, 1, 2) else None


@kernel
def _softmax(x: Array) -> None:
    for row in range(len(x)):
        normalize(x[row])


def softmax(site: Site, *, axis: int) -> Writer | None:
    def write(x: Array, out: Array) -> None:
        np.copyto(out, x)
        _softmax(rows(out))

    return write if axis == len(site.inputs[0].shape) - 1 else None
