"""NumPy's dtype promotion, in which Python numbers take the dtype of the array that they meet."""

from __future__ import annotations

from typing import Any

import numpy as np

from spmd.mesh.reductions import DType
from spmd.rules.ops.elementwise import cast
from spmd.rules.symbols import Symbolic
from spmd.rules.value import Tensor, Value, lift

_NUMBERS = (int, float, complex)


def kind_of(operand: Any) -> Any:
    """The operand's dtype, or its Python type if it is a Python number."""
    if type(operand) in _NUMBERS:
        return type(operand)
    if isinstance(operand, Symbolic):
        return int
    if isinstance(operand, Value) and operand.weak and operand.dtype != bool:
        return operand.stands_for
    return operand.dtype if hasattr(operand, "dtype") else lift(operand).dtype


def common_dtype(*operands: Any) -> DType:
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in map(kind_of, operands)))


def as_dtype(operand: Any, dtype: Any) -> Tensor:
    if type(operand) in _NUMBERS:
        return lift(np.asarray(operand, dtype))
    return cast(lift(operand), dtype)


def as_float(x: Tensor, dtype: Any = None) -> Tensor:
    """As NumPy's statistics treat their input: integers and booleans become float64."""
    x = lift(x)
    return cast(x, dtype or (np.float64 if x.dtype.kind in "biu" else x.dtype))
