"""The kinds of partial value, and how their parts combine."""

from __future__ import annotations

from typing import Any

import numpy as np

DType = np.dtype[Any]

FP8 = "float8_e4m3fn"
REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def dtype_named(name: Any) -> DType:
    if isinstance(name, str) and name in ("bfloat16", FP8):
        # Importing it teaches NumPy the name.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def is_fp8(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.name == FP8


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def accumulator(dtype: DType) -> DType:
    """Half precision is combined in float32 and rounded once."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize == 2 else dtype


def identity(reduction: str, dtype: DType) -> Any:
    """The reduction of no elements."""
    if reduction in ("sum", "prod"):
        return dtype.type(reduction == "prod")
    if dtype.kind == "b":
        return np.bool_(reduction == "min")
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    end = low if reduction == "max" else high
    return dtype.type(complex(end, end) if dtype.kind == "c" else end)


def neutral(reduction: str, dtype: DType) -> Any:
    """The part that changes no bit of another. Adding +0 would turn -0 into +0."""
    if reduction == "sum" and is_inexact(dtype):
        return dtype.type(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0)
    return identity(reduction, dtype)
