"""Text to tokens and back: by a Hugging Face tokenizer, or one token for each byte."""

from __future__ import annotations

import hashlib
import json
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.train.data.tokenizer_files import TokenizerFiles, built

# The library needs far more memory than the text, so a long one goes in pieces of about this many characters.
PIECE, MAX_PIECE = 1 << 18, 1 << 23
# A cut is tried at the end of a word, and judged by this many characters on either side.
WORD_END, CONTEXT = re.compile(r"(?<=\w)\W"), 1 << 9
# Shows how a tokenizer treats case, accents, digits and white space.
PROBE = f"The Caf\xe9's  cafe\u0301 \ufb01ts 1234567,\n\n\tin \u4e2d\u6587 \U0001f600. {string.printable} "


class Piece(NamedTuple):
    """Part of a document. `before` is the text just before it, without which it would be taken for a beginning."""

    before: str
    text: str
    is_last: bool


class Tokenizer:
    def __init__(self, files: TokenizerFiles | None) -> None:
        self._encoder = None if files is None else built(files)
        self.is_bytes = files is None

    def encode(self, text: str) -> Array:
        """A whole document, with the special tokens that the tokenizer puts around it."""
        return np.concatenate([self.encode_piece(piece) for piece in self.pieces([text])])

    def encode_piece(self, piece: Piece) -> Array:
        if self.is_bytes:
            return self.unframed(piece.text)
        opening, closing = self.frame
        ids = self._ids(piece.before + piece.text)
        ids = ids[len(self._ids(piece.before)) :] if piece.before else opening + ids
        return np.array(ids + closing * piece.is_last, np.int32)

    def unframed(self, text: str) -> Array:
        """A short text, without special tokens around it."""
        return np.array(np.frombuffer(text.encode(), np.uint8) if self.is_bytes else self._ids(text), np.int32)

    def located(self, text: str, most: int) -> tuple[Array, Array, Array]:
        """The first tokens of a text, with no special ones around it, and the characters where each starts and ends."""
        if self.is_bytes:
            ids = self.unframed(text[:most])[:most]
            return ids, (starts := np.cumsum(ids & 0xC0 != 0x80) - 1), starts + 1
        known = ""
        for piece in self.pieces([text]):
            if len((encoding := self._encoded(known := known + piece.text, False)).ids) >= most:
                break
        starts, ends = np.array(encoding.offsets[:most], int).reshape(-1, 2).T
        return np.array(encoding.ids[:most], np.int32), starts, ends

    def decode(self, tokens: Sequence[int]) -> str:
        if self._encoder is None:
            return bytes(min(token, 0xFF) for token in tokens).decode(errors="replace")
        return self._encoder.decode(list(tokens), skip_special_tokens=False)

    def pieces(self, chunks: Iterable[str]) -> Iterator[Piece]:
        """A document, cut only where its tokens stay those of the whole."""
        before, text, start, place = "", "", 0, PIECE
        for chunk in chunks:
            text, place, start = text[start:] + chunk, place - start, 0
            while place < len(text) - CONTEXT:
                if not self.is_bytes:
                    place = end.start() if (end := WORD_END.search(text, place)) else len(text)
                if place - start > MAX_PIECE:
                    raise Error(
                        f"The text has over {MAX_PIECE:,} characters with no place at which its tokenizer can cut "
                        f"them, from {text[start : start + 20]!r} on. Add line ends, or make JSONL records of it."
                    )
                if place > len(text) - CONTEXT:
                    break
                left = (before + text[max(start, place - CONTEXT) : place])[-CONTEXT:]
                if self._may_cut(left, text[place : place + CONTEXT]):
                    yield Piece(before, text[start:place], False)
                    before, start, place = left, place, place + PIECE
                else:
                    # Ever longer strides, for a tokenizer that allows no cut.
                    place += 1 + (place - start - PIECE) // 8
        yield Piece(before, text[start:], True)

    def _may_cut(self, left: str, right: str) -> bool:
        return self.is_bytes or self._ids(left + right)[: len(own := self._ids(left))] == own

    def _ids(self, text: str) -> list[int]:
        return self._encoded(text, False).ids

    def _encoded(self, text: str, is_framed: bool) -> Any:
        assert self._encoder is not None
        try:
            return self._encoder.encode(text, add_special_tokens=is_framed)
        except Exception as error:
            raise Error(f"The tokenizer cannot encode the text ({error}). Use one that was made for it.") from None

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a document, and those after it."""
        if self._encoder is None:
            return [], []
        for encoding in (self._encoded(text, True) for text in self._samples()):
            if own := [place for place, part in enumerate(encoding.sequence_ids) if part is not None]:
                return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]
        return [], []

    def _samples(self) -> Iterator[str]:
        """Texts of one token each, which even a tokenizer without an unknown token can encode."""
        assert self._encoder is not None
        texts = (self.decode([number]) for number in range(min(self._encoder.get_vocab_size(), 1000)))
        return (text for text in texts if self._ids_if_any(text) is not None)

    def _ids_if_any(self, text: str) -> list[int] | None:
        try:
            return self._ids(text)
        except Error:
            return None

    @cached_property
    def digest(self) -> str:
        """Of what it does and not of its files, which change whenever another version of a library saves them."""
        if self._encoder is None:
            return "bytes"
        model = json.loads(self._encoder.to_str())["model"]
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", ())]
        samples = [*self._samples()]
        probes = [self._ids_if_any(text) for text in (PROBE, " ".join(samples), "".join(samples))]
        facts = sorted(self._encoder.get_vocab().items()), merges, self.frame, probes
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
