"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import accumulator
from spmd.rules.op import op
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.reduction import staged_along
from spmd.rules.recorder import Tensor

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
# (1 + tanh(u)) / 2 is the sigmoid of 2u, which has these coefficients.
GELU_LINEAR, GELU_GATE_CUBIC = 2 * GELU_SCALE, 2 * GELU_SCALE * GELU_CUBIC
# Beyond this x squared the gate is exactly 0 or 1. The gradient stops the square there, lest zero meet infinity.
GELU_SATURATED = 1e4


def widened(x: Tensor) -> Tensor:
    """Half precision in float32, for a formula of several ops that should be rounded once."""
    return cast(x, accumulator(x.dtype))


@op("... -> ...", precise=True)
def gelu(x: Array) -> Array:
    """The tanh form, as in GPT-2."""
    return 0.5 * x * (1 + np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x)))


@gelu.gradient
def _(dy: Tensor, x: Tensor) -> Tensor:
    return gelu_grad(dy, x)


@op("..., ... -> ...", linear="dy", precise=True, overwrites=((0, 0),), traceable=True)
def gelu_grad(dy: Array, x: Array) -> Array:
    square = np.minimum(x * x, GELU_SATURATED)
    tanh = np.tanh(GELU_SCALE * (x + GELU_CUBIC * square * x))
    return dy * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * GELU_SCALE * (1 + 3 * GELU_CUBIC * square))


# Formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7, highest power first.
ERF_SCALE, ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)
ERF_SERIES = tuple(2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7))[::-1]


@op("... -> ...", precise=True)
def erf(x: Array) -> Array:
    """NumPy has none. Python's serves float64, and is too slow for the rest."""
    if x.dtype != np.float32:
        return np.vectorize(math.erf, [np.float64])(x)
    size = np.minimum(np.abs(x, dtype=np.float64), 10)
    far = 1 - np.polyval(ERF_TERMS, 1 / (1 + ERF_SCALE * size)) * np.exp(-size * size)
    return np.copysign(np.where(size < 0.5, size * np.polyval(ERF_SERIES, size * size), far), x).astype(np.float32)


erf.gradient(lambda dy, x: widened(dy) * np.exp(-np.square(widened(x))) * (2 / math.sqrt(math.pi)))


@op("... -> ...", precise=True)
def exact_gelu(x: Array) -> Array:
    return x * _normal_share(x)


def _normal_share(x: Tensor) -> Tensor:
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))


@op("..., ... -> ...", linear="dy", precise=True, traceable=True)
def exact_gelu_grad(dy: Array, x: Array) -> Array:
    return dy * (_normal_share(x) + x * np.exp(-0.5 * x * x) / math.sqrt(math.tau))


exact_gelu.gradient(lambda dy, x: exact_gelu_grad(dy, x))


@op("... -> ...", elementwise=True, overwrites=((0, 0),))
def relu(x: Array) -> Array:
    return np.maximum(x, x.dtype.type(0))


relu.gradient(lambda dy, x, *, out: np.where(out <= 0, 0, dy))


@op("... -> ...", precise=True)
def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


sigmoid.gradient(lambda dy, x, *, out: widened(dy) * (wide := widened(out)) * (1 - wide))


@op("... -> ...", precise=True)
def silu(x: Array) -> Array:
    return x * sigmoid.kernel(x)


def silu_slope(x: Tensor, opening: Tensor) -> Tensor:
    """`opening` is the sigmoid of `x`."""
    return opening * (1 + x * (1 - opening))


silu.gradient(lambda dy, x: widened(dy) * silu_slope(wide := widened(x), sigmoid(wide)))


@op("..., ... -> ...", linear="value", precise=True)
def swiglu(gate: Array, value: Array) -> Array:
    return gate * sigmoid.kernel(gate) * value


@swiglu.gradient
def _(dy: Tensor, gate: Tensor, value: Tensor) -> Tensor:
    return swiglu_grad(dy, gate, value)


@op("..., ..., ... -> ..., ...", linear="dy", precise=True, traceable=True)
def swiglu_grad(dy: Array, gate: Array, value: Array) -> tuple[Array, Array]:
    opening = sigmoid(gate)
    return dy * value * silu_slope(gate, opening), dy * (gate * opening)


@op(staged_along, precise=True, example=lambda d: d.along_an_axis())
def softmax(x: Array, *, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


@softmax.gradient
def _(dy: Tensor, x: Tensor, *, out: Tensor, axis: int) -> Tensor:
    if out.dtype != accumulator(out.dtype):
        # Rounded weights do not add up to 1, so an offset of `dy` would not cancel.
        dy, out = widened(dy), widened(out)
        out = out / out.sum(axis, keepdims=True)
    return out * (dy - (dy * out).sum(axis, keepdims=True))


@op(staged_along, precise=True, example=lambda d: d.along_an_axis())
def log_softmax(x: Array, *, axis: int) -> Array:
    # Added to the largest value, as in a log-sum-exp, the logarithm would be lost to rounding.
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@log_softmax.gradient
def _(dy: Tensor, x: Tensor, *, out: Tensor, axis: int) -> Tensor:
    return (dy := widened(dy)) - np.exp(widened(out)) * dy.sum(axis, keepdims=True)
