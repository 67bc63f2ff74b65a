"""Matrix and tensor products, as `matmul` and chains of two-operand einsums."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from spmd.frontend.numpy.api.creation import as_dtype
from spmd.frontend.numpy.api.shapes import broadcast, reshaped
from spmd.rules.ops.contraction import einsum, matmul
from spmd.rules.ops.creation import positions
from spmd.rules.recorder import Tensor, implements, lift
from spmd.rules.symbols import is_symbolic, same

LETTERS = string.ascii_letters


def _promoted(operands: Sequence[Any], dtype: Any = None) -> list[Tensor]:
    arrays = [lift(x) for x in operands]
    return [as_dtype(x, np.result_type(*(x.dtype for x in arrays)) if dtype is None else dtype) for x in arrays]


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any) -> Tensor:
    x, y = _promoted([x1, x2])
    if not x.ndim or not y.ndim:
        raise ValueError("matmul: an operand does not have enough dimensions")
    return matmul(x, y) if x.ndim > 1 and y.ndim > 1 else _dot(x, y)


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot_as_array(a: Any, b: Any, axes: Any = 2) -> Tensor:
    (product := _tensordot(a, b, axes)).is_scalar = False
    return product


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = _promoted([a, b])
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = list(LETTERS[: a.ndim]), list(LETTERS[a.ndim : a.ndim + b.ndim])
    for i, j in zip(normalize_axis_tuple(pair[0], a.ndim), normalize_axis_tuple(pair[1], b.ndim), strict=True):
        right[j] = left[i]
    result = [letter for letter in left + right if (letter in left) != (letter in right)]
    return einsum(a, b, equation=f"{''.join(left)},{''.join(right)}->{''.join(result)}")


@implements(np.dot)
def _dot(a: Any, b: Any) -> Tensor:
    a, b = _promoted([a, b])
    return _tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


implements(np.inner)(lambda a, b: _tensordot(a, b, (-1, -1) if lift(a).ndim and lift(b).ndim else 0))
implements(np.outer, np.linalg.outer)(lambda a, b: lift(a).reshape(-1, 1) * lift(b).reshape(1, -1))


def _conjugated(x: Any) -> Tensor:
    return np.conjugate(x) if lift(x).dtype.kind == "c" else lift(x)


implements(np.vdot)(lambda a, b: _dot(_conjugated(a).ravel(), lift(b).ravel()))


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(a: Any, b: Any) -> Tensor:
    if np.shape(a)[-1:] != np.shape(b)[-1:]:
        return NotImplemented
    dtype = np.vecdot.resolve_dtypes((lift(a).dtype, lift(b).dtype, None))[-1]
    return _einsum("...i,...i", _conjugated(a), b, dtype=dtype)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Tensor:
    ndim = max((a := lift(a)).ndim, (b := lift(b)).ndim)
    pairs = [*zip((1,) * (ndim - a.ndim) + a.shape, (1,) * (ndim - b.ndim) + b.shape)]
    outer, inner = ([size for pair in pairs for size in ((pair[0], 1), (1, pair[1]))[side]] for side in (0, 1))
    return (a.reshape(outer) * b.reshape(inner)).reshape([m * n for m, n in pairs]).copy()[()]


@implements(np.linalg.matrix_power)
def _matrix_power(a: Tensor, n: Any) -> Tensor:
    if a.ndim != 2 or a.shape[0] != a.shape[1] or not isinstance(n, int | np.integer) or n < 1:
        return NotImplemented
    return a if n == 1 else _matrix_power(a, n - 1) @ a if n % 2 else _matrix_power(a @ a, n // 2)


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Any]) -> Tensor:
    xs = [lift(x) for x in arrays]
    if len(xs) < 2 or any(x.ndim != 2 for x in xs[1:-1]) or not {xs[0].ndim, xs[-1].ndim} <= {1, 2}:
        return NotImplemented
    while xs[1:]:
        at = min(range(len(xs) - 1), key=lambda n: _size_guess([*xs[n].shape, *xs[n + 1].shape[1:]]))
        xs[at : at + 2] = [_dot(xs[at], xs[at + 1])]
    return xs[0]


def _size_guess(shape: Sequence[int]) -> int:
    return math.prod(1024 if is_symbolic([size]) else size for size in shape)


def _spelled(subscripts: str, ndims: list[int]) -> tuple[list[str], str]:
    """The terms with a letter for each dim of '...', and the result's term also where it is implied."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ndims) or not {*(left + result).replace("...", "")} <= {*LETTERS, ","}:
        raise ValueError(f"einsum: cannot read {subscripts!r} for {len(ndims)} operands")
    counts = [ndim - len(term) + 3 if "..." in term else 0 for term, ndim in zip(terms, ndims)]
    batch = "".join(letter for letter in LETTERS if letter not in subscripts)[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in LETTERS if left.count(letter) == 1))
    terms = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, counts)]
    result = result.replace("...", batch)
    if [*map(len, terms)] != ndims or len({*result}) < len(result) or not {*batch} <= {*result} <= {*"".join(terms)}:
        raise ValueError(f"einsum: {subscripts!r} does not fit operands with {ndims} dimensions")
    return terms, result


def _from_sublists(*given: Any) -> tuple[str, tuple[Any, ...]]:
    """Operands alternate with lists of their dims' numbers, and the result's list may follow."""

    def term(numbers: Sequence[Any]) -> str:
        if not all(x is ... or 0 <= x < len(LETTERS) for x in numbers):
            raise ValueError(f"einsum: a subscript is not within the valid range [0, {len(LETTERS)})")
        return "".join("..." if x is ... else sorted(LETTERS)[x] for x in numbers)

    result = f"->{term(given[-1])}" if len(given) % 2 else ""
    return ",".join(map(term, given[1::2])) + result, given[:-1:2]


@implements(np.einsum)
def _einsum(subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False) -> Tensor:
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists(subscripts, *operands)
    arrays = _promoted(operands, dtype)
    terms, result = _spelled(subscripts, [x.ndim for x in arrays])
    if len(terms) == 1 and sorted(terms[0]) == sorted(result):
        return arrays[0].transpose([terms[0].index(letter) for letter in result])
    if len(terms) == 1 and {*terms[0]} == {*result}:
        return _diagonals(arrays[0], terms[0], result)
    pairs = [pair for term, x in zip(terms, arrays) for pair in zip(term, x.shape)]
    sizes = dict(pairs) | {letter: size for letter, size in pairs if not same(size, 1)}
    pending = [_plain(term, x, sizes) for term, x in zip(terms, arrays)]

    def needed(term: str, *left_out: int) -> str:
        others = result + "".join(t for i, (t, _) in enumerate(pending) if i not in left_out)
        return "".join(dict.fromkeys(letter for letter in term if letter in others))

    def result_size(pair: tuple[int, int]) -> int:
        return _size_guess([sizes[letter] for letter in needed(pending[pair[0]][0] + pending[pair[1]][0], *pair)])

    for index, (term, x) in enumerate(pending):
        if (kept := needed(term, index)) != term:
            pending[index] = kept, x.sum(tuple(d for d, c in enumerate(term) if c not in kept), x.dtype)
    while len(pending) > 1:
        i, j = min(itertools.combinations(range(len(pending)), 2), key=result_size)
        term = needed(pending[i][0] + pending[j][0], i, j) if len(pending) > 2 else result
        (right, y), (left, x) = pending.pop(j), pending.pop(i)
        pending.append((term, einsum(x, y, equation=f"{left},{right}->{term}")))
    ((term, x),) = pending
    x = broadcast(x.transpose([term.index(letter) for letter in result]), tuple(sizes[c] for c in result)).copy("K")
    x.in_c_order = x.ndim < 2
    return x


def _diagonals(x: Tensor, term: str, result: str) -> Tensor:
    """Unlike np.diagonal's, this view can be written to."""
    sizes = dict(zip(term, x.shape))
    if any(size != sizes[letter] for letter, size in zip(term, x.shape)):
        raise ValueError("einsum: the dimensions of a repeated letter in one operand differ")
    shape = tuple(sizes[letter] for letter in result)
    index = tuple(positions(shape, result.index(letter)) for letter in term)

    def write(base: Tensor, new: Tensor) -> Tensor:
        (base := base.copy())[index] = new
        return base

    return x.viewed(lambda base: base[index], write)


def _plain(term: str, x: Tensor, sizes: dict[str, int]) -> tuple[str, Tensor]:
    """The operand with each repeated letter taken as a diagonal, and without the dims that it broadcasts."""
    while twice := next((letter for letter in term if term.count(letter) > 1), None):
        first, last = term.index(twice), term.rindex(twice)
        if x.shape[first] != x.shape[last]:
            raise ValueError(f"einsum: the dimensions of {twice!r} in one operand differ")
        x, term = (
            np.diagonal(x, 0, first, last),
            term[:first] + term[first + 1 : last] + term[last + 1 :] + twice,
        )
    kept = [dim for dim, letter in enumerate(term) if not same(x.shape[dim], 1) or same(sizes[letter], 1)]
    return "".join(term[dim] for dim in kept), reshaped(x, tuple(x.shape[dim] for dim in kept))
