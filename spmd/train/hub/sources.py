"""Finds a model by name: a built-in one, a `config.json`, a folder, or a Hugging Face repository."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spmd.errors import Error, nearest, suggest
from spmd.files import read_json
from spmd.train.data.tokenizer_files import SETTINGS, TOKENIZER, TokenizerFiles
from spmd.train.defaults import PRESETS
from spmd.train.hub.companions import COMPANIONS
from spmd.train.hub.download import Repository, cache_of
from spmd.train.model import Config, Lacking, Model
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import FAMILIES, Llama

ARCHITECTURES: dict[str, Callable[[Config], Model]] = {
    "gpt2": GPT2.from_config,
    **dict.fromkeys(FAMILIES, Llama.from_config),
}
# Transformers' eos_token_id, where a config leaves it out.
END_TOKENS = {"gpt2": 50256, "llama": 2, "mistral": 2}
CONFIG, WEIGHTS = "config.json", "model.safetensors"
# A key of an exported config: the model has no tokenizer, since each byte is a token.
BYTE_LEVEL = "spmd_byte_level"
# Lists the files of a model that is saved in several.
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
MODEL_FILES = (CONFIG, WEIGHTS, WEIGHTS_INDEX, *COMPANIONS)
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ModelSource:
    """Without weights a model starts from random ones; without a tokenizer, each byte is a token."""

    model: Model
    config: Mapping[str, Any]
    weights: Path | None = None
    tokenizer: TokenizerFiles | None = None

    def for_length(self, seq: int | None) -> ModelSource:
        """The built-in Mistral has no sliding window, and so serves only up to the window's length."""
        if not isinstance(self.model, Llama) or not (seq or 0) > self.model.max_seq == self.config.get(
            "sliding_window", 4096
        ):
            return self
        cause = f"The built-in model takes at most {self.model.max_seq} positions, not {seq}."
        return replace(self, model=_imported(Config(self.config, CONFIG), cause))

    @property
    def asks_to_tie(self) -> bool:
        """A head of its own in the weights overrules this."""
        return _from_config(self.config, CONFIG).model.tied

    @property
    def end_tokens(self) -> list[int]:
        """Those that end a text. Bytes have none."""
        end = self.config.get(
            "eos_token_id", END_TOKENS.get(self.config["model_type"], getattr(self.model, "end", None))
        )
        return (end if isinstance(end, list) else [end] * (type(end) is int)) if self.tokenizer else []

    @property
    def end_token(self) -> int | None:
        """The token that follows a record."""
        return next((end for end in self.end_tokens[:1] if 0 <= end < self.model.vocab), None)


def find_model(name: str, with_weights: bool) -> ModelSource:
    """Without `with_weights` only the config is fetched. Links are followed."""
    if name in PRESETS:
        return _from_config(PRESETS[name], name)
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        source = _from_config(_config_in(path, with_weights), name)
        return _with_tokenizer(source, path.parent) if os.path.lexists(path.with_name(TOKENIZER)) else source
    return _from_folder(_Folder(name), with_weights)


def model_files(name: str) -> list[Path]:
    """The files and folders that the model is read from, or would be if they were there. It fetches nothing."""
    path = Path(os.path.expanduser(name))
    if name in PRESETS:
        return []
    if os.path.isfile(path):
        return [path, *map(path.with_name, (*MODEL_FILES, *PICKLES))]
    if os.path.isdir(path):
        return [path, *(path / file for file in MODEL_FILES)]
    if not _is_repository(name):
        return []
    snapshots = [*cache_of(name).glob("snapshots/*")]
    return [cache_of(name), *(file for snapshot in snapshots for file in model_files(str(snapshot)))]


def _is_repository(name: str) -> bool:
    return not name.endswith(".json") and bool(REPOSITORY.fullmatch(name))


def shards(index: Path) -> list[str]:
    """The files that a `model.safetensors.index.json` lists. They must lie beside it."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise Error(f"{index} has no weight_map. Fetch or save the model again.")
    for file in files.values():
        if not isinstance(file, str) or not re.fullmatch(r"\w[\w.-]*\.safetensors", file):
            raise Error(f"{index} lists {file!r}, which is no safetensors file beside it. Correct it.")
    return sorted({*files.values()})


class _Folder:
    """A repository's files are fetched into the folder as they are needed."""

    def __init__(self, name: str) -> None:
        self.path, self.repository = Path(os.path.expanduser(name)), None
        if not os.path.isdir(self.path):
            if not _is_repository(name):
                raise Error(
                    f"There is no file or folder {name!r}. Give a config.json, a model folder or a Hugging Face name."
                )
            self.repository = Repository(name, CONFIG)
            self.path = self.repository.folder

    def has(self, file: str, is_usual: bool = False) -> bool:
        if self.repository:
            self.repository.fetch(file, is_usual)
        return os.path.lexists(self.path / file)

    def needed(self, file: str, way_out: str = "Save the model and its tokenizer there.") -> Path:
        if not self.has(file, is_usual=True):
            if (repository := self.repository) and repository.is_offline:
                raise Error(f"The cache has no {file} of {repository.name}. Unset HF_HUB_OFFLINE to fetch it.")
            place = f"The repository {repository.name}" if repository else f"The folder {self.path}"
            raise Error(f"{place} has no {file}. {way_out}")
        if not os.path.exists(path := self.path / file):
            raise Error(f"{path} is a link to {os.readlink(path)}, which is not there. Fetch or copy the model again.")
        return path

    def weights(self, way_out: str) -> Path:
        folder, repository = self.path, self.repository
        # An index that is at hand already spares a request for a single file that does not exist.
        order = sorted((WEIGHTS, WEIGHTS_INDEX), key=lambda file: not os.path.lexists(folder / file))
        name = next(filter(self.has, order), WEIGHTS)
        if not os.path.lexists(folder / name) and any(
            os.path.lexists(folder / file) or (repository and repository.has(file)) for file in PICKLES
        ):
            model = repository.name if repository else str(folder)
            raise Error(
                f"{model} has its weights only as {PICKLES[0]}, a pickle, which can run code. If you trust it, convert "
                f"it to safetensors with transformers: AutoModelForCausalLM.from_pretrained({model!r})"
                ".save_pretrained(DIR), and save its tokenizer there too."
            )
        weights = self.needed(name, way_out)
        for file in shards(weights) if name == WEIGHTS_INDEX else ():
            self.needed(file)
        return weights


def find_weights(name: str) -> Path:
    """A safetensors file or an index of several, given as that, as its folder or as a Hugging Face name."""
    path = Path(os.path.expanduser(name))
    return path if os.path.isfile(path) else _Folder(name).weights("Save the weights there.")


def _from_folder(folder: _Folder, with_weights: bool) -> ModelSource:
    source = _from_config(_config_in(config := folder.needed(CONFIG), with_weights), str(config))
    if not with_weights:
        return source
    source = replace(
        source, weights=folder.weights(f"Save the weights there, or name {config} to start from random ones.")
    )
    if source.config.get(BYTE_LEVEL) is True:
        return source
    folder.needed(TOKENIZER, "Make one with transformers: AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR).")
    for file in COMPANIONS:
        folder.has(file, is_usual=file == SETTINGS)
    return _with_tokenizer(source, folder.path)


def _config_in(path: Path, with_weights: bool) -> dict[str, Any]:
    """How the weights are stored does not bear on a plan."""
    return {key: x for key, x in read_json(path).items() if with_weights or key != "quantization_config"}


def _with_tokenizer(source: ModelSource, folder: Path) -> ModelSource:
    files = TokenizerFiles(folder / TOKENIZER, source.config["model_type"], source.config.get("tokenizer_class"))
    return replace(source, tokenizer=files)


def _from_config(values: Mapping[str, Any], origin: str) -> ModelSource:
    config = Config(consulted := Consulted(values), origin)
    if "model_type" not in values:
        raise Error(f"{origin} has no model_type, so it is no model's config. {suggest('model_type', values)}")
    try:
        config.one_of("is_causal", True, None)
        for key in ("quantization_config", "transformers_weights", "configuration_files"):
            config.one_of(key, None)
        _refuse_odd_end(values.get("eos_token_id"), origin)
        try:
            config.one_of("per_layer_config", None)
            source = ModelSource(ARCHITECTURES[config.one_of("model_type", *ARCHITECTURES)](config), values)
        except Lacking as error:
            source = ModelSource(_imported(Config(values, origin), error.message), values)
    except Error as error:
        consulted.refuse_misspellings(origin)
        # The fault is the file's, so the message should not point at a line of the model.
        raise Error(error.message) from None
    consulted.refuse_misspellings(origin)
    return source


def _imported(config: Config, cause: str) -> Model:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Error(f"{cause} Anything else comes from transformers: pip install 'spmd-planner[torch]'.")
    from spmd.train.models.imported import Imported

    return Imported.from_config(config)


def _refuse_odd_end(end: Any, origin: str) -> None:
    if end is not None and not all(type(token) is int for token in (end if isinstance(end, list) else [end])):
        raise Error(f"{origin}: eos_token_id is {end!r}. Give a whole number, a list of them, or null.")


class Consulted(dict[str, Any]):
    """A config that notes which keys are asked of it. Real ones have many keys that no model reads."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({key: Consulted(x) if isinstance(x, dict) else x for key, x in values.items()})
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def refuse_misspellings(self, origin: str) -> None:
        absent = self.asked - self.keys()
        for key, value in self.items():
            # A word more or less makes another key, such as use_sliding_window beside sliding_window.
            alike = sorted(other for other in absent if abs(len(other) - len(key)) <= 2 and key not in self.asked)
            # Configs have many of these, and they differ by a letter or two.
            alike *= not key.endswith("_token_id")
            if meant := nearest(key, alike, 0.82):
                raise Error(f"{origin} has the unknown key {key!r}. Did you mean {meant!r}? Correct or remove it.")
            if isinstance(value, Consulted):
                value.refuse_misspellings(f"{origin}: {key}")
