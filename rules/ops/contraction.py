"""Matrix products. Splitting a contracted factor leaves a partial sum."""

from __future__ import annotations

import string

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import FP8, DType, dtype_named, is_fp8
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import op
from spmd.rules.ops.elementwise import cast
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule, spell


def _quantize_example(d: Draw) -> Example:
    return example(d.floats(d.shape()))


@op("... -> ...", dtypes=lambda x: dtype_named(FP8), example=_quantize_example)
def quantize(x: Array) -> Array:
    """To 8-bit floats, for a product. It is there to be priced: a real one would also scale."""
    return x.astype(dtype_named(FP8))


quantize.gradient(lambda dy, x: dy)


def product_dtype(x: DType, *_: DType) -> DType:
    return dtype_named("bfloat16") if is_fp8(x) else x


def for_product(x: Tensor, other: Tensor) -> Tensor:
    """`x` in 8 bits, if the `other` operand is."""
    return quantize(x) if is_fp8(other.dtype) and not is_fp8(x.dtype) else x


def as_operands(x: Tensor, weight: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """Of a product with a result of this dtype."""
    return (for_product(x, weight), weight) if is_fp8(weight.dtype) else (cast(x, dtype), cast(weight, dtype))


def terms_of(equation: str) -> list[str]:
    return equation.replace("->", ",").split(",")


def _einsum_rule(x: Shape, y: Shape, *, equation: str) -> Rule:
    left, right, result = terms_of(equation)
    return Rule(spell([left, right], result), reduced=sorted({*left} - {*result}))


def _einsum_example(d: Draw) -> Example:
    equation = d.choice(("ij,jk->ik", "bij,bkj->kbi", "i,j->ij", "ab,ab->", "sbm,sbn->mn", "ij,ij->i"))
    sizes = {letter: d.size() for letter in sorted({*equation})}
    return example(*(d.floats(tuple(sizes[c] for c in term)) for term in terms_of(equation)[:2]), equation=equation)


@op(_einsum_rule, linear="x, y", dtypes=product_dtype, flops=2, precise=True, example=_einsum_example)
def einsum(x: Array, y: Array, *, equation: str) -> Array:
    """Two operands, in which each letter stands once. A letter that the result lacks is in both."""
    # In C order, since NumPy sums pairwise only along a contiguous dim.
    return np.asarray(np.einsum(equation, x, y, optimize=x.size > 0 and y.size > 0), order="C")


@einsum.gradient
def _einsum_gradient(dy: Tensor, x: Tensor, y: Tensor, *, equation: str) -> tuple[Tensor, Tensor]:
    (left, right, result), dy = terms_of(equation), for_product(dy, x)
    return einsum(dy, y, equation=f"{result},{right}->{left}"), einsum(x, dy, equation=f"{left},{result}->{right}")


def matmul_terms(x: Shape, y: Shape, batch: Shape) -> tuple[list[str], tuple[Shape, ...]]:
    """The einsum that a matmul is, and the operands' shapes without the dims that they broadcast."""
    letters = string.ascii_uppercase[: len(batch)]
    kept = [
        [(c, n) for c, n, full in zip(letters[::-1], shape[-3::-1], batch[::-1]) if n == full][::-1] for shape in (x, y)
    ]
    terms = ["".join(c for c, _ in dims) + core for dims, core in zip(kept, ("mk", "kn"))]
    return [*terms, f"{letters}mn"], tuple((*(n for _, n in dims), *s[-2:]) for dims, s in zip(kept, (x, y)))


def _matmul_rule(x: Shape, y: Shape) -> Rule:
    if min(len(x), len(y)) < 2:
        raise Error(f"The op takes matrices or stacks of them, not shapes {x} and {y}.")
    return Rule("... m k, ... k n -> ... m n", reduced="k")


def _matmul_example(d: Draw) -> Example:
    batch, (m, k, n) = d.shape(0, 2), d.shape(3, 3)
    return example(d.floats((*d.broadcastable(batch), m, k)), d.floats((*d.broadcastable(batch), k, n)))


@op(_matmul_rule, linear="x, y", dtypes=product_dtype, flops=2, precise=True, example=_matmul_example)
def matmul(x: Array, y: Array) -> Array:
    return x @ y


@matmul.gradient
def _(dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    # As an einsum, the sum over a shared operand's batch is part of the product.
    (left, right, result), shapes = matmul_terms(x.shape, y.shape, dy.shape[:-2])
    dx, dw = _einsum_gradient(dy, x.reshape(shapes[0]), y.reshape(shapes[1]), equation=f"{left},{right}->{result}")
    return dx.reshape(x.shape), dw.reshape(y.shape)
