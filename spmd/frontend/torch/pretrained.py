"""transformers' models without their weights: real buffers, the parameters' shapes, and their names in files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

# A stack of matrices with more elements is no buffer, and may be more than the host can allocate.
LARGEST_STACK = 1 << 24


class _StacksOnMeta(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.randn):
            x = function(*args, **(kwargs or {}) | {"device": "meta"})
            if x.ndim == 3 and x.numel() > LARGEST_STACK:
                return x
        return function(*args, **(kwargs or {}))


def with_meta_parameters(make: Callable[[], Any]) -> Any:
    """On the meta device the buffers too would have no values, and a file does not hold all of them."""

    def moved(module: Any, name: str, x: Any) -> Any:
        return None if x.is_meta else torch.nn.Parameter(x.to("meta"), x.requires_grad)

    hook = register_module_parameter_registration_hook(moved)
    with hook, torch.device("cpu"), torch.random.fork_rng([]), _StacksOnMeta():
        return make()


def is_pretrained(model: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def stacked_experts(model: Any, keys: Iterable[str]) -> dict[str, list[list[str]]]:
    """The tensors that transformers stacks from a file's matrices, one for each expert, and then joins row to row."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    def is_plain(x: Any) -> bool:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in x.operations]
        return len(x.target_patterns) == 1 and steps in (
            [("MergeModulelist", 0)],
            [("MergeModulelist", 0), ("Concatenate", 1)],
        )

    mapping, known = get_model_conversion_mapping(model), dict.fromkeys(model.state_dict(), True)
    renamings = [x for x in mapping if isinstance(x, WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, WeightConverter) and is_plain(x)]
    patterns, found = {x: own.source_patterns for own in converters for x in own.source_patterns}, dict[str, Any]()
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if pattern:
            found.setdefault(name, {x: [] for x in patterns[pattern]})[pattern].append(key)
    return {name: [*parts.values()] for name, parts in found.items()}


def names_in_model(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """For each key of a file, the name that transformers loads it under. It must not have to convert the tensor."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    known = dict.fromkeys(model.state_dict(), True)
    renamed = {key: rename_source_key(key, renamings, [], model.base_model_prefix, known)[0] for key in keys}
    return {key: key if key in known and name not in known else name for key, name in renamed.items()}
