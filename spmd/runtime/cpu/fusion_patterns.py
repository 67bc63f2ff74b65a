"""The fusions that would forbid a split, and so wait until the layouts are chosen.

A reshard between two ops keeps them apart. So an activation follows the reduction of a row-parallel product,
and a bias joins that product only as a partial value, which counts once.
"""

from __future__ import annotations

from typing import Any

from spmd.graph.patterns import pattern
from spmd.mesh.reductions import accumulator, is_float
from spmd.rules.ops.contraction import einsum, terms_of
from spmd.rules.ops.experts import grouped_grad_add
from spmd.rules.ops.gemm import gemm_bias, gemm_bias_activation, linear_grad_add
from spmd.rules.ops.indexing import scatter_add
from spmd.rules.ops.reduction import add_squares
from spmd.rules.ops.window import set_slice
from spmd.rules.value import TensorType

# A result is the op, the names of its operands, and its attributes.
Fused = tuple[Any, list[str], dict[str, Any]]


class Gradient(TensorType):
    """The type of a value that the backward pass makes. The function does not say in what order those are added."""


BIASED = """
    left = transpose(x, axes=x_axes) | x
    right = transpose(y, axes=y_axes) | y
    product = left @ right | einsum(x, y, equation=equation)
    biased = product + bias
    relu = relu(biased) | maximum(biased, 0)
    activated = gelu(biased) | relu
"""


def _transposes(x_axes: Any, y_axes: Any, equation: str | None) -> tuple[bool, bool] | None:
    """`trans_x` and `trans_y`, if the product is a GEMM."""
    if equation is None:
        swaps = (
            axes is None or axes == (*range(len(axes) - 2), len(axes) - 1, len(axes) - 2) for axes in (x_axes, y_axes)
        )
        return (x_axes is not None, y_axes is not None) if all(swaps) else None
    x, y, result = terms_of(equation)
    if len(x) < 2 or x[:-1] != result[:-1] or x[-1] in result or sorted(y) != sorted(x[-1] + result[-1]):
        return None
    return False, y[0] != x[-1]


def _is_gemm(x_axes: Any, y_axes: Any, equation: Any, product: TensorType, bias: TensorType, activated: Any) -> bool:
    fits = bias.shape == product.shape[-1:] and is_float(bias.dtype) and activated in (None, product)
    return fits and _transposes(x_axes, y_axes, equation) is not None


def _epilogue(x_axes: Any, y_axes: Any, equation: Any, activated: Any, relu: Any, keep: bool = False) -> Fused:
    attrs: dict[str, Any] = dict(zip(("trans_x", "trans_y"), _transposes(x_axes, y_axes, equation) or ()))
    if activated is None:
        return gemm_bias, ["x", "y", "bias"], attrs
    return gemm_bias_activation, ["x", "y", "bias"], attrs | {"activation": "relu" if relu else "gelu", "keep": keep}


def _keeping(x_axes: Any, y_axes: Any, equation: Any, activated: Any, relu: Any) -> Fused:
    return _epilogue(x_axes, y_axes, equation, activated, relu, keep=True)


def _plain(x_axes: Any, y_axes: Any, equation: Any, activated: Any, relu: Any) -> Fused:
    return _epilogue(x_axes, y_axes, equation, activated, relu)


# The casts are those of half-precision gradients to their float32 totals.
ACCUMULATED = """
    plain = transpose(x, axes=(1, 0)) @ dy
    turned = transpose(dy, axes=(1, 0)) @ x
    grad = einsum(x, dy, equation=equation) | einsum(dy, x, equation=swapped) | plain | turned
    new_total = total + (grad | astype(grad))
    bias_grad = sum(dy, axis=axis, keepdims=False)
    new_bias_total = bias_total + (bias_grad | astype(bias_grad))
"""


def _is_transposed(equation: str | None, swapped: str | None, turned: Any) -> bool | None:
    """Whether the weight is `[outputs, inputs]`; None if this is no sum over the rows of `x` and `dy`."""
    if (text := equation or swapped) is None:
        return turned is not None
    first, second, result = terms_of(text)
    if len(first) < 2 or first[:-1] != second[:-1] or len(result) != 2 or {*result} != {first[-1], second[-1]}:
        return None
    return (result[0] == first[-1]) != (swapped is None)


def _is_weight_grad(
    equation: Any, swapped: Any, turned: Any, grad: Any, total: Any, dy: Any, axis: Any, bias_total: Any
) -> bool:
    return (
        _is_transposed(equation, swapped, turned) is not None
        and is_float(grad.dtype)
        and len(grad.shape) == 2
        and total in (grad, TensorType(grad.shape, accumulator(grad.dtype)))
        and (bias_total is None or bias_total == TensorType(dy.shape[-1:], total.dtype))
        and (bias_total is None or axis == tuple(range(len(dy.shape) - 1)))
    )


def _grad_add(equation: Any, swapped: Any, turned: Any, bias_total: Any) -> Fused:
    operands = ["total", "x", "dy"] + ["bias_total"] * (bias_total is not None)
    return linear_grad_add, operands, {"transposed": _is_transposed(equation, swapped, turned)}


def _turned_product(equation: str, axes: tuple[int, ...]) -> Fused:
    operands, result = equation.split("->")
    return einsum, ["x", "y"], {"equation": f"{operands}->{''.join(result[axis] for axis in axes)}"}


GROUPED = """
    grad = grouped_outer(x, y)
    total + (grad | astype(grad))
"""
SCATTERED = """
    rows = scatter_sum(updates, index, axis=0)
    total + rows
"""
SQUARED = """
    squares = squared_l2_norm(x)
    total + squares
"""
# What `x[region] += y` leaves: the view's write, and then the assignment.
OVERWRITTEN = "set_slice(set_slice(x, old, region=region), new, region=region)"

# The longer patterns come first.
FUSIONS = (
    pattern(BIASED + "    activated", _is_gemm, name="gemm_epilogue")(_plain),
    pattern(BIASED + "    activated, biased", _is_gemm, name="gemm_epilogue")(_keeping),
    pattern(BIASED + "    biased", _is_gemm, name="gemm_epilogue")(_plain),
    pattern(ACCUMULATED + "    new_total, new_bias_total", _is_weight_grad, name="linear_grad_add")(_grad_add),
    pattern(ACCUMULATED + "    new_total", _is_weight_grad, name="linear_grad_add")(_grad_add),
    pattern(GROUPED, lambda total, grad: total.shape == grad.shape, name="linear_grad_add")(
        lambda: (grouped_grad_add, ["total", "x", "y"], {})
    ),
    pattern("transpose(einsum(x, y, equation=equation), axes=axes)", name="turned_product")(_turned_product),
    pattern(SCATTERED, lambda total, rows: total == rows and isinstance(rows, Gradient), name="scatter_add")(
        lambda: (scatter_add, ["total", "updates", "index"], {})
    ),
    pattern(SQUARED, lambda total, squares: total == squares and is_float(total.dtype), name="add_squares")(
        lambda: (add_squares, ["total", "x"], {})
    ),
    pattern(OVERWRITTEN, name="overwritten")(lambda region: (set_slice, ["x", "new"], {"region": region})),
)
