"""Finds a model by name: a built-in one, a `config.json`, a folder, or a Hugging Face repository."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spmd.errors import Error, suggest
from spmd.files import read_json, require_within
from spmd.train.extras import hub_library
from spmd.train.misspellings import Consulted
from spmd.train.model import Config, Model
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import Llama
from spmd.train.presets import PRESETS

ARCHITECTURES: dict[str, Callable[[Config], Model]] = {
    "gpt2": GPT2.from_config,
    **dict.fromkeys(("llama", "mistral", "qwen2"), Llama.from_config),
}
CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
# A key of an exported config: the model has no tokenizer, since each byte is a token.
BYTE_LEVEL = "spmd_byte_level"
# Lists the files of a model that is saved in several.
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
# What an exported model takes along, where the source has it.
COMPANIONS = (
    TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt", "tokenizer.model",
    "generation_config.json", "chat_template.jinja",
)  # fmt: skip


@dataclass(frozen=True)
class ModelSource:
    """Without weights a model starts from random ones; without a tokenizer, each byte is a token."""

    model: Model
    config: Mapping[str, Any]
    weights: Path | None = None
    tokenizer: Path | None = None

    @property
    def companions(self) -> list[Path]:
        paths = [self.tokenizer.with_name(name) for name in COMPANIONS] if self.tokenizer else []
        return [path for path in paths if path.is_file()]

    @property
    def end_token(self) -> int | None:
        """The token that follows a document."""
        end = self.config.get("eos_token_id")
        end = end[0] if isinstance(end, list) and end else end
        return end if type(end) is int and 0 <= end < self.model.vocab else None


def find_model(name: str, with_weights: bool, with_companions: bool = False) -> ModelSource:
    """Without `with_weights` only the config is fetched."""
    if name in PRESETS:
        return _from_config(PRESETS[name], name)
    path = Path(name).expanduser()
    if os.path.isfile(path):
        _refuse_links_out(path.parent, COMPANIONS)
        tokenizer = path.with_name(TOKENIZER)
        return replace(_from_config(read_json(path), name), tokenizer=tokenizer if tokenizer.is_file() else None)
    if os.path.isdir(path):
        _refuse_links_out(path, COMPANIONS)
        return _from_folder(lambda file: _in_folder(path, file), with_weights)
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise Error(f"There is no file or folder {name!r}. Give a config.json, a model folder or a Hugging Face name.")
    source = _from_folder(lambda file: _downloaded(name, file), with_weights)
    for file in COMPANIONS if with_companions else ():
        with suppress(Error):
            _downloaded(name, file)
    return source


def shards(index: Path) -> list[str]:
    """The files that a `model.safetensors.index.json` lists. They must lie beside it."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise Error(f"{index} has no weight_map. Fetch or save the model again.")
    for file in files.values():
        if not isinstance(file, str) or not re.fullmatch(r"\w[\w.-]*\.safetensors", file):
            raise Error(f"{index} lists {file!r}, which is no safetensors file beside it. Correct it.")
    return sorted({*files.values()})


def _from_folder(find: Callable[[str], Path], with_weights: bool) -> ModelSource:
    source = _from_config(read_json(config := find(CONFIG)), str(config))
    if not with_weights:
        return source
    weights = _weights(find, config)
    return replace(
        source, weights=weights, tokenizer=None if source.config.get(BYTE_LEVEL) is True else find(TOKENIZER)
    )


def _weights(find: Callable[[str], Path], config: Path) -> Path:
    # An index that is at hand already spares a request for a single file that does not exist.
    if config.with_name(WEIGHTS).is_file() or not (index := config.with_name(WEIGHTS_INDEX)).is_file():
        try:
            return find(WEIGHTS)
        except Error as lacking:
            try:
                index = find(WEIGHTS_INDEX)
            except Error:
                raise lacking from None
    for file in shards(index):
        find(file)
    return index


def _from_config(values: Mapping[str, Any], origin: str) -> ModelSource:
    config = Config(consulted := Consulted(values), origin)
    if "model_type" not in values:
        raise Error(f"{origin} has no model_type, so it is no model's config. {suggest('model_type', values)}")
    try:
        config.one_of("quantization_config", None)
        source = ModelSource(ARCHITECTURES[config.one_of("model_type", *ARCHITECTURES)](config), values)
    except Error as error:
        consulted.refuse_misspellings(origin)
        # The fault is the file's, so the message should not point at a line of the model.
        raise Error(error.message) from None
    consulted.refuse_misspellings(origin)
    return source


def _refuse_links_out(folder: Path, files: Iterable[str]) -> None:
    for file in files:
        require_within(folder, folder / file)


def _in_folder(folder: Path, file: str) -> Path:
    require_within(folder, folder / file)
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
            f"fetched from Hugging Face ({type(error).__name__}). Check the name and the network, or give a folder. "
            "Names look like distilbert/distilgpt2."
        ) from error
