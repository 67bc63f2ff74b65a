"""transformers' models without their weights: real buffers, the parameters' shapes, and their names in files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook


def with_meta_parameters(make: Callable[[], Any]) -> Any:
    """On the meta device the buffers too would have no values, and a file does not hold all of them."""

    def moved(module: Any, name: str, x: Any) -> Any:
        return None if x.is_meta else torch.nn.Parameter(x.to("meta"), x.requires_grad)

    with register_module_parameter_registration_hook(moved), torch.device("cpu"), torch.random.fork_rng([]):
        return make()


def is_pretrained(model: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def names_in_model(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """For each key of a file, the name that transformers loads it under. It must not have to convert the tensor."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    known = dict.fromkeys(model.state_dict(), True)
    renamed = {key: rename_source_key(key, renamings, [], model.base_model_prefix, known)[0] for key in keys}
    return {key: key if key in known and name not in known else name for key, name in renamed.items()}
