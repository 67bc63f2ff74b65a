"""Mixtures of experts. A routed tensor is `[tokens, experts, ...]`, of which only the chosen pairs are held.

It has ordinary layouts, so the all-to-all is the reshard from split tokens to split experts. The kernels here write
it out in full; `spmd/runtime/routed.py` runs a plan on the chosen rows alone.
"""

from __future__ import annotations

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import op
from spmd.rules.ops.activation import swiglu, swiglu_grad
from spmd.rules.ops.contraction import for_product, product_dtype
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule


def _routing_example(d: Draw, is_per_expert: bool, **attrs: object) -> Example:
    tokens, experts, width = d.shape(3, 3)
    x = d.floats((tokens, experts, width) if is_per_expert else (tokens, width))
    return example(x, d.floats((tokens, experts)) > 0, density=1.0, **attrs)


def _dispatch_rule(x: Shape, chosen: Shape) -> Rule:
    return Rule(f"t {'e ' * (len(x) > 2)}h, t e -> t e h")


@op(
    _dispatch_rule,
    linear="x",
    density=lambda *, density: density,
    example=lambda d: _routing_example(d, d.choice((False, True))),
)
def dispatch(x: Array, chosen: Array, *, density: float) -> Array:
    """A token's row for each expert that it has chosen, and zeros elsewhere. `density` is the share that is chosen."""
    return np.where(chosen[..., None], x if x.ndim > 2 else x[:, None], np.zeros((), x.dtype))


def _combine_rule(routed: Shape, chosen: Shape, *, summed: bool) -> Rule:
    return Rule("t e h, t e -> t h", reduced="e") if summed else Rule("t e h, t e -> t e h")


@op(
    _combine_rule,
    linear="routed",
    precise=True,
    density=lambda: 1.0,
    example=lambda d: _routing_example(d, True, summed=d.choice((False, True))),
)
def combine(routed: Array, chosen: Array, *, density: float, summed: bool = True) -> Array:
    """The transpose of `dispatch`: for each token, the sum of its chosen experts' rows."""
    rows = np.where(chosen[..., None], routed, 0)
    return rows.sum(1) if summed else rows


dispatch.gradient(lambda dy, x, chosen, *, density: (combine(dy, chosen, density=density, summed=x.ndim == 2), None))
combine.gradient(lambda dy, routed, chosen, *, density: (dispatch(dy, chosen, density=density), None))


def _grouped_example(d: Draw) -> Example:
    (tokens, experts), (k, n), transposed = d.shape(2, 2), d.shape(2, 2), d.choice((False, True))
    w = d.floats((experts, n, k) if transposed else (experts, k, n))
    return example(d.floats((tokens, experts, k)), w, transposed=transposed)


@op(
    lambda x, w, *, transposed: Rule(f"t e k, e {'n k' if transposed else 'k n'} -> t e n", reduced="k"),
    linear="x, w",
    dtypes=product_dtype,
    flops=2,
    precise=True,
    example=_grouped_example,
)
def grouped_matmul(x: Array, w: Array, *, transposed: bool = False) -> Array:
    """Each expert's rows times its own matrix."""
    return (x.swapaxes(0, 1) @ (w.mT if transposed else w)).swapaxes(0, 1)


@grouped_matmul.gradient
def _(dy: Tensor, x: Tensor, w: Tensor, *, transposed: bool) -> tuple[Tensor, Tensor]:
    dy = for_product(dy, x)
    return grouped_matmul(dy, w, transposed=not transposed), grouped_outer(*((dy, x) if transposed else (x, dy)))


def _outer_example(d: Draw, with_total: bool = False) -> Example:
    (tokens, experts), (m, n) = d.shape(2, 2), d.shape(2, 2)
    return example(*map(d.floats, [(experts, m, n)] * with_total + [(tokens, experts, m), (tokens, experts, n)]))


@op(
    Rule("t e m, t e n -> e m n", reduced="t"),
    linear="x, y",
    dtypes=product_dtype,
    flops=2,
    precise=True,
    example=_outer_example,
)
def grouped_outer(x: Array, y: Array) -> Array:
    """For each expert, the sum of its rows' outer products: the gradient of its matrix."""
    return x.transpose(1, 2, 0) @ y.swapaxes(0, 1)


grouped_outer.gradient(lambda dy, x, y: (grouped_matmul(y, dy, transposed=True), grouped_matmul(x, dy)))


@op(
    Rule("e m n, t e m, t e n -> e m n", reduced="t"),
    linear="total + x, total + y",
    flops=2,
    precise=True,
    overwrites=((0, 0),),
    example=lambda d: _outer_example(d, with_total=True),
)
def grouped_grad_add(total: Array, x: Array, y: Array) -> Array:
    """Adds that gradient to a running total."""
    return total + grouped_outer.kernel(x, y)


def _gated_example(d: Draw, with_dy: bool = False) -> Example:
    lead, width = d.shape(1, 2), d.size()
    return example(*map(d.floats, [(*lead, width)] * with_dy + [(*lead, 2 * width), (*lead, 1)]))


@op("... (2 n), ... 1 -> ... n", linear="scale", precise=True, example=_gated_example)
def scaled_swiglu(x: Array, scale: Array) -> Array:
    """SwiGLU of the two halves of a row, times the row's scale."""
    return swiglu.kernel(*np.split(x, 2, -1)) * scale


@op(
    Rule("... n, ... (2 n), ... 1 -> ... (2 n), ... 1", reduced="n"),
    linear="dy",
    precise=True,
    traceable=True,
    example=lambda d: _gated_example(d, with_dy=True),
)
def scaled_swiglu_grad(dy: Array, x: Array, scale: Array) -> tuple[Array, Array]:
    halves = np.split(x, 2, -1)
    d_scale = (dy * swiglu(*halves)).sum(-1, keepdims=True)
    return np.concatenate(swiglu_grad.kernel(dy * scale, *halves), -1), d_scale


scaled_swiglu.gradient(lambda dy, x, scale: scaled_swiglu_grad(dy, x, scale))
