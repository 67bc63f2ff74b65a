"""The text in a plain or JSONL file, a piece at a time, so that a file of any size takes little memory."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from spmd.errors import Error, suggest
from spmd.files import text_chunks
from spmd.train.data.tokenizer import PIECE, Piece, Tokenizer

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_RECORD = 64 << 20


def is_jsonl(path: Path) -> bool:
    return path.suffix.lower() in JSONL_SUFFIXES


def text_groups(path: Path, key: str, tokenizer: Tokenizer) -> Iterator[list[Piece]]:
    """Some pieces at a time. A plain file is one document, and a JSONL file has one under `key` in each record."""
    documents: Iterable[Iterable[str]] = (
        ([record] for record in _records(path, key)) if is_jsonl(path) else [_stripped(text_chunks(path), path)]
    )
    group, size, is_empty = list[Piece](), 0, True
    for piece in (piece for document in documents for piece in tokenizer.pieces(document)):
        group.append(piece)
        is_empty = False
        if (size := size + len(piece.text) + 16) >= PIECE:
            yield group
            group, size = [], 0
    if is_empty:
        raise Error(f"{path} has no record with any text under {key!r}. Check the file and --text-key.")
    yield from [group] * bool(group)


def _stripped(chunks: Iterator[str], path: Path) -> Iterator[str]:
    """Blank lines around the text depend on the editor, and must not change the batches."""
    blank, has_begun = list[str](), False
    for chunk in chunks:
        chunk = chunk if has_begun else chunk.lstrip()
        if text := chunk.rstrip():
            yield from (*blank, text)
            blank, has_begun = [], True
        blank.append(chunk[len(text) :])
    if not has_begun:
        raise Error(f"{path} has no text. Check that it is the right file.")
    yield "\n"


def _lines(path: Path) -> Iterator[str]:
    begun = ""
    for chunk in text_chunks(path):
        # Not splitlines, which would also cut at characters that JSON allows in a string.
        first, *rest = chunk.split("\n")
        if len(begun := begun + first) > MAX_RECORD:
            raise Error(f"{path} has a line past the limit of {MAX_RECORD:,} characters. Write a record on each line.")
        if rest:
            yield from (begun, *rest[:-1])
            begun = rest[-1]
    yield begun


def _records(path: Path, key: str) -> Iterator[str]:
    for number, line in enumerate(_lines(path), 1):
        # Files that were joined with cat keep their byte-order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        at = f"{path}, line {number},"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise Error(f"{at} is not valid JSON ({cause}). Write one JSON object on each line.") from None
        if not isinstance(record, dict):
            raise Error(f'{at} is no JSON object. Write one like {{"{key}": "..."}} on each line.')
        if key not in record:
            raise Error(f"{at} has no {key!r}. Name the text's key with --text-key. {suggest(key, record)}")
        if not isinstance(record[key], str):
            raise Error(f"{at} has {json.dumps(record[key]):.40} under {key!r}. Give the text as one string.")
        try:
            record[key].encode()
        except UnicodeError:
            raise Error(f"{at} has half of a surrogate pair, which is no character. Remove it.") from None
        if record[key]:
            yield record[key]
