"""Text to tokens and back: by a Hugging Face `tokenizer.json`, or one token for each byte."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.files import read_text
from spmd.mesh.block import Array
from spmd.train.extras import hub_library

MAX_TOKENIZER_BYTES = 256 << 20
# The library needs far more memory than the text, so a long one goes in pieces, cut where no token would span.
PIECE, CUT = 1 << 18, re.compile(r"(?<=\w)[ \n]")


class Tokenizer:
    def __init__(self, path: Path | None) -> None:
        self._encoder = None if path is None else _loaded(path)

    def encode(self, text: str) -> Array:
        if self._encoder is None:
            return np.frombuffer(text.encode(), np.uint8).astype(np.int32)
        parts = (self._encoder.encode(piece, add_special_tokens=False).ids for piece in pieces([text]))
        return np.concatenate([np.array(ids, np.int32) for ids in parts])

    def decode(self, tokens: Sequence[int]) -> str:
        if self._encoder is None:
            return bytes(min(token, 0xFF) for token in tokens).decode(errors="replace")
        return self._encoder.decode(list(tokens), skip_special_tokens=False)


@lru_cache(maxsize=1)
def _loaded(path: Path) -> Any:
    library, description = hub_library("tokenizers"), read_text(path, MAX_TOKENIZER_BYTES)
    try:
        tokenizer = library.Tokenizer.from_str(description)
        # A whole text is encoded, whatever lengths the file asks for. Version 1 of the library says that another way.
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Exception as error:
        raise Error(f"Cannot read the tokenizer {path} ({error}). Fetch or save it again.") from None
    return tokenizer


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut anew. One that goes on for too long without a word's end is cut anyway."""
    text, start = "", 0
    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        while (cut := CUT.search(text, start + PIECE, start + 4 * PIECE)) or len(text) > start + 4 * PIECE:
            yield text[start : (start := cut.start() if cut else start + 4 * PIECE)]
    yield text[start:]
