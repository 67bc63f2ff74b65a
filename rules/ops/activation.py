"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from spmd.mesh.block import Array
from spmd.rules.native.functions import exp
from spmd.rules.native.numbers import Number, select
from spmd.rules.op import op, tuned_in
from spmd.rules.ops.reduction import staged_along
from spmd.rules.value import Tensor

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
# (1 + tanh(u)) / 2 is the sigmoid of 2u, which has these coefficients.
GELU_LINEAR, GELU_GATE_CUBIC = 2 * GELU_SCALE, 2 * GELU_SCALE * GELU_CUBIC


def gelu_of(x: Number) -> Number:
    return x / (1 + exp(-x * (GELU_LINEAR + GELU_GATE_CUBIC * x * x)))


@op("... -> ...", precise=True, tuned=tuned_in("activation", "gelu"))
def gelu(x: Array) -> Array:
    """The tanh form, as in GPT-2."""
    return 0.5 * x * (1 + np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x)))


@gelu.gradient
def _(dy: Tensor, x: Tensor) -> Tensor:
    return gelu_grad(dy, x)


@op("..., ... -> ...", linear="dy", precise=True, tuned=tuned_in("activation", "gelu_grad"), overwrites=((0, 0),))
def gelu_grad(dy: Array, x: Array) -> Array:
    tanh = np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))
    return dy * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x))


def relu_of(x: Number) -> Number:
    return select(x <= 0, 0, x)


@op(
    "... -> ...",
    element=lambda x: relu_of,
    tuned=lambda site: lambda tape, x, out: tape.call(np.maximum, x, x.dtype.type(0), out=out),
    overwrites=((0, 0),),
)
def relu(x: Array) -> Array:
    return np.maximum(x, x.dtype.type(0))


relu.gradient(lambda dy, x, *, out: np.where(out > 0, dy, 0))


@op("... -> ...", precise=True)
def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


sigmoid.gradient(lambda dy, x, *, out: dy * out * (1 - out))


@op("..., ... -> ...", linear="value", precise=True, tuned=tuned_in("activation", "swiglu"))
def swiglu(gate: Array, value: Array) -> Array:
    return gate * sigmoid.kernel(gate) * value


@swiglu.gradient
def _(dy: Tensor, gate: Tensor, value: Tensor) -> Tensor:
    return swiglu_grad(dy, gate, value)


@op("..., ..., ... -> ..., ...", linear="dy", precise=True, tuned=tuned_in("activation", "swiglu_grad"))
def swiglu_grad(dy: Array, gate: Array, value: Array) -> tuple[Array, Array]:
    opening = sigmoid.kernel(gate)
    return dy * value * opening * (1 + gate * (1 - opening)), dy * gate * opening


@op(staged_along, precise=True, tuned=tuned_in("activation", "softmax"), example=lambda d: d.along_an_axis())
def softmax(x: Array, *, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


@softmax.gradient
def _(dy: Tensor, x: Tensor, *, out: Tensor, axis: int) -> Tensor:
    return out * (dy - (dy * out).sum(axis, keepdims=True))
