"""Factorisations of tall matrices and transforms along several dims, as steps that each loop over a dim."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from spmd.frontend.numpy.api.creation import as_float
from spmd.rules.recorder import Tensor, implements, lift, recorder
from spmd.rules.symbols import is_symbolic

# A tall matrix is cut into the most of these blocks that leaves each some times as tall as it is wide.
BLOCKS, TALL = (64, 32, 16, 8, 4, 2), 2
_qr_of: Any = np.linalg.qr


def _blocks(rows: int, columns: int) -> int:
    return next((n for n in BLOCKS if (rows - columns) // n >= TALL * columns + n), 0) if columns else 0


def _small(function: Any, *args: Any) -> Any:
    return recorder().call_without_rule(function, args, {}, is_small=True)


@implements(np.linalg.qr)
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    if a.ndim != 2 or is_symbolic(a.shape) or mode not in ("reduced", "r") or not (count := _blocks(*a.shape)):
        return NotImplemented
    (rows, width), a = a.shape, as_float(a)
    height = -(-(rows - width) // count)
    blocks = np.pad(a[width:], ((0, count * height - rows + width), (0, 0))).reshape(count, height, width)
    inner, triangles = (None, _qr_of(blocks, "r")) if mode == "r" else _qr_of(blocks)
    # The first rows go in as they are. They are Householder's pivots, so the signs come out as in one QR of it all.
    found = _small(np.linalg.qr, np.concatenate([a[:width], triangles.reshape(-1, width)]), mode)
    if inner is None:
        return found
    rest = (inner @ found.Q[width:].reshape(count, width, width)).reshape(-1, width)
    return found._replace(Q=np.concatenate([found.Q[:width], rest[: rows - width]]))


def is_tall(a: Any, b: Any) -> bool:
    fits = (
        np.ndim(a) == 2
        and np.ndim(b) in (1, 2)
        and not is_symbolic(np.shape(a))
        and len(a) == len(b)
        and np.size(a) * np.size(b)
    )
    return bool(fits and _blocks(len(a), a.shape[1] + np.size(b) // len(b)))


def reduced_system(a: Any, b: Any, rcond: float | None) -> tuple[Tensor, Tensor, float]:
    """A small system with the solution, the residuals and the singular values of a tall one."""
    width, r = a.shape[1], _qr_of(np.column_stack([a, b]), "r")
    # As in NumPy, whose LAPACK always works in double precision.
    cutoff = np.finfo(np.float64).eps * max(a.shape) if rcond is None else rcond
    return r[:, :width], r[:, width:] if np.ndim(b) > 1 else r[:, width], cutoff


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    return _small(np.linalg.lstsq, *reduced_system(lift(a), lift(b), rcond)) if is_tall(a, b) else NotImplemented


def _several_dims(each: Any, last: Any, default: Any) -> Any:
    def transform(a: Tensor, s: Any = None, axes: Any = default, norm: str | None = None) -> Tensor:
        if (
            (s is not None and (axes is None or len(s) != len(axes) or -1 in s))
            or a.ndim < 2
            or (axes is not None and not len(axes))
        ):
            return NotImplemented
        dims = normalize_axis_tuple(range(a.ndim) if axes is None else axes, a.ndim, allow_duplicate=True)
        steps = [*zip([each] * (len(dims) - 1) + [last], s or [None] * len(dims), dims)]
        for function, size, dim in steps if last is np.fft.irfft else steps[::-1]:
            a = function(a, size, dim, norm)
        return a

    return transform


for _name, _each in (("fft", np.fft.fft), ("rfft", np.fft.fft), ("ifft", np.fft.ifft), ("irfft", np.fft.ifft)):
    for _suffix, _axes in (("n", None), ("2", (-2, -1))):
        implements(getattr(np.fft, _name + _suffix))(_several_dims(_each, getattr(np.fft, _name), _axes))


def _shifting(sign: int) -> Any:
    def shift(x: Tensor, axes: Any = None) -> Tensor:
        dims = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
        return np.roll(x, [sign * (x.shape[dim] // 2) for dim in dims], dims)

    return shift


implements(np.fft.fftshift)(_shifting(1))
implements(np.fft.ifftshift)(_shifting(-1))
