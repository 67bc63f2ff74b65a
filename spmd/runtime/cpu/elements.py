"""The form that each elementwise op has inside a generated loop."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from spmd.mesh.reductions import DType
from spmd.rules.op import Attrs, Function, Op
from spmd.rules.ops.activation import GELU_GATE_CUBIC, GELU_LINEAR, relu
from spmd.rules.ops.elementwise import UFUNCS, astype, copy, identity, where
from spmd.runtime.cpu.llvm.functions import exp, find_loop
from spmd.runtime.cpu.llvm.numbers import Number, select


def gelu_of(x: Number) -> Number:
    return x / (1 + exp(-x * (GELU_LINEAR + GELU_GATE_CUBIC * x * x)))


def relu_of(x: Number) -> Number:
    return select(x <= 0, 0, x)


def _same(x: Number) -> Number:
    return x


# By the kinds of dtype that they serve. Any other ufunc is called through NumPy's own loop.
INLINE: dict[str, dict[np.ufunc, Any]] = {
    "fiub": {
        np.maximum: lambda x, y: select((x > y) | (x != x), x, y),
        np.minimum: lambda x, y: select((x < y) | (x != x), x, y),
        np.less: operator.lt, np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
        np.equal: operator.eq, np.not_equal: operator.ne,
    },
    "fiu": {
        np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.negative: operator.neg,
        np.positive: _same, np.absolute: abs, np.square: lambda x: x * x,
    },
    "f": {
        np.divide: operator.truediv, np.fabs: abs, np.reciprocal: lambda x: 1 / x, np.isnan: lambda x: x != x,
        np.isinf: lambda x: abs(x) == np.inf, np.isfinite: lambda x: abs(x) < np.inf,
        **{x: operator.methodcaller("through", x.__name__) for x in (np.sqrt, np.floor, np.ceil, np.trunc, np.rint)},
    },
    "iub": {
        np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
        np.invert: operator.invert,
    },
    "b": {
        np.add: operator.or_, np.multiply: operator.and_, np.logical_and: operator.and_, np.logical_or: operator.or_,
        np.logical_xor: operator.xor, np.logical_not: operator.invert,
    },
}  # fmt: skip
OTHERS: dict[Op, Function] = {relu: relu_of, where: select, identity: _same, copy: _same}
_UFUNC_OF = {op: ufunc for ufunc, op in UFUNCS.items()}


def element(op: Op, dtypes: Sequence[DType], attrs: Attrs = ()) -> Function | None:
    """A function of `Number`s, a ufunc whose own loop is called, or None."""
    if op is astype:
        return _cast(dtypes[0], dict(attrs)["dtype"])
    if (ufunc := _UFUNC_OF.get(op)) is None:
        return OTHERS.get(op)
    for kinds, forms in INLINE.items() if len({*dtypes}) == 1 else ():
        if dtypes[0].kind in kinds and ufunc in forms:
            return forms[ufunc]
    return ufunc if ufunc.nout == 1 and find_loop(ufunc, tuple(dtypes)) else None


@cache
def _cast(old: DType, new: DType) -> Function | None:
    # What a float past an integer's range becomes is up to NumPy.
    return None if old.kind == "f" and new.kind in "iu" else operator.methodcaller("to", new)
