"""Cross-entropy. Over a split vocabulary, ranks exchange a few numbers per token and no logits."""

from __future__ import annotations

from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.mesh.reductions import accumulator
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, op
from spmd.rules.ops.indexing import OutOfBounds
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule


@op(
    Rule("... v, ... -> ...", reduced="v"),
    dtypes=lambda x, shift: accumulator(x),
    precise=True,
)
def sum_exp(x: Array, shift: Array) -> Array:
    # Added one by one in float32, a vocabulary's small terms would vanish beside its largest.
    return np.exp(x - shift[..., None]).sum(-1, np.float64)


@sum_exp.gradient
def _(dy: Tensor, x: Tensor, shift: Tensor, *, out: Tensor) -> tuple[Tensor, Tensor]:
    return dy[..., None] * np.exp(x - shift[..., None]), -dy * out


@op(
    "... -> ...",
    example=lambda d: example(d.ints(d.shape(), 0, 4), count=5),
)
def checked_ids(ids: Array, *, count: int) -> Array:
    """A copy of ids, which must lie in `range(count)`. As an index, a negative one would count from the end."""
    if (outside := ids[(ids < 0) | (ids >= count)]).size:
        raise OutOfBounds(
            f"Id {outside[0]} is out of bounds: ids run from 0 to {count - 1}. "
            "Replace padding with an id in that range, and mask what it gives."
        )
    return ids.copy()


def _labelled(d: Draw) -> Example:
    logits = d.floats(d.shape(2, 3))
    labels = d.ints(logits.shape[:-1], -1, logits.shape[-1] - 1)
    return example(logits, labels, smoothing=d.choice((0.0, 0.1)), ignore_index=-1)


def label_places(labels: Array, ignore_index: int, logits: Any) -> Array:
    """Each label's position in a block of logits, or -1 if it is ignored or on another rank."""
    classes, counted = logits.global_shape[-1], labels != ignore_index
    if (outside := labels[counted & ((labels < 0) | (labels >= classes))]).size:
        raise Error(f"Label {outside[0]} is not one of the {classes} classes. To skip it, pass ignore_index.")
    place, held = logits.locate(-1, labels)
    return np.where(held & counted, place, -1)


@op(
    Rule("... v, ... -> ...", reduced="v"),
    linear="logits",
    dtypes=lambda logits, labels: accumulator(logits),
    example=_labelled,
)
def target_logit(logits: Array, labels: Array, *, smoothing: float, ignore_index: int, at: Site) -> Array:
    """The logits' mean under the smoothed label."""
    place, dtype = label_places(labels, ignore_index, at.inputs[0]), at.output_dtypes[0]
    if not logits.size:
        return np.zeros(labels.shape, dtype)
    picked = np.where(place >= 0, np.take_along_axis(logits, place[..., None], -1)[..., 0].astype(dtype), 0)
    if not smoothing:
        return picked
    return (1 - smoothing) * picked + smoothing / at.inputs[0].global_shape[-1] * logits.sum(-1, dtype)


@op(
    Rule("... v, ... -> ..., ..., ...", staged="v"),
    dtypes=lambda logits, labels: accumulator(logits),
    traceable=True,
    saved=2,
    example=_labelled,
)
def cross_entropy(
    logits: Array, labels: Array, *, smoothing: float = 0.0, ignore_index: int = -100
) -> tuple[Array, ...]:
    """Each token's loss, its largest logit, and its softmax's denominator.

    Rounded into one log-sum-exp, the last two would give probabilities that miss 1 by an ulp of the logits.
    A trained model's backward pass magnifies that error.
    """
    top = logits.max(-1, initial=-np.inf)
    total = sum_exp(logits, top)
    top = top.astype(total.dtype)
    # A mean of the logits as they are would be rounded at their offset, which the loss does not depend on.
    given = logits - top[..., None] if smoothing else logits
    target = target_logit(given, labels, smoothing=smoothing, ignore_index=ignore_index)
    loss = (-target if smoothing else top - target) + np.log(total)
    return np.where(labels != ignore_index, loss, 0), top, total


@cross_entropy.gradient
def _(dy: Tensor, logits: Tensor, labels: Tensor, *, out: Tensor, **attrs: Any) -> tuple[Tensor, None]:
    return cross_entropy_grad(dy[0], logits, labels, *out[1:], **attrs), None


def _grad_example(d: Draw) -> Example:
    (logits, labels), attrs = _labelled(d)
    return example(d.floats(labels.shape), logits, labels, *cross_entropy(logits, labels, **attrs)[1:], **attrs)


@op(
    "..., ... v, ..., ..., ... -> ... v",
    linear="dy",
    dtypes=lambda dy, logits, labels, top, total: logits,
    precise=True,
    overwrites=((0, 1),),
    traceable=True,
    example=_grad_example,
)
def cross_entropy_grad(
    dy: Array,
    logits: Array,
    labels: Array,
    top: Array,
    total: Array,
    *,
    smoothing: float,
    ignore_index: int,
    at: Site,
) -> Array:
    block = at.inputs[1]
    is_label = block.indices(-1) == labels[..., None]
    target = is_label * logits.dtype.type(1 - smoothing) + smoothing / block.global_shape[-1]
    softmax = np.exp(logits - top[..., None]) / total[..., None]
    return np.where(labels != ignore_index, dy, 0)[..., None] * (softmax - target)
