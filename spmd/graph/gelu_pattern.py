"""GELU's tanh form, written out by hand, becomes the op, which a GEMM's epilogue can then take."""

from __future__ import annotations

from spmd.graph.patterns import pattern
from spmd.mesh.reductions import is_float
from spmd.rules.ops import activation
from spmd.rules.ops.activation import GELU_CUBIC, GELU_SCALE
from spmd.rules.ops.elementwise import cast
from spmd.rules.value import Tensor


# A NumPy scalar such as np.sqrt(2 / np.pi) widens float32, hence the casts.
@pattern(
    f"""
    cube = x**3 | x * x * x | x**2 * x
    sum = x + ({GELU_CUBIC} * cube | {GELU_CUBIC} * x * x * x)
    gate = 1 + tanh({GELU_SCALE} * (sum | astype(sum)))
    half = 0.5 * x | x / 2
    wide = x | astype(x)
    (half | astype(half)) * gate | wide * (0.5 * gate) | wide * gate * 0.5 | wide * gate / 2
""",
    where=lambda x, gate: is_float(x.dtype) and x.dtype.itemsize <= gate.dtype.itemsize,
)
def gelu(x: Tensor, gate: Tensor) -> Tensor:
    return cast(activation.gelu(x), gate.dtype)
