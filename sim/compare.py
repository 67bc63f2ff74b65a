"""What it means for a sharded result to match the single-process one."""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, is_float

# The largest difference allowed, as a fraction of the expected result's largest magnitude.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def tolerance(dtype: DType, precision: DType | None = None) -> float:
    """For a result of `dtype` that was computed in `precision`, if that is coarser."""
    if precision is not None and tolerance(dtype):
        return max(tolerance(dtype), tolerance(precision))
    dtype = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    return TOLERANCES.get(dtype.name, TOLERANCES["float64"]) if is_float(dtype) else 0.0


def relative_error(actual: Array, expected: Array, floor: float = 0.0) -> float:
    """The largest difference over the largest magnitude, or over `floor` if that is more.

    It is infinite if the shapes or dtypes differ, if integers do, or if NaNs and infinities do not agree.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if not tolerance(expected.dtype):
        return 0.0 if np.array_equal(actual, expected) else np.inf
    actual, expected = (x.astype(np.result_type(x.dtype, np.float32), copy=False) for x in (actual, expected))
    if not (finite := np.isfinite(expected)).all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return np.inf
        actual, expected = actual[finite], expected[finite]
    difference = float(np.abs(actual - expected).max(initial=0))
    scale = max(float(np.abs(expected).max(initial=0)), floor)
    return 0.0 if difference == 0 else difference / scale if scale and np.isfinite(difference) else np.inf


def mismatch(name: str, actual: Array, expected: Array, floor: float = 0.0, precision: DType | None = None) -> str:
    """How `actual` fails to match, or nothing if it matches. `precision` is what it was computed in."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return (
            f"{name} is {actual.dtype}{list(actual.shape)}, but {expected.dtype}{list(expected.shape)} in one process"
        )
    if (error := relative_error(actual, expected, floor)) <= (allowed := tolerance(expected.dtype, precision)):
        return ""
    with np.errstate(invalid="ignore"):
        agree = (actual == expected) | ((actual != actual) & (expected != expected))
        apart = np.where(agree, -1, np.abs(actual.astype(complex) - expected.astype(complex)))
    worst = tuple(map(int, np.unravel_index(apart.argmax(), apart.shape)))
    extent = f" ({error:.1e} of its largest magnitude; {allowed:.0e} is allowed)" if np.isfinite(error) else ""
    return f"{name}{list(worst) if worst else ''} is {actual[worst]}, but {expected[worst]} in one process{extent}"
