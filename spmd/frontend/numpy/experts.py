"""A mixture of experts that drops no token, and the loss that keeps its load even."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.layers import _floats, _integers
from spmd.frontend.numpy.tracer import current_tracer
from spmd.rules.ops.activation import widened
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.experts import combine, dispatch, grouped_matmul
from spmd.rules.ops.indexing import scatter_along_axis
from spmd.rules.recorder import Tensor

# The names of routed tensors where their tokens lie, and where their experts do.
AT_TOKENS, AT_EXPERTS = "routed.tokens", "routed.experts"


def by_expert(values: Tensor, choices: Tensor, experts: int) -> Tensor:
    """From `[tokens, k]` to `[tokens, experts]`, with zeros for those that are not chosen."""
    return scatter_along_axis(values, choices, axis=1, size=experts)


def chosen_of(choices: Tensor, experts: int) -> Tensor:
    return by_expert(np.ones_like(choices, np.int32), choices, experts) > 0


def mixture_of_experts(
    x: Tensor, choices: Tensor, gates: Tensor, w_in: Tensor, w_out: Tensor, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    """For each row of `x`, the sum over its `choices` e of its gate times `activation(row @ w_in[e]) @ w_out[e]`.

    `choices` and `gates` are `[..., k]`, as `top_k` gives them. `activation` must treat each row by itself.
    """
    (x, w_in, w_out), (gates,), choices = _floats(x, w_in, w_out), _floats(gates), _integers(choices, "Choices")
    is_stacked = w_in.ndim == w_out.ndim == 3 and len(w_in) == len(w_out) > 0
    if not (
        is_stacked and x.ndim and choices.ndim and choices.shape == gates.shape == (*x.shape[:-1], choices.shape[-1])
    ):
        raise Error(
            "mixture_of_experts takes x[..., hidden], choices and gates [..., k], and a matrix for each expert, not "
            f"{', '.join(str(y.shape) for y in (x, choices, gates, w_in, w_out))}. Reshape them."
        )
    experts, k, rows = len(w_in), choices.shape[-1], x.reshape(-1, x.shape[-1])
    choices, gates, density = choices.reshape(len(rows), k), gates.reshape(len(rows), k), min(k / experts, 1) or 1
    chosen = chosen_of(choices, experts)
    wide = _row_by_row(activation, grouped_matmul(dispatch(rows, chosen, density=density), w_in))
    wide = cast(wide * dispatch(by_expert(gates, choices, experts)[..., None], chosen, density=density), x.dtype)
    return combine(grouped_matmul(wide, w_out), chosen, density=density).reshape(*x.shape[:-1], w_out.shape[-1])


def _row_by_row(activation: Callable[[Tensor], Tensor], routed: Tensor) -> Tensor:
    """What mixed rows would see those that are not held."""
    first = len(tracer.nodes) if (tracer := current_tracer()) else 0
    result = activation(routed)
    for node in tracer.nodes[first:] if tracer else ():
        assert tracer
        taken, made = ([tracer.types[var].is_routed for var in side] for side in (node.inputs, node.outputs))
        if any(taken) and not all(made):
            raise Error(
                f"The experts' activation has a {node.op}, which depends on other tokens or on a token's place. "
                "Let it work along the last dim alone.",
                node.source,
            )
    return result


def balancing_loss(probabilities: Tensor, choices: Tensor) -> Tensor:
    """The sum over the experts of the share of tokens that choose one times its mean probability, times their number.

    `probabilities` are `[..., experts]` and `choices` `[..., k]`. Under an even load it is k.
    """
    (probabilities,), choices = _floats(probabilities), _integers(choices, "Choices")
    if not probabilities.ndim or not choices.ndim or probabilities.shape[:-1] != choices.shape[:-1]:
        raise Error(f"Probabilities {probabilities.shape} and choices {choices.shape} may differ only in the last dim.")
    rows, choices = widened(probabilities).reshape(-1, probabilities.shape[-1]), choices.reshape(-1, choices.shape[-1])
    shares = by_expert(np.ones_like(choices, rows.dtype), choices, rows.shape[1]).mean(0)
    return rows.shape[1] * (shares * rows.mean(0)).sum()
