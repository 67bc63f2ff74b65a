"""Matrix products, written straight into their results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import torch

from spmd.rules.ops import gemm
from spmd.rules.ops.contraction import einsum, matmul, quantize, terms_of
from spmd.runtime.torch.registry import KERNELS, kernel, rows_of


def _alike(out: Any, *operands: Any) -> tuple[Any, ...]:
    """A place for the result, if `out` has the common dtype, and the operands in that dtype."""
    dtype = reduce(torch.promote_types, (x.dtype for x in operands), out.dtype)
    return out if out.dtype == dtype else None, *(x.to(dtype) for x in operands)


@lru_cache(maxsize=1 << 10)
def _as_product(equation: str) -> tuple[bool, list[str], list[str]] | None:
    """Whether the operands change places, and the letters of each as a stack of matrices."""
    left, right, result = terms_of(equation)
    summed, stack = "".join(c for c in left if c not in result), "".join(c for c in result if c in left and c in right)
    for is_swapped, (first, second) in enumerate(((left, right), (right, left))):
        rows, columns = ("".join(c for c in result if c not in other) for other in (second, first))
        if stack + rows + columns == result:
            return bool(is_swapped), [stack, rows, summed], [stack, summed, columns]
    return None


def _stacked(x: Any, term: str, groups: Sequence[str]) -> Any:
    sizes = dict(zip(term, x.shape))
    shape = [math.prod(sizes[letter] for letter in own) for own in groups]
    return x.permute([*map(term.index, "".join(groups))]).reshape(shape)


@kernel(einsum)
def _einsum(x: Any, y: Any, *, equation: str, out: Any) -> Any:
    place, x, y = _alike(out, x, y)
    if place is None or not (form := _as_product(equation)):
        return torch.einsum(equation, x, y)
    operands = [*zip((x, y), terms_of(equation))][:: -1 if form[0] else 1]
    x, y = (_stacked(*operand, groups) for operand, groups in zip(operands, form[1:]))
    place = out.view(len(x), x.shape[1], y.shape[2])
    torch.mm(x[0], y[0], out=place[0]) if len(x) == 1 else torch.bmm(x, y, out=place)
    return out


kernel(quantize)(lambda x: x.to(torch.float8_e4m3fn))


@kernel(matmul)
def _matmul(x: Any, y: Any, *, out: Any) -> Any:
    place, x, y = _alike(out, x, y)
    return torch.matmul(x, y, out=place)


@kernel(gemm.gemm_bias)
def _biased(x: Any, y: Any, bias: Any, *, trans_x: bool, trans_y: bool, out: Any) -> Any:
    place, x, y, bias = _alike(out, x.mT if trans_x else x, y.mT if trans_y else y, bias)
    if y.ndim > 2 or place is None:
        return torch.matmul(x, y, out=place).add_(bias)
    torch.addmm(bias, rows_of(x), y, out=rows_of(out))
    return out


@kernel(gemm.gemm_bias_activation)
def _activated(*operands: Any, activation: str, trans_x: bool, trans_y: bool, keep: bool, out: Any) -> Any:
    biased = _biased(*operands, trans_x=trans_x, trans_y=trans_y, out=out[1] if keep else out)
    return *KERNELS[gemm.ACTIVATIONS[activation].kernel].bound({})([biased], [None]), biased


@kernel(gemm.linear_grad_add)
def _grad_added(total: Any, x: Any, dy: Any, *bias_total: Any, transposed: bool, out: Any) -> Any:
    first, second = (rows_of(dy).T, rows_of(x)) if transposed else (rows_of(x).T, rows_of(dy))
    place = out[0] if bias_total else out
    if total.dtype == x.dtype == dy.dtype == place.dtype:
        torch.addmm(total, first, second, out=place)
    else:
        dtype = torch.promote_types(x.dtype, dy.dtype)
        torch.add(total, first.to(dtype) @ second.to(dtype), out=place)
    return place, *(bias + rows_of(dy).sum(0, dtype=bias.dtype) for bias in bias_total)
