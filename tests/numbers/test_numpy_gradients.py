"""The gradients of NumPy's functions are PyTorch's, at the extremes of every float dtype."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import spmd
from spmd.rules.ops.elementwise import UFUNCS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
TORCH_NAMES = {"fabs": "abs", "power": "pow", "conjugate": "conj", "rint": "round"}
TORCH_NAMES |= {"radians": "deg2rad", "degrees": "rad2deg"}
NOT_IN_TORCH = {"cbrt", "spacing", "heaviside", "floor_divide", "ldexp"}
ELEMENTWISE = [x for x, op in UFUNCS.items() if op.backward and x.nout == 1 and x.__name__ not in NOT_IN_TORCH]


def extremes(dtype):
    limits = ml_dtypes.finfo(dtype)
    top, tiny, step = float(limits.max), float(limits.tiny), float(limits.eps)
    sizes = [0, tiny, tiny**0.5 / 16, 1e-3, 0.5, 1 - step, 1, 1 + step, 2, 3, 20, 100, 4 * top**0.5, top / 20, top]
    return np.array([np.nan, *(sign * size for size in [*map(float, sizes), np.inf] for sign in (1, -1))]).astype(dtype)


def torchs(function, arrays, dy, dtype):
    tensors = [torch.tensor(x.astype(float)).to(getattr(torch, dtype)).requires_grad_() for x in arrays]
    gradients = torch.autograd.grad((function(*tensors) * dy).sum(), tensors, materialize_grads=True)
    return [x.double().numpy() for x in gradients]


def assert_agree(ours, theirs, arrays, dy, dtype, ulps=8, floor=0.0, excused=False):
    """An element may instead match PyTorch in float64, or be 0 if `dy` is, where PyTorch's own formula overflows."""
    limits = ml_dtypes.finfo(dtype)
    bounds = {
        "rtol": ulps * float(limits.eps),
        "atol": float(limits.tiny) + floor * float(limits.eps),
        "equal_nan": True,
    }
    actual = spmd.grad(lambda *xs: (ours(*xs) * np.asarray(dy, dtype)).sum(), range(len(arrays)))(*arrays)
    for got, same, wide in zip(actual, torchs(theirs, arrays, dy, dtype), torchs(theirs, arrays, dy, "float64")):
        assert got.dtype == dtype
        got, wide = got.astype(float), wide.astype(dtype).astype(float)
        wrong = ~(np.isclose(got, same, **bounds) | np.isclose(got, wide, **bounds) | excused | (got == 0) & (dy == 0))
        rows = wrong.reshape(len(wrong), -1).any(1)
        assert not rows.any(), f"at {[x[rows][:4] for x in arrays]}: {got[rows][:4]}, not {same[rows][:4]}"


def test_logaddexp_shares_its_gradient_far_from_zero():
    x, y = np.float32([-1e9, np.inf]), np.float32([-1e9, 0])
    plan = spmd.plan(spmd.grad(lambda x, y: np.logaddexp(x, y).sum(), (0, 1)), x, y, mesh="x=2", layouts={"x": "x"})
    assert [np.asarray(gradient).tolist() for gradient in plan(x, y)] == [[0.5, 1], [0.5, 0]]


@DTYPES
@pytest.mark.parametrize("ufunc", ELEMENTWISE, ids=lambda ufunc: ufunc.__name__)
def test_elementwise_gradients(ufunc, dtype):
    arrays = [x.flatten() for x in np.meshgrid(*[extremes(dtype)] * ufunc.nin)]
    theirs = getattr(torch, TORCH_NAMES.get(ufunc.__name__, ufunc.__name__))
    # PyTorch takes these slopes as differences from 1.
    floor = 2 if ufunc in (np.tanh, np.expm1) else 0
    # Its square of the radius leaves even float64's range.
    radius = np.hypot(*arrays) if ufunc is np.arctan2 and dtype == "float64" else 1
    for dy in (1, 0):
        assert_agree(ufunc, theirs, arrays, dy, dtype, 8, floor, excused=(radius > 0) & (abs(np.log10(radius)) > 154))


def finite_top(x):
    return x.detach().amax(1, keepdim=True).nan_to_num(0, 0, 0)


def norm(order):
    return lambda x: np.linalg.vector_norm(x, axis=1, ord=order), lambda x: torch.linalg.vector_norm(x, order, 1)


REDUCTIONS = {
    "sum": (lambda x: x.sum(1), lambda x: x.sum(1)),
    "mean": (lambda x: x.mean(1), lambda x: x.mean(1)),
    "nansum": (lambda x: np.nansum(x, 1), lambda x: x.nansum(1)),
    "cumsum": (lambda x: x.cumsum(1), lambda x: x.cumsum(1)),
    "max": (lambda x: x.max(1), lambda x: x.amax(1)),
    "min": (lambda x: x.min(1), lambda x: x.amin(1)),
    # Row by row, since one zero changes PyTorch's formula for the whole tensor.
    "prod": (lambda x: x.prod(1), lambda x: torch.stack([row.prod() for row in x])),
    "var": (lambda x: x.var(1), lambda x: x.var(1, correction=0)),
    "std": (lambda x: x.std(1, ddof=1), lambda x: x.std(1)),
    # Shifted, since PyTorch gives each of several large ties the whole gradient.
    "logsumexp": (lambda x: np.logaddexp.reduce(x, 1), lambda x: (x - finite_top(x)).logsumexp(1)),
    **{f"norm{order}": norm(order) for order in (1, 2, 3, 0.5, -1, np.inf, -np.inf)},
}


@DTYPES
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction_gradients(name, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    values = [0, top**-0.5 / 16, 0.125, 1, -3, 100, top**0.25, 4 * top**0.5, -top / 8, np.inf, -np.inf, np.nan]
    rows = np.array([*itertools.combinations_with_replacement(values, 3)]).astype(dtype)
    if name.startswith(("var", "std", "norm")):
        # NumPy takes the powers in the array's dtype, and where they leave its range the value itself is lost.
        power, sizes = 3 if name == "norm3" else 2, abs(rows.astype(float))
        rows = rows[((sizes == 0) | (abs(power * np.log(sizes)) < np.log(top) * 0.9)).all(1)]
    # A rounded exponent moves a power by as many ulps as its logarithm is large.
    assert_agree(*REDUCTIONS[name], [rows], 1, dtype, ulps=np.log(top) if name in ("logsumexp", "norm3") else 8)
