"""The functions of `spmd.nn`: they check and promote their operands, then call or compose ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from spmd.errors import Error
from spmd.frontend.numpy.api.shapes import as_shape
from spmd.frontend.numpy.tracer import current_tracer
from spmd.graph.ir import Mark, marked
from spmd.mesh.notation import LayoutSpec
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import DType, accumulator, dtype_named, is_float
from spmd.rules import ops
from spmd.rules.op import Op, freeze
from spmd.rules.ops.activation import widened
from spmd.rules.ops.creation import arange
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.normalization import exact_mean, normalized
from spmd.rules.ops.window import Sliding, unfold
from spmd.rules.recorder import RECORDER, Tensor

IGNORED = -100


def _tensor(x: Any) -> Tensor:
    return current.lift(x) if (current := RECORDER.get()) else np.asarray(x)


def _inexact(*operands: Any) -> list[Tensor]:
    """The operands in their common floating or complex dtype."""
    tensors = [_tensor(x) for x in operands]
    dtype = np.result_type(*(x.dtype for x in tensors))
    return [cast(x, np.float64 if dtype.kind in "biu" else dtype) for x in tensors]


def _real(x: Any) -> Tensor:
    if (x := _tensor(x)).dtype.kind not in "biu" and not is_float(x.dtype):
        raise Error(f"This function is defined for real numbers, not for {x.dtype}. Pass floats.")
    return x


def _floats(*operands: Any) -> list[Tensor]:
    return _inexact(*map(_real, operands))


def _integers(x: Any, what: str) -> Tensor:
    if (x := _tensor(x)).dtype.kind not in "iu":
        raise Error(f"{what} must be integers, not {x.dtype}. Convert them with astype(int).")
    return x


class Rounds:
    """A loop in whose rounds a `Random` from outside it draws each round's share of the whole batch's numbers."""

    def __init__(self, count: int) -> None:
        self.count, self.index = count, np.zeros(1, np.uint64)
        # How often each `Random` had been called before the loop. Every round goes on from there.
        self.calls_before: dict[Random, int] = {}

    @contextmanager
    def round(self, index: Tensor) -> Iterator[None]:
        self.index = cast(index, np.uint64).reshape(1)
        for random, calls in self.calls_before.items():
            random.calls = calls
        token = _OPEN_LOOPS.set((*_OPEN_LOOPS.get(), self))
        try:
            yield
        finally:
            _OPEN_LOOPS.reset(token)


_OPEN_LOOPS: ContextVar[tuple[Rounds, ...]] = ContextVar("open loops", default=())


class Random:
    """Random numbers that depend on the seed, the step and the order of the calls, and never on a layout.

    Inside a planned function, pass `step` as an argument (a NumPy integer) to get new numbers on each call.
    Made outside the function of `accumulate`, it gives each micro-batch its rows of the whole batch's numbers.
    Likewise, each round of a `scan` gets numbers of its own.
    """

    def __init__(self, seed: Any, step: Any = 0) -> None:
        self._seed = np.stack([cast(_integers(x, "A seed and a step").reshape(()), np.uint64) for x in (seed, step)])
        self.calls, self._loops = 0, _OPEN_LOOPS.get()

    def _next(self) -> tuple[Tensor, int]:
        """The seed operand and the key of one draw."""
        index = None
        for loop in _OPEN_LOOPS.get():
            if loop not in self._loops:
                loop.calls_before.setdefault(self, self.calls)
                index = loop.index if index is None else index * loop.count + loop.index
        self.calls += 1
        return self._seed if index is None else np.concatenate([self._seed, index]), self.calls

    def _draw(self, op: Op, shape: Any, dtype: Any) -> Tensor:
        if not is_float(dtype := dtype_named(dtype)):
            raise Error(f"Random numbers are floats, not {dtype}. Draw floats, then scale and convert them.")
        seed, key = self._next()
        return op(seed, shape=as_shape(shape), key=key, dtype=dtype)

    def uniform(self, shape: Any, dtype: Any = np.float32) -> Tensor:
        return self._draw(ops.random.random_uniform, shape, dtype)

    def normal(self, shape: Any, dtype: Any = np.float32) -> Tensor:
        return self._draw(ops.random.random_normal, shape, dtype)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not _is_on(rate):
            return x
        seed, key = self._next()
        return ops.random.dropout(*_inexact(x), seed, rate=rate, key=key)


def dropout_with_mask(x: Tensor, rate: float, random: Random) -> Tensor:
    """What `random.dropout` gives, with a mask of bytes kept for the gradient."""
    if not _is_on(rate):
        return x
    seed, key = random._next()
    return ops.random.dropout_with_mask(x, seed, rate=rate, key=key)[0]


def _is_on(rate: float) -> bool:
    if not 0 <= rate < 1:
        raise Error(f"A dropout rate of {rate} is out of range. Give at least 0 and less than 1.")
    return rate > 0


def relu(x: Tensor) -> Tensor:
    """Its gradient at zero is zero."""
    return ops.activation.relu(_real(x))


def gelu(x: Tensor) -> Tensor:
    """The tanh form."""
    return ops.activation.gelu(*_floats(x))


def sigmoid(x: Tensor) -> Tensor:
    return ops.activation.sigmoid(*_floats(x))


def silu(x: Tensor) -> Tensor:
    return ops.activation.silu(*_floats(x))


def swiglu(gate: Tensor, value: Tensor | None = None) -> Tensor:
    """`silu(gate) * value`. One operand holds both, as the halves of its last dim."""
    if value is None:
        gate, value = np.split(gate, 2, -1)
    return ops.activation.swiglu(*_floats(gate, value))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return ops.activation.softmax(*_floats(x), axis=normalize_axis_index(axis, np.ndim(x)))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return ops.activation.log_softmax(*_floats(x), axis=normalize_axis_index(axis, np.ndim(x)))


def squared_l2_norm(x: Tensor) -> Tensor:
    """The sum of all squares, as shape [1]."""
    return ops.reduction.squared_l2_norm(*_floats(x))


def layer_norm(x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Over the last dim."""
    (x,) = _floats(x)
    scale = np.ones_like(x, shape=x.shape[-1:]) if scale is None else scale
    bias = np.zeros_like(x, shape=x.shape[-1:]) if bias is None else bias
    return ops.normalization.layer_norm(*_floats(x, scale, bias), eps=eps)[0]


def rms_norm(x: Tensor, scale: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Over the last dim."""
    (x,) = _floats(x)
    scale = np.ones_like(x, shape=x.shape[-1:]) if scale is None else scale
    return ops.normalization.rms_norm(*_floats(x, scale), eps=eps)[0]


def group_norm(
    x: Tensor, groups: int, scale: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`x` is `[batch, channels, ...]`; `scale` and `bias` have one entry per channel."""
    x, *given = _floats(x, *(each for each in (scale, bias) if each is not None))
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups != 0:
        raise Error(f"Cannot cut the channels of shape {x.shape} into {groups} groups. Pick a divisor of dim 1.")
    if misfits := [each.shape for each in given if each.size != x.shape[1]]:
        raise Error(f"A scale or bias of shape {misfits[0]} does not fit {x.shape[1]} channels. Give one for each.")
    grouped = widened(x).reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    within, per_channel = tuple(range(2, grouped.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
    y = normalized(grouped - exact_mean(grouped, within), within, eps)[0].reshape(x.shape)
    y = y if scale is None else y * widened(given[0]).reshape(per_channel)
    return cast(y if bias is None else y + widened(given[-1]).reshape(per_channel), x.dtype)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`. An id outside the table is refused."""
    return ops.indexing.gather(table, ops.loss.checked_ids(_integers(ids, "Token ids"), count=np.shape(table)[0]))


def one_hot(ids: Tensor, classes: int, dtype: Any = np.float32) -> Tensor:
    """An id outside the classes is refused."""
    ids = ops.loss.checked_ids(_integers(ids, "Class ids"), count=classes)
    return cast(ids[..., None] == arange(count=classes), dtype_named(dtype))


def top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` best values in order, and their indices. Of equal values the first comes first. NaN is largest."""
    axis = normalize_axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise Error(f"Cannot take the top {k} of {x.shape[axis]} values. Give k from 0 to {x.shape[axis]}.")
    # NumPy does not sort bfloat16 that holds a NaN.
    order = ops.indexing.argsort(widened(_real(x)), axis=axis, descending=largest)
    indices = order[(*[slice(None)] * axis, slice(k))]
    return np.take_along_axis(x, indices, axis), indices


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
) -> Tensor:
    """The mean loss over the labels that are not `ignore_index`, or 0 if there are none.

    With `reduction` "sum" it is their sum, and with "none" each token's loss.
    """
    if reduction not in ("mean", "sum", "none"):
        raise Error(f"{reduction!r} is no reduction of a loss. Give 'mean', 'sum' or 'none'.")
    labels = _integers(labels, "Labels")
    if labels.shape != np.shape(logits)[:-1]:
        raise Error(f"Labels of shape {labels.shape} do not fit logits of {np.shape(logits)}. Give one per row.")
    if not 0 <= label_smoothing <= 1:
        raise Error(f"A label smoothing of {label_smoothing} is out of range. Give 0 to 1.")
    losses, *_ = ops.loss.cross_entropy(*_floats(logits), labels, smoothing=label_smoothing, ignore_index=ignore_index)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    return losses.sum() / np.maximum((labels != ignore_index).sum(dtype=losses.dtype), 1)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    random: Random | None = None,
) -> Tensor:
    """Scaled dot-product attention on `[batch, seq, heads, dim]`. `k` and `v` may have fewer heads.

    `mask` broadcasts to `[batch, heads, seq, keys]`. It is added to the scores, or, if boolean, True where
    a query may look. A query that may look nowhere gives zero. Under `causal` the last query sees all the keys.
    """
    q, k, v = _floats(q, k, v)
    if any(x.ndim != 4 for x in (q, k, v)):
        raise Error(f"Attention takes [batch, seq, heads, dim], not {q.shape}, {k.shape} and {v.shape}. Reshape them.")
    masks = [] if mask is None else [_attention_mask(_tensor(mask), q.dtype)]
    seed, key = np.zeros(2, np.uint64), 0
    if _is_on(dropout):
        if random is None:
            raise Error("Dropout needs random numbers. Pass random=spmd.nn.Random(seed, step).")
        seed, key = random._next()
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else float(scale)
    options = {"causal": causal, "scale": scale, "safe": True, "rate": dropout, "key": key}
    return ops.attention.attention(q, k, v, seed, *masks, **options)[0]


def _attention_mask(mask: Tensor, dtype: DType) -> Tensor:
    if mask.dtype != bool and not is_float(mask.dtype):
        raise Error(
            f"An attention mask of {mask.dtype} could say where to look or what to add, so give booleans or floats. "
            "For a tokenizer's [batch, keys] mask, pass mask.astype(bool)[:, None, None, :]."
        )
    if mask.ndim > 4:
        raise Error(f"A mask of shape {mask.shape} does not broadcast to [batch, heads, seq, keys]. Reshape it.")
    # The scores of half precision are float32. In float16, -1e9 would be -inf.
    mask = mask if mask.dtype in (bool, dtype) else cast(mask, accumulator(dtype))
    return mask.reshape((1,) * (4 - mask.ndim) + mask.shape)


def rotary(x: Tensor, positions: Tensor | None = None, *, base: float = 10000.0, interleaved: bool = False) -> Tensor:
    """Rotary position embedding of `[batch, seq, heads, dim]`. `positions` is `[seq]` or `[batch, seq]`.

    Element i is paired with i + dim/2, as in Llama, or with its neighbour if `interleaved`.
    """
    (x,) = _inexact(x)
    if x.ndim != 4 or x.shape[-1] % 2:
        raise Error(f"rotary takes [batch, seq, heads, dim] with an even dim, not shape {x.shape}. Reshape it.")
    if not base > 0:
        raise Error(f"A rotary base of {base} is out of range. Give a positive one.")
    half = x.shape[-1] // 2
    if positions is None and not interleaved:
        return ops.attention.rotary(x, frequencies=tuple(base ** (i / -half) for i in range(half)))
    positions = arange(count=x.shape[1]) if positions is None else _real(positions)
    if positions.shape not in (x.shape[1:2], (1, x.shape[1]), x.shape[:2]):
        raise Error(f"Positions of shape {positions.shape} do not fit {x.shape}. Give [seq] or [batch, seq].")
    angles = positions[..., None, None] * base ** (arange(count=half) / -half)
    cos, sin = (cast(table, accumulator(x.dtype)) for table in (np.cos(angles), np.sin(angles)))
    return cast(rotate(widened(x), cos, sin, interleaved), x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns each pair of the last dim by the angle whose cosine and sine are given."""
    half, axis = x.shape[-1] // 2, -1 if interleaved else -2
    first, second = np.unstack(x.reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half))), axis=axis)
    return np.stack([first * cos - second * sin, second * cos + first * sin], axis).reshape(x.shape)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`x` is `[batch, channels, height, width]` and `weight` is `[filters, channels / groups, height, width]`."""
    operands = _inexact(x, weight) if bias is None else _inexact(x, weight, bias)
    # A sum over the taps or with the bias may fit half precision where its terms do not.
    x, weight, *biases = map(widened, operands)
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise Error(f"conv2d cannot apply filters {weight.shape} in {groups} group(s) to shape {x.shape}.")
    if biases and biases[0].size not in (weight.shape[0], 1):
        raise Error(f"A bias of shape {biases[0].shape} does not fit {weight.shape[0]} filters. Give one for each.")
    for axis in (2, 3):
        step, pad, gap = (operator.index(np.broadcast_to(n, 2)[axis - 2]) for n in (stride, padding, dilation))
        reach = x.shape[axis] + 2 * pad - gap * (weight.shape[axis] - 1)
        if min(step, gap, pad + 1) < 1 or reach < 1:
            raise Error("conv2d needs a positive stride and dilation, and filters that fit the padded input.")
        x = unfold(x, sliding=Sliding(axis, (reach - 1) // step + 1, weight.shape[axis], -pad, step, gap))
    x = x.reshape(x.shape[0], groups, weight.shape[1], *x.shape[2:])
    filters = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    y = ops.contraction.einsum(x, filters, equation="bgchwij,gfcij->bgfhw")
    y = y.reshape(y.shape[0], weight.shape[0], *y.shape[3:])
    return cast(y + biases[0].reshape(biases[0].size, 1, 1) if biases else y, operands[0].dtype)


def _place(x: Tensor, mark: Mark) -> Tensor:
    if (tracer := current_tracer()) is None:
        return x
    x = tracer.lift(x)
    view = x.viewed(lambda base: marked(base, mark=mark), lambda base, new: new)
    view.in_c_order, view.is_scalar = x.in_c_order, x.is_scalar
    if mark.name:
        tracer.labels[tracer.lift(view).variable] = mark.name
    return view


def constrain(x: Tensor, layout: LayoutSpec, mesh: ProcessMesh | None = None) -> Tensor:
    """Gives `x` this layout here, on the plan's mesh or on a `mesh` of some of its ranks.

    Outside a planned function it returns `x`.
    """
    return _place(x, Mark(freeze({"": layout})[0][1], mesh))


def as_weight(x: Tensor, layout: str) -> Tensor:
    """Gives a parameter the layout in which ops use it, however it is stored."""
    return _place(x, Mark(layout, weight=True))


def named(x: Tensor, name: str, weight: bool = False) -> Tensor:
    """Lets `layouts` give `x` a layout here, under `name`."""
    return _place(x, Mark(name=name, weight=weight))
