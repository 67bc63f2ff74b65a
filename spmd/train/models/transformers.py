"""Builds any architecture of transformers from its config, without weights, and exports its logits."""

from __future__ import annotations

import contextvars
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import transformers
from torch.overrides import TorchFunctionMode

from spmd.errors import Error, suggest
from spmd.frontend.torch.exporting import Exported
from spmd.frontend.torch.modules import ModuleCall
from spmd.frontend.torch.pretrained import with_meta_parameters
from spmd.mesh.block import Shape

# What a model is trained for, in the order of preference, by the name of transformers' table of models.
CAUSAL, MASKED, IMAGES = "CAUSAL_LM", "MASKED_LM", "IMAGE_CLASSIFICATION"
TEXT_TO_TEXT, SPEECH_TO_TEXT = "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"
# A config may use these to name code in a repository.
CODE = ("auto_map", "attn_implementation", "experts_implementation", "custom_pipelines")
# Of a model that does not say which it takes.
IMAGE_SIZE = 224
KEPT_EXPORTS = 32


class Built(NamedTuple):
    """`starts` has the mean and the deviation that each parameter is drawn with, or NaNs if it is not drawn.

    A buffer that is saved with the weights and starts as one number, such as a router's bias, is a frozen parameter.
    """

    model: Any
    task: str
    starts: dict[str, tuple[float, float]]


def without_code(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    return {key: without_code(x) for key, x in values.items() if key not in CODE and not key.startswith("_")}


def config_of(values: Mapping[str, Any]) -> Any:
    if not isinstance(kind := values["model_type"], str) or kind not in transformers.CONFIG_MAPPING:
        raise Error(
            f"transformers {transformers.__version__} has no model_type {kind!r}, and spmd never runs a repository's "
            f"own code. {suggest(str(kind), transformers.CONFIG_MAPPING.keys())}"
        )
    config = _explained(lambda: transformers.CONFIG_MAPPING[kind].from_dict(without_code(values)))
    config.use_cache = config.get_text_config().use_cache = False
    return config


def task_of(config: Any) -> str:
    is_decoder = getattr(config, "is_decoder", False)
    tasks = (CAUSAL, MASKED, IMAGES) if is_decoder else (MASKED, CAUSAL, IMAGES)
    for task in (TEXT_TO_TEXT, SPEECH_TO_TEXT) if config.is_encoder_decoder else tasks:
        if type(config) in _table(task):
            return task
    raise Error(
        f"A {config.model_type} is no language model or image classifier, so its inputs are unknown. Build it in a "
        "file, and give FILE.py:NAME."
    )


def _table(task: str) -> Any:
    return getattr(transformers, f"MODEL_FOR_{task}_MAPPING")


def _explained(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise Error(f"transformers cannot build this model ({type(error).__name__}: {cause}). Correct it.") from None


class _Starts(TorchFunctionMode):  # type: ignore[misc]
    """Notes how each parameter is last filled."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, tuple[Any, tuple[float, float]]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, options = getattr(function, "__name__", ""), dict(kwargs or {})
        x, *rest = (*filter(torch.is_tensor, [options.pop("tensor", None)]), *args) or [None]
        if isinstance(x, torch.nn.Parameter) and x.is_meta and name[-1:] == "_" != name[0] and "grad" not in name:
            first, second, *_ = (
                *(y if isinstance(y, int | float) else math.nan for y in (*rest, *options.values())),
                0,
                1,
            )
            uniform = (first + second) / 2, (second - first) / math.sqrt(12)
            known = {"normal_": (first, second), "uniform_": uniform, "zero_": (0, 0)}
            known |= dict.fromkeys(("fill_", "constant_"), (first, 0))
            self.found[id(x)] = x, known.get(name, (math.nan, math.nan))
            return x
        return function(*args, **(kwargs or {}))


@lru_cache(maxsize=4)
def built(text: str, dtype: str) -> Built:
    """`text` is the config as JSON. The parameters are on the meta device."""
    config = config_of(json.loads(text))
    kinds = _table(task := task_of(config))[type(config)]
    kind, previous = kinds[0] if isinstance(kinds, tuple) else kinds, torch.get_default_dtype()
    if kind.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with _Starts() as starts:
            model = _explained(lambda: with_meta_parameters(lambda: kind(config)))
    finally:
        torch.set_default_dtype(previous)
    noted = {name: starts.found.get(id(x), (x, (math.nan, math.nan)))[1] for name, x in model.named_parameters()}
    return Built(model, task, noted | _freeze_buffers(model))


def _freeze_buffers(model: Any) -> dict[str, tuple[float, float]]:
    starts, saved = {}, model.state_dict().keys()
    for name, x in [*model.named_buffers()]:
        path, _, own = name.rpartition(".")
        is_written = getattr(module := model.get_submodule(path), "track_running_stats", False)
        if name in saved and not is_written and x.is_floating_point() and len(x.unique()) == 1:
            starts[name] = float(x.unique()), 0.0
            setattr(module, own, torch.nn.Parameter(x.to("meta"), requires_grad=False))
    return starts


def features_of(config: Any, task: str) -> dict[str, Shape]:
    """The shape of one row of each input that is not tokens."""
    if task == SPEECH_TO_TEXT and hasattr(config, "num_mel_bins"):
        return {"input_features": (config.num_mel_bins, 2 * config.max_source_positions)}
    if task == IMAGES:
        size = getattr(config, "image_size", IMAGE_SIZE)
        return {"pixel_values": (getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))}
    return {}


def _outputs(model: Any, returned: Any) -> list[Any]:
    if not torch.is_tensor(penalty := returned.get("aux_loss")):
        return [returned.logits]
    if not hasattr(model, "router_aux_loss_coef"):
        raise Error("The weight of this model's balancing loss is unknown. Use spmd.torch.parallelize for it.")
    return [returned.logits, model.router_aux_loss_coef * penalty]


@lru_cache(maxsize=KEPT_EXPORTS)
def exported(text: str, dtype: str, inputs: tuple[tuple[str, Shape, bool], ...], is_training: bool) -> Exported:
    """Each input has a name, a shape, and whether it is tokens. The outputs are the logits, and any balancing loss."""

    def made() -> Exported:
        model = built(text, dtype).model.train(is_training)
        kinds = {True: torch.int64, False: getattr(torch, dtype)}
        tree = {name: torch.empty(shape, dtype=kinds[is_tokens], device="meta") for name, shape, is_tokens in inputs}
        with torch.enable_grad():
            return ModuleCall(model, lambda **given: _outputs(model, model(**given, return_dict=True)), tree).exported

    # It may be asked for in the middle of a trace, which must see nothing of it.
    observer = sys.getprofile()
    sys.setprofile(None)
    try:
        return contextvars.Context().run(made)
    finally:
        sys.setprofile(observer if callable(observer) else None)
