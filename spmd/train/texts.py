"""The text in a plain or JSONL file, a piece at a time, so that a file of any size takes little memory."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from spmd.errors import Error, suggest
from spmd.files import text_chunks
from spmd.train.tokenizer import PIECE, pieces

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_RECORD = 64 << 20


def is_jsonl(path: Path) -> bool:
    return path.suffix.lower() in JSONL_SUFFIXES


def text_groups(path: Path, key: str) -> Iterator[list[str]]:
    """Of a JSONL file, the texts under `key` of some records at a time. Of a plain one, a single piece at a time."""
    if not is_jsonl(path):
        yield from ([piece] for piece in pieces(_stripped(text_chunks(path))))
        return
    group, size = list[str](), 0
    for record in _records(path, key):
        group.append(record)
        if (size := size + len(record) + 16) >= PIECE:
            yield group
            group, size = [], 0
    yield from [group] * bool(group)


def _stripped(chunks: Iterator[str]) -> Iterator[str]:
    """Blank lines around the text depend on the editor, and must not change the batches."""
    blank, has_begun = list[str](), False
    for chunk in chunks:
        chunk = chunk if has_begun else chunk.lstrip()
        if text := chunk.rstrip():
            yield from (*blank, text)
            blank, has_begun = [], True
        blank.append(chunk[len(text) :])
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
