"""The libraries of the `hub` extra, imported when they are first needed."""

from __future__ import annotations

import importlib
from types import ModuleType

from spmd.errors import Error

PURPOSES = {
    "filelock": "Saving or exporting",
    "huggingface_hub": "Fetching a model",
    "safetensors": "A checkpoint or a file of weights",
    "tokenizers": "A model's tokenizer",
}


def hub_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        name = name.partition(".")[0]
        raise Error(f"{PURPOSES[name]} needs {name}. Install it with: pip install 'spmd-planner[hub]'.") from None
