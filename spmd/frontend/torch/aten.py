"""ATen's elementwise ops, reductions, shapes and indexing, as NumPy's functions.

A function takes as many of its op's arguments as it needs. It may also name the op's keywords, `out` for the result's
type, `common` for the dtype in which operands are compared, and `random`.
The graph is functional, so nothing here may write to an operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy import layers as nn
from spmd.frontend.numpy.tracer import current_tracer
from spmd.mesh.reductions import DType, accumulator, is_float
from spmd.rules.op import Function
from spmd.rules.ops.activation import erf, exact_gelu, widened
from spmd.rules.ops.creation import positions
from spmd.rules.ops.elementwise import cast, detach
from spmd.rules.ops.indexing import scatter_along_axis
from spmd.rules.recorder import Tensor
from spmd.rules.value import TensorType, is_number

# By an op's name, or by its name and overload, as in `max.dim`.
ATEN: dict[str, Function] = {}


def aten(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ATEN.update(dict.fromkeys(names.split(), function))
        return function

    return register


def tensor(x: Any, dtype: Any = None) -> Tensor:
    x = x if hasattr(x, "dtype") or dtype is None else np.asarray(x).astype(dtype)
    x = tracer.lift(x) if (tracer := current_tracer()) else np.asarray(x)
    return x if dtype is None else cast(x, dtype)


def promoted(dtype: DType, *operands: Any) -> list[Tensor]:
    """As in PyTorch, a number is not rounded to half precision before it is used."""
    if is_float(dtype) and any(is_number(x) and float(np.asarray(x).astype(dtype)) != x for x in operands):
        return [tensor(x if is_number(x) else tensor(x, dtype), accumulator(dtype)) for x in operands]
    return [tensor(x, dtype) for x in operands]


def _in_result_dtype(function: Function) -> Function:
    return lambda *operands, out: function(*promoted(out.dtype, *operands))


def _as_they_are(function: Function) -> Function:
    return lambda *operands: function(*operands)


def _in_common_dtype(function: Function) -> Function:
    return lambda x, y, *, common: function(tensor(x, common), tensor(y, common))


_SAME_NAME = (
    "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc reciprocal maximum "
    "minimum fmax fmin fmod remainder hypot copysign logaddexp bitwise_and bitwise_or bitwise_xor floor_divide "
    "gcd lcm nextafter"
)
_RENAMED = {
    "neg": np.negative, "mul": np.multiply, "div": np.divide, "bitwise_not": np.invert, "round.default": np.rint,
    "max.other": np.maximum, "min.other": np.minimum, "relu": nn.relu, "sigmoid": nn.sigmoid, "silu": nn.silu,
    "bitwise_left_shift": np.left_shift, "bitwise_right_shift": np.right_shift, "erf": erf,
    **{f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
}  # fmt: skip
ATEN |= {name: _in_result_dtype(x) for name, x in ({x: getattr(np, x) for x in _SAME_NAME.split()} | _RENAMED).items()}
_COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
ATEN |= {name: _in_common_dtype(x) for name, x in _COMPARISONS.items()}
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "signbit", "abs"):
    aten(_name)(_as_they_are(getattr(np, _name)))
aten("rsqrt")(lambda x, *, out: 1 / np.sqrt(widened(tensor(x, out.dtype))))
aten("sign")(lambda x: np.where(x == x, np.sign(x), 0))


@aten("add")
def _add(x: Any, y: Any, alpha: Any = 1, *, out: TensorType) -> Tensor:
    x, y, factor = promoted(out.dtype, x, y, alpha)
    return x + (y if alpha == 1 else y * factor)


@aten("sub")
def _sub(x: Any, y: Any, alpha: Any = 1, *, out: TensorType) -> Tensor:
    x, y, factor = promoted(out.dtype, x, y, alpha)
    return x - (y if alpha == 1 else y * factor)


@aten("div.Tensor_mode div.Scalar_mode")
def _divide(x: Any, y: Any, *, rounding_mode: str | None, out: TensorType) -> Tensor:
    x, y = promoted(out.dtype, x, y)
    if rounding_mode == "trunc":
        return np.trunc(x / y) if is_float(x.dtype) else (x - np.fmod(x, y)) // y
    return x // y if rounding_mode else x / y


@aten("pow")
def _power(x: Any, y: Any, *, out: TensorType) -> Tensor:
    base, exponent = promoted(out.dtype, x, y)
    return np.square(base) if is_number(y) and y == 2 else base**exponent


@aten("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None, *, out: TensorType) -> Tensor:
    """A value that equals a bound passes its whole gradient."""
    x = tensor(x, out.dtype)
    for bound, exceeds in ((low, np.less), (high, np.greater)):
        if bound is not None:
            x = np.where(exceeds(x, bound := tensor(bound, out.dtype)) | (bound != bound), bound, x)
    return x


@aten("hardtanh")
def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    return np.where(x <= low, tensor(low, x.dtype), np.where(x >= high, tensor(high, x.dtype), x))


@aten("leaky_relu")
def _leaky_relu(x: Tensor, slope: float) -> Tensor:
    return np.where(x > 0, x, widened(x) * slope)


@aten("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return scale * np.where((x := widened(x)) > 0, x, alpha * np.expm1(input_scale * np.where(x > 0, 0, x)))


@aten("gelu")
def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu(x) if approximate == "tanh" else exact_gelu(x)


@aten("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Tensor, x: Any, y: Any, *, out: TensorType) -> Tensor:
    return np.where(condition, tensor(x, out.dtype), tensor(y, out.dtype))


@aten("getitem")
def _result(results: Sequence[Tensor | None], number: int) -> Tensor:
    if results[number] is None:
        raise unsupported(f"result {number} of this op")
    return results[number]


aten("constant")(lambda value: value.array)
aten("detach")(_as_they_are(detach))
aten("alias clone _to_copy lift_fresh_copy")(lambda x: x)
aten("view.default _unsafe_view squeeze unsqueeze")(lambda x, *, out: x.reshape(out.shape))
aten("expand")(lambda x, *, out: np.broadcast_to(x, out.shape))
aten("copy")(lambda x, new, *, out: np.broadcast_to(tensor(new, out.dtype), out.shape))
aten("permute")(lambda x, dims: x.transpose(dims))
aten("flip")(lambda x, dims: np.flip(x, tuple(dims)))
aten("repeat")(lambda x, counts: np.tile(x, counts))
aten("diagonal")(lambda x, offset, first, second: np.diagonal(x, offset, first, second))
aten("tril")(lambda x, diagonal: np.tril(x, diagonal))
aten("triu")(lambda x, diagonal: np.triu(x, diagonal))
aten("split_with_sizes")(lambda x, sizes, dim: np.split(x, np.cumsum(sizes)[:-1].tolist(), dim))
aten("empty empty_strided empty_like empty_permuted")(lambda *, out: np.broadcast_to(tensor(0, out.dtype), out.shape))
aten("full full_like fill")(lambda _, value, *, out: np.broadcast_to(tensor(value, out.dtype), out.shape))
aten("scalar_tensor")(lambda value, *, out: tensor(value, out.dtype))


@aten("arange.start_step")
def _arange(start: float, end: float, step: float, *, out: TensorType) -> Tensor:
    return start + step * np.arange(out.shape[0])


@aten("cat")
def _cat(xs: Sequence[Tensor], dim: int, *, out: TensorType) -> Tensor:
    """An empty vector may be joined to anything."""
    return np.concatenate([tensor(x, out.dtype) for x in xs if x.shape != (0,)] or xs, dim)


def _along(x: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % max(x.ndim, 1)), index)


def _with(x: Tensor, index: Any, new: Any, adds: bool = False) -> Tensor:
    x = x.copy()
    if adds:
        np.add.at(x, index, tensor(new, x.dtype))
    else:
        x[index] = tensor(new, x.dtype)
    return x


aten("select")(lambda x, dim, index: x[_along(x, dim, index)])
aten("slice")(lambda x, dim, start, end, step: x[_along(x, dim, slice(start, end, step))])
aten("select_scatter")(lambda x, new, dim, index: _with(x, _along(x, dim, index), new))
aten("slice_scatter")(lambda x, new, dim, start, end, step: _with(x, _along(x, dim, slice(start, end, step)), new))
aten("index_select")(lambda x, dim, index: np.take(x, index.reshape(-1), dim))


def _indices(indices: Sequence[Tensor | None]) -> Any:
    own = tuple(slice(None) if x is None else x for x in indices)
    return own[0] if len(own) == 1 else own


aten("index.Tensor")(lambda x, indices: x[_indices(indices)])


@aten("index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], new: Tensor, adds: bool) -> Tensor:
    *skipped, last = indices
    if last is not None and last.dtype == bool and all(y is None for y in skipped) and new.size == 1:
        mask, new = last.reshape(*last.shape, *[1] * (x.ndim - len(skipped) - last.ndim)), new.reshape(())
        return np.where(mask, x + tensor(new, x.dtype) if adds else tensor(new, x.dtype), x)
    return _with(x, _indices(indices), new, adds)


@aten("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, new: Tensor, *, out: TensorType) -> Tensor:
    mask = np.broadcast_to(mask, out.shape)
    places = np.maximum(np.cumsum(mask.reshape(-1)) - 1, 0).reshape(out.shape)
    return np.where(mask, new.reshape(-1)[places], x) if new.size else np.broadcast_to(x, out.shape)


aten("bucketize.Tensor")(
    lambda x, edges, *, right: (~(x[..., None] < edges if right else x[..., None] <= edges)).sum(-1)
)


@aten("searchsorted")
def _searchsorted(edges: Tensor, x: Any, *, right: bool, side: str | None, sorter: Any, out: TensorType) -> Tensor:
    """By bisection, in each row of the edges if they have several."""
    edges = edges if sorter is None else np.take_along_axis(edges, sorter, -1)
    count, passed = edges.shape[-1], tensor(np.zeros(out.shape, np.int64))
    for bit in reversed(range(count.bit_length())):
        place = np.minimum(tried := passed + 2**bit, count) - 1
        edge = np.take_along_axis(edges, place, -1) if edges.ndim > 1 else edges[place]
        passed = np.where((tried > count) | (x < edge if right or side == "right" else x <= edge), passed, tried)
    return passed


@aten("gather")
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The index may be smaller than `x` along the other dims."""
    used = tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))
    return np.take_along_axis(x[used], index, dim)


def _scattered(x: Tensor, dim: int, index: Tensor, new: Any, adds: bool) -> Tensor:
    is_along = x.ndim and all(index.shape[n] == size for n, size in enumerate(x.shape) if n != dim % x.ndim)
    if is_along and (adds or is_number(new)) and (x.dtype != bool or not adds):
        # The other dims can then be split.
        along = partial(scatter_along_axis, axis=dim % x.ndim, size=x.shape[dim])
        if not adds:
            return np.where(along(np.ones_like(index, np.int32), index) > 0, tensor(new, x.dtype), x)
        new = np.full_like(index, new, x.dtype) if is_number(new) else new[tuple(map(slice, index.shape))]
        return x + along(new, index)
    places: list[Any] = [*np.indices(index.shape, sparse=True)]
    places[dim] = index
    return _with(x, tuple(places), new if is_number(new) else new[tuple(map(slice, index.shape))], adds)


aten("scatter.src scatter.value")(lambda x, dim, index, new: _scattered(x, dim, index, new, False))
aten("scatter_add")(lambda x, dim, index, new: _scattered(x, dim, index, new, True))


@aten("scatter_reduce.two")
def _scatter_reduce(x: Tensor, dim: int, index: Tensor, new: Tensor, how: str, *, include_self: bool) -> Tensor:
    if how not in ("sum", "mean"):
        raise unsupported(f"scatter_reduce with {how}")
    counts = _scattered(np.zeros_like(x, dtype=np.int64), dim, index, 1, True)
    total = _scattered(x if include_self else np.where(counts > 0, np.zeros_like(x), x), dim, index, new, True)
    divisor = np.maximum(counts + include_self, 1)
    return total if how == "sum" else total / cast(divisor, x.dtype) if is_float(x.dtype) else total // divisor


@aten("constant_pad_nd")
def _pad(x: Tensor, widths: Sequence[int], value: float) -> Tensor:
    """The last dim's widths come first, and a negative one cuts."""
    pairs = [*[(0, 0)] * (x.ndim - len(widths) // 2), *reversed([*zip(widths[::2], widths[1::2])])]
    x = x[tuple(slice(max(-a, 0), size - max(-b, 0)) for size, (a, b) in zip(x.shape, pairs))]
    return np.pad(x, np.maximum(pairs, 0).tolist(), constant_values=np.asarray(value).astype(x.dtype))


def _axes(x: Tensor, dims: Any) -> Any:
    """No dims mean all of them."""
    return None if dims is None or dims == [] or not x.ndim else tuple(np.ravel(dims).tolist())


def _reduction(function: Function) -> Function:
    def reduced(x: Tensor, dims: Any = None, *, out: TensorType) -> Tensor:
        return function(tensor(x, out.dtype), _axes(x, dims)).reshape(out.shape)

    return reduced


ATEN |= {name: _reduction(getattr(np, name)) for name in ("sum", "mean", "prod", "amax", "amin", "any", "all")}
ATEN |= {"max.default": ATEN["amax"], "min.default": ATEN["amin"]}
aten("argmax")(lambda x, dim, *, out: np.argmax(x, dim).reshape(out.shape))
aten("argmin")(lambda x, dim, *, out: np.argmin(x, dim).reshape(out.shape))
aten("cumsum")(lambda x, dim, *, out: np.cumsum(widened(tensor(x, out.dtype)), dim))
aten("cumprod")(lambda x, dim, *, out: np.cumprod(widened(tensor(x, out.dtype)), dim))
aten("topk")(lambda x, k, dim, largest: nn.top_k(x, k, dim, largest))
aten("sort.default")(lambda x, dim, descending: nn.top_k(x, x.shape[dim], dim, descending))
aten("sort.stable")(lambda x, *, dim, descending: nn.top_k(x, x.shape[dim], dim, descending))


@aten("var.correction")
def _variance(x: Tensor, dims: Any, *, correction: float | None, out: TensorType) -> Tensor:
    return np.var(widened(x), _axes(x, dims), ddof=1 if correction is None else correction).reshape(out.shape)


@aten("var_mean.correction")
def _variance_and_mean(x: Tensor, dims: Any, *, correction: float | None, out: Sequence[TensorType]) -> list[Tensor]:
    return [_variance(x, dims, correction=correction, out=out[0]), ATEN["mean"](x, dims, out=out[1])]


@aten("linalg_vector_norm")
def _norm(x: Tensor, order: float, dims: Any, *, out: TensorType) -> Tensor:
    """The gradient at zero is zero."""
    sizes, axes = np.abs(widened(tensor(x, out.dtype))), _axes(x, dims)
    if math.isinf(order) or not order:
        return (sizes.max(axes) if order > 0 else sizes.min(axes) if order else (sizes != 0).sum(axes)).reshape(
            out.shape
        )
    total = (sizes**order).sum(axes).reshape(out.shape)
    return np.where(total == 0, 0 if order > 0 else np.inf, np.where(total == 0, 1, total) ** (1 / order))


@aten("_cdist_forward")
def _distances(x: Tensor, y: Tensor, order: float, *, out: TensorType) -> Tensor:
    return _norm(x[..., None, :] - y[..., None, :, :], order, [-1], out=out)


@aten("_pdist_forward")
def _pair_distances(x: Tensor, order: float, *, out: TensorType) -> Tensor:
    first, second = np.triu_indices(len(x), 1)
    return _norm(x[first] - x[second], order, [-1], out=out)


def _extreme(place_of: Function) -> Function:
    def found(x: Tensor, dim: int, *, out: Sequence[TensorType]) -> list[Tensor]:
        places = place_of(x, dim, keepdims=True)
        return [np.take_along_axis(x, places, dim).reshape(out[0].shape), places.reshape(out[1].shape)]

    return found


ATEN |= {"max.dim": _extreme(np.argmax), "min.dim": _extreme(np.argmin)}


def _running_extreme(ufunc: np.ufunc) -> Function:
    def found(x: Tensor, dim: int) -> list[Tensor]:
        """Of equal values, the last counts."""
        values = ufunc.accumulate(x, dim)
        places = np.where((x == values) | (x != x), positions(x.shape, dim % x.ndim), 0)
        return [values, np.maximum.accumulate(places, dim)]

    return found


ATEN |= {"cummax": _running_extreme(np.maximum), "cummin": _running_extreme(np.minimum)}


def unsupported(what: str) -> Error:
    return Error(f"spmd has no rule for {what}. Write that part with other ops, or keep it outside the module.")
