"""`scaled_dot_product_attention` as a forward and a backward kernel, with only the log totals between them.

PyTorch's public function hands its statistics to autograd alone. Saved-tensor hooks take them out of the forward
pass, and feed one autograd node, made once for each shape, with the operands of each backward pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

# From dy, then q, k, v, the result and its log totals, to the gradients.
Backward = Callable[..., Sequence[Any]]
_BACKWARDS: dict[object, Backward | None] = {}
_fed = threading.local()


@torch.enable_grad()  # type: ignore[untyped-decorator]
def _recorded(operands: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, list[Any], int | None]:
    """The result, what autograd would keep, and which of that is the log totals. Only a fused kernel has them."""
    saved = list[Any]()

    def pack(x: Any) -> int:
        saved.append(x.detach())
        return len(saved) - 1

    with saved_tensors_hooks(pack, lambda number: _fed.tensors[number]):
        mixed = functional.scaled_dot_product_attention(*operands, **options)
    # The node keeps the hook, and so the list.
    found, saved[:] = [*saved], []
    totals = [
        n for n, x in enumerate(found) if x.ndim == 3 and x.shape[:2] == mixed.shape[:2] and x.is_floating_point()
    ]
    return mixed, found, totals[0] if len(totals) == 1 and "ScaledDotProduct" in mixed.grad_fn.name() else None


def forward(q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """On `[batch, heads, seq, dim]`. The log totals are None if PyTorch's choice of kernel has none."""
    mixed, saved, totals = _recorded([x.detach().requires_grad_() for x in (q, k, v)], options)
    return mixed.detach(), None if totals is None else saved[totals][..., : q.shape[2]]


def backward(dy: Any, tensors: Sequence[Any], options: Mapping[str, Any]) -> Sequence[Any] | None:
    """`tensors` are q, k, v, the result and its log totals. None if the forward pass must run again instead."""
    if (key := (*((x.shape, x.dtype, x.device) for x in tensors), *options.items())) not in _BACKWARDS:
        _BACKWARDS[key] = None if dy.is_meta else _made(tensors[:3], options)
    return (function := _BACKWARDS[key]) and function(dy, *tensors)


@torch.enable_grad()  # type: ignore[untyped-decorator]
def _made(likes: Sequence[Any], options: Mapping[str, Any]) -> Backward | None:
    """It is tried once against autograd itself, since what a kernel keeps is no promise of PyTorch's."""
    generator = torch.Generator(likes[0].device).manual_seed(0)

    def drawn(x: Any) -> Any:
        return torch.empty_like(x).normal_(generator=generator)

    # Through a sum, so that the node holds on to no operand.
    zero = likes[0].new_zeros(()).requires_grad_()
    mixed, saved, totals = _recorded(operands := [drawn(x) + zero for x in likes], options)
    roles = [next((n for n, y in enumerate((*operands, mixed)) if x.is_set_to(y)), None) for x in saved]
    if totals is None or any(
        role is None and x.ndim > 1 and n != totals for n, (role, x) in enumerate(zip(roles, saved))
    ):
        return None
    roles[totals], node = 4, mixed.grad_fn
    kept = [x if role is None else (x.shape, x.stride()) for role, x in zip(roles, saved)]

    def function(dy: Any, *given: Any) -> Sequence[Any]:
        _fed.tensors = [x if role is None else _laid_out(given[role], *x) for role, x in zip(roles, kept)]
        try:
            with torch.no_grad():
                return node(dy)[:3]
        finally:
            _fed.tensors = None

    sources, dy = [drawn(x).requires_grad_() for x in likes], drawn(mixed)
    wanted = torch.autograd.grad(functional.scaled_dot_product_attention(*sources, **options), sources, dy)
    found = function(dy, *(x.detach() for x in sources), *forward(sources[0], sources[1], sources[2], options))
    return function if all((x - y).abs().max() <= 0.02 * y.abs().max() for x, y in zip(found, wanted)) else None


def _laid_out(x: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """As the kernel left it. One pads its log totals."""
    if (x.shape, x.stride()) == (shape, strides):
        return x
    (own := x.new_empty_strided(shape, strides).zero_())[:, :, : x.shape[2]] = x
    return own
