"""Finds a model by name: a built-in one, a `config.json`, a folder, or a Hugging Face repository."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from spmd.errors import Error
from spmd.train.files import read_json
from spmd.train.model import Config, Model
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import Llama
from spmd.train.presets import PRESETS

ARCHITECTURES: dict[str, Callable[[Config], Model]] = {
    "gpt2": GPT2.from_config,
    **dict.fromkeys(("llama", "mistral", "qwen2"), Llama.from_config),
}
CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"


@dataclass(frozen=True)
class ModelSource:
    """Without weights a model starts from random ones; without a tokenizer, each byte is a token."""

    model: Model
    weights: Path | None = None
    tokenizer: Path | None = None


def hub_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Error(f"Hugging Face models need {name}. Install it with: pip install 'spmd-planner[hub]'.") from None


def find_model(name: str, with_weights: bool) -> ModelSource:
    """Without `with_weights` only the config is fetched."""
    if name in PRESETS:
        return ModelSource(_built(Config(PRESETS[name], name)))
    path = Path(name).expanduser()
    if os.path.isfile(path):
        tokenizer = path.with_name(TOKENIZER)
        return ModelSource(_from_config(path), None, tokenizer if tokenizer.is_file() else None)
    if os.path.isdir(path):
        return _from_folder(lambda file: _in_folder(path, file), with_weights)
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise Error(f"There is no file or folder {name!r}. Give a config.json, a model folder or a Hugging Face name.")
    return _from_folder(lambda file: _downloaded(name, file), with_weights)


def _from_folder(find: Callable[[str], Path], with_weights: bool) -> ModelSource:
    model = _from_config(find(CONFIG))
    return ModelSource(model, find(WEIGHTS), find(TOKENIZER)) if with_weights else ModelSource(model)


def _from_config(path: Path) -> Model:
    return _built(Config(read_json(path), str(path)))


def _built(config: Config) -> Model:
    config.one_of("quantization_config", None)
    return ARCHITECTURES[config.one_of("model_type", *ARCHITECTURES)](config)


def _in_folder(folder: Path, file: str) -> Path:
    if not (folder / file).is_file():
        way_out = f" To start from random weights, name {folder / CONFIG}." if file == WEIGHTS else ""
        raise Error(f"The folder {folder} has no {file}. Save the model and its tokenizer there.{way_out}")
    return folder / file


def _downloaded(repository: str, file: str) -> Path:
    hub = hub_library("huggingface_hub")
    if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    try:
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:
        raise Error(
            f"{repository!r} is no folder, no built-in model ({', '.join(PRESETS)}), and its {file} cannot be "
            f"fetched from Hugging Face ({type(error).__name__}). Check the name and the network, or give a folder."
        ) from error
