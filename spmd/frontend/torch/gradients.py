"""An export holds the forward pass alone. This keeps what a module says about its gradients, or refuses it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from spmd.errors import Error


class MarkedGradients(TorchFunctionMode):  # type: ignore[misc]
    """Under `no_grad`, an op reads its operands through `detach`, which the export keeps."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("register_hook", "retain_grad"):
            raise Error(f"The module calls {name} on a tensor, which a plan would ignore. Do that outside it.")
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if not torch.is_grad_enabled() and name != "__get__":
            writes = name.endswith("_") and (name[:2] != "__" or name.startswith(("__i", "__set")))
            if writes and args and getattr(args[0], "requires_grad", False):
                raise Error(
                    "The module writes under no_grad to a tensor that has a gradient. Write to a detach() of it."
                )
            args, kwargs = _detached(args), _detached(kwargs)
        return function(*args, **(kwargs or {}))


def _detached(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_detached, x))
    if isinstance(x, dict):
        return {key: _detached(item) for key, item in x.items()}
    return x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x


def refuse_own_gradients(outputs: Iterable[Any]) -> None:
    pending = [x.grad_fn for x in outputs if x.grad_fn]
    seen = {*pending}
    for node in pending:
        # Our own ops stand for layers whose real ops lie behind them.
        if isinstance(node, BackwardCFunction) and not node.name().startswith("GeneratedBackwardFor_spmd_"):
            if node.name() == "CheckpointFunctionBackward":
                raise Error("An export cannot see into a reentrant checkpoint. Give it use_reentrant=False.")
            raise Error(
                f"The module has a backward pass of its own, {node.name()}, which an export loses. Write it with "
                "ordinary ops and detach(), and remove backward hooks."
            )
        new = [x for x, _ in node.next_functions if x and x not in seen]
        seen.update(new)
        pending += new
