"""What a checkpoint of `spmd train` notes of its model and its tokenizer, so that a run goes on only with the same."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.files import read_text
from spmd.train.checkpoints.state import Checkpoint
from spmd.train.data.tokenizer import PIECE, Piece, Tokenizer
from spmd.train.data.tokenizer_files import MAX_TOKENIZER_BYTES, TokenizerFiles
from spmd.train.data.tokens import Stored
from spmd.train.defaults import hub_library
from spmd.train.hub.sources import ModelSource
from spmd.train.model import HEAD, Model

# These do not change what trained weights compute, or else show in their shapes.
FREE = ("std", "max_seq", "dropouts")
MEANINGS = {
    "type": "architecture",
    "layers": "layer count",
    "hidden": "hidden size",
    "heads": "head count",
    "kv_heads": "key head count",
    "inner": "MLP width",
    "vocab": "vocabulary size",
    "frequencies": "set of rotary frequencies",
    "eps": "epsilon in its norms",
    "tied": "tie_word_embeddings",
    "biased": "set of biases",
    "pad": "pad_token_id",
    **dict.fromkeys(("config", "rates", "task", "cut", "end"), "config"),
}
ADVICE = "Name the model that was trained, or --export it and start a new run from that."


def notes_of(source: ModelSource, tokenizer: Tokenizer) -> dict[str, Any]:
    return {"model": _described(source.model), "tokenizer": tokenizer.digest, "end_token": source.end_token}


def _described(model: Model) -> dict[str, Any]:
    return {"type": type(model).__name__} | {k: [*x] if isinstance(x, tuple) else x for k, x in vars(model).items()}


def as_trained(source: ModelSource, tokenizer: Tokenizer, checkpoint: Checkpoint, name: str) -> ModelSource:
    """The model with the dropout and the head that the checkpoint was trained with. Another one is refused."""
    notes, model = checkpoint.index.notes, source.model
    if source.asks_to_tie:
        model = model.with_layers(range(model.layers), f"params.{HEAD}" not in checkpoint.index.tensors)
    if checkpoint.index.version == 1:
        return replace(source, model=model)
    saved, now = notes.get("model"), _described(model)
    if not isinstance(saved, Mapping):
        raise Error(f"{checkpoint.path} does not say which model it is of. Read it with spmd.load instead.")
    for key, value in now.items():
        if key not in FREE and not _is_same(old := saved.get(key), value):
            values = "" if isinstance(value, list) else f" ({old}, where {name} has {value})"
            raise Error(f"{checkpoint.path} is of a model with another {MEANINGS[key]}{values}. {ADVICE}")
    if notes.get("tokenizer") != tokenizer.digest:
        raise Error(f"{checkpoint.path} was trained with another tokenizer than that of {name}. {ADVICE}")
    if (end := notes.get("end_token")) != source.end_token:
        raise Error(f"{checkpoint.path} was trained with eos_token_id {end}, not {source.end_token}. {ADVICE}")
    if not _is_like(rates := saved.get("dropouts", ()), now["dropouts"]):
        raise Error(f"{checkpoint.path} does not hold the dropout rates of {name}. Read it with spmd.load instead.")
    return replace(source, model=model.with_dropouts(tuple(rates)))


def _is_like(saved: Any, floats: list[Any]) -> bool:
    return isinstance(saved, list) and len(saved) == len(floats) and all(type(x) is float for x in (*saved, *floats))


def _is_same(saved: Any, value: Any) -> bool:
    # Powers may differ in their last bits between hosts.
    return np.allclose(saved, value, 1e-12, 0) if isinstance(value, list) and _is_like(saved, value) else saved == value


def first_version_end(source: ModelSource) -> int | None:
    """Version 1 had no default for the end token."""
    return source.end_token if "eos_token_id" in source.config else None


def are_equal(first: Stored[Any], second: Stored[Any]) -> bool:
    parts = (slice(start, start + PIECE) for start in range(0, len(first), PIECE))
    return len(first) == len(second) and all(np.array_equal(first[part], second[part]) for part in parts)


class FirstVersionTokenizer(Tokenizer):
    """Gives the tokens that a version 1 checkpoint was trained on, to tell whether its batches are now others.

    It takes `tokenizer.json` as written, adds no special tokens, and encodes each piece of a text as a beginning.
    """

    def __init__(self, files: TokenizerFiles) -> None:
        self.is_bytes = False
        self._encoder = hub_library("tokenizers").Tokenizer.from_str(read_text(files.path, MAX_TOKENIZER_BYTES))
        self._encoder.no_truncation()
        self._encoder.no_padding()

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        return [], []

    def pieces(self, chunks: Iterable[str]) -> Iterator[Piece]:
        text, least, most, space = "", 1 << 18, 1 << 20, re.compile(r"(?<=\w)[ \n]")
        for chunk in chunks:
            text += chunk
            while (cut := space.search(text, least, most)) or len(text) > most:
                yield Piece("", text[: (end := cut.start() if cut else most)], False)
                text = text[end:]
        yield Piece("", text, True)
