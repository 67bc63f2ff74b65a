"""Plain text or JSONL as batches of tokens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from spmd.errors import Error, suggest
from spmd.files import read_text
from spmd.mesh.block import Array
from spmd.rules.layers import IGNORED
from spmd.train.tokenizer import Tokenizer

DEMO_TEXT = Path(__file__).with_name("demo.txt")
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_DATA_BYTES = 2 << 30


def read_tokens(path: Path, tokenizer: Path | None, vocab: int, key: str = "text", end: int | None = None) -> Array:
    """Each record of a JSONL file has its text under `key`, and is followed by the token `end`, or a line end."""
    encoder, text = Tokenizer(tokenizer), read_text(path, MAX_DATA_BYTES)
    if path.suffix.lower() in JSONL_SUFFIXES:
        separator = encoder.encode("\n") if end is None or tokenizer is None else np.array([end], np.int32)
        parts = [part for record in _records(path, text, key) for part in (encoder.encode(record), separator)]
        tokens = np.concatenate(parts) if parts else separator[:0]
    else:
        # Blank lines around the text depend on the editor, and must not change the batches.
        tokens = encoder.encode(text.strip() + "\n")
    if tokens.max(initial=0) >= vocab:
        raise Error(
            f"{path} gives token id {tokens.max()}, past the model's vocabulary of {vocab}. "
            "Use the model's own tokenizer, or a larger vocab_size."
        )
    return tokens


def _records(path: Path, text: str, key: str) -> Iterator[str]:
    # Not splitlines, which would also cut at characters that JSON allows in a string.
    for number, line in enumerate(text.split("\n"), 1):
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


class Batches:
    """The text in windows of `seq` tokens, shuffled anew for each pass. A batch depends only on its step."""

    def __init__(self, tokens: Array, batch: int, seq: int, seed: int) -> None:
        self.tokens, self.batch, self.seq, self.seed = tokens, batch, seq, seed
        self.windows = (len(tokens) - 1) // seq
        if self.windows < batch:
            raise Error(
                f"The text has {len(tokens)} tokens, but one batch of {batch} x {seq} needs {batch * seq + 1}. "
                "Give a longer text, or a smaller --batch or --seq."
            )

    def __getitem__(self, step: int) -> dict[str, Array]:
        epoch, number = divmod(step, self.windows // self.batch)
        order = _shuffled(self.windows, self.seed, epoch)
        places = order[number * self.batch : (number + 1) * self.batch, None] * self.seq + np.arange(self.seq)
        return {"ids": self.tokens[places], "labels": self.tokens[places + 1]}


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(count)


def in_order(tokens: Array, batch: int, seq: int) -> Iterator[dict[str, Array]]:
    """Batches in which every token but the first is a label once. The last is padded with ignored labels."""
    for start in range(0, len(tokens) - 1, batch * seq):
        run = tokens[start : start + batch * seq + 1]
        padding = (0, batch * seq + 1 - len(run))
        ids, labels = np.pad(run[:-1], padding), np.pad(run[1:], padding, constant_values=IGNORED)
        yield {"ids": ids.reshape(batch, seq), "labels": labels.reshape(batch, seq)}
