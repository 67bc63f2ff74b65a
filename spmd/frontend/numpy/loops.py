"""The dims that a NumPy function only loops over. It needs no rule of its own to be split along those."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from spmd.mesh.block import Shape


@dataclass(frozen=True)
class Operand:
    """Stands among a call's arguments for one of the op's operands."""

    number: int


class Loops(NamedTuple):
    """For each dim of each operand, the number of the loop that runs along it, or None.

    `in_result` gives the same for a result with that many dims.
    """

    operands: list[list[int | None]]
    in_result: Callable[[int], list[int | None]]


def _named(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


# They work along `axis` or `axes` of their first array, and keep those dims or drop them.
ALONG_AXES = {
    *_named(np.fft, "fft ifft rfft irfft hfft ihfft"),
    *_named(np, "quantile percentile nanquantile nanpercentile partition argpartition median nanmedian nanargmax"),
    *_named(np, "nanargmin unwrap packbits unpackbits delete apply_along_axis"),
}
# By parameter, how many of its last dims one call works on. The dims before those are broadcast and looped over.
CORE_DIMS: dict[Any, dict[str, int]] = {
    **{x: {"a": 2} for x in _named(np.linalg, "inv det slogdet cholesky eigh eigvalsh svd qr matrix_power")},
    **{x: {"x": 2} for x in _named(np.linalg, "svdvals")},
    **{x: {"x": 0} for x in _named(np, "interp digitize polyval sinc i0 fix isreal iscomplex")},
    np.linalg.solve: {"a": 2, "b": 2},
    np.linalg.pinv: {"a": 2},
    np.cross: {"a": 1, "b": 1},
    np.searchsorted: {"v": 0},
    np.isin: {"element": 0},
    np.angle: {"z": 0},
    np.round: {"a": 0},
    np.isclose: {"a": 0, "b": 0},
    np.nan_to_num: {"x": 0},
}


def loops_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Sequence[Shape]) -> Loops | None:
    """None if it is not known to loop over any dim that has a length."""
    try:
        found = _loops(function, args, kwargs, shapes)
    except (IndexError, TypeError, ValueError):
        # NumPy's own call will say what is wrong.
        return None
    sizes = (
        [size for own, shape in zip(found.operands, shapes) for x, size in zip(own, shape) if x is not None]
        if found
        else []
    )
    return found if max(sizes, default=0) > 1 else None


def _loops(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Sequence[Shape]) -> Loops | None:
    if isinstance(function, np.ufunc):
        inputs = (
            re.findall(r"\((.*?)\)", function.signature.split("->")[0]) if function.signature else [""] * function.nin
        )
        is_plain = "?" not in "".join(inputs) and kwargs.keys() <= {"dtype", "casting"}
        return (
            _broadcast([(x, len(re.findall(r"\w+", core))) for x, core in zip(args, inputs)], shapes)
            if is_plain
            else None
        )
    if isinstance(getattr(function, "__self__", None), np.ufunc) and function.__name__ in ("reduce", "accumulate"):
        return _along(args[0], kwargs.get("axis", 0), 0, shapes) if len(shapes) == len(args) == 1 else None
    if function not in ALONG_AXES and function not in CORE_DIMS:
        return None
    (bound := inspect.signature(function).bind(*args, **kwargs)).apply_defaults()
    given = bound.arguments
    if function in CORE_DIMS:
        is_turned = any(given.get(name) not in (None, -1) for name in ("axis", "axisa", "axisb", "axisc"))
        is_mixed = function is np.linalg.pinv and len(shapes) > 1
        return (
            None
            if is_turned or is_mixed
            else _broadcast([(given[x], n) for x, n in CORE_DIMS[function].items()], shapes)
        )
    x = given["arr"] if function is np.apply_along_axis else next(iter(given.values()))
    shares = given.get("q", 0)
    # Any other array must be the same for every round of the loops.
    if any(len(shape) > 1 for number, shape in enumerate(shapes) if Operand(number) != x):
        return None
    return _along(
        x, given["axis"], len(shapes[shares.number]) if isinstance(shares, Operand) else np.ndim(shares), shapes
    )


def _broadcast(cores: Sequence[tuple[Any, int]], shapes: Sequence[Shape]) -> Loops | None:
    if any(isinstance(x, list | tuple) for x, _ in cores):
        return None
    leading = {x.number: max(len(shapes[x.number]) - core, 0) for x, core in cores if isinstance(x, Operand)}
    count = max(leading.values(), default=0)

    def dims(looped: int, ndim: int) -> list[int | None]:
        return [*range(count - looped, count), *[None] * (ndim - looped)]

    return Loops(
        [dims(leading.get(n, 0), len(shape)) for n, shape in enumerate(shapes)], lambda ndim: dims(count, ndim)
    )


def _along(x: Any, axis: Any, leading: int, shapes: Sequence[Shape]) -> Loops | None:
    """The result has that many `leading` dims of its own."""
    if axis is None or not isinstance(x, Operand):
        return None
    axes = normalize_axis_tuple(axis, len(shapes[x.number]))
    own = [None if dim in axes else dim for dim in range(len(shapes[x.number]))]

    def in_result(ndim: int) -> list[int | None]:
        each = (ndim - leading - len(own)) // len(axes) + 1
        return [*[None] * leading, *(loop for dim in own for loop in ([None] * each if dim is None else [dim]))]

    return Loops([own if n == x.number else [None] * len(shape) for n, shape in enumerate(shapes)], in_result)
