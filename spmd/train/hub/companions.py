"""The files that an exported model takes along.

A model folder may come from a stranger, and a link in it may lead to any of the user's files. An export is often
published, so a file goes along only if it parses as what its name says.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spmd.errors import Error
from spmd.files import read_json, read_text
from spmd.train.data.tokenizer_files import (
    ADDED_TOKENS,
    AS_WRITTEN,
    CHAT_TEMPLATE,
    MAX_TOKENIZER_BYTES,
    SETTINGS,
    SPECIAL_TOKENS,
    TOKENIZER,
    TokenizerFiles,
    is_unnamed,
)

TOKENIZER_KEYS = (
    r"(bos|eos|unk|sep|pad|cls|mask|add_[be]os)_token|\w+_special_tokens|added_tokens_decoder|tokenizer_class|"
    r"model_max_length|max_len|add_prefix_space|chat_template|(padding|truncation)_side|do_lower_case|legacy|errors|"
    r"clean_up_tokenization_spaces"
)
GENERATION_KEYS = (
    r"\w+_token_id|transformers_version|_from_model_config|(max|min)_(length|new_tokens)|do_sample|temperature|"
    r"top_[kp]|num_beams|\w+_penalty|use_cache"
)


def _has_keys(pattern: str) -> Callable[[Path], bool]:
    return lambda path: not (content := read_json(path)) or any(re.fullmatch(pattern, key) for key in content)


def _object(path: Path) -> dict[str, Any]:
    content = json.loads(read_text(path, MAX_TOKENIZER_BYTES))
    return content if isinstance(content, dict) else {"": None}


def _is_vocabulary(path: Path) -> bool:
    return all(type(number) is int for number in _object(path).values())


def _is_merges(path: Path) -> bool:
    """Each line has two tokens of the tokenizer beside it."""
    vocab = _object(path.with_name(TOKENIZER))["model"]["vocab"]
    lines = read_text(path, MAX_TOKENIZER_BYTES).removesuffix("\n").split("\n")
    pairs = [line.split(" ") for line in lines[lines[0].startswith("#version") :] if line]
    return all(len(pair) == 2 and all(token in vocab for token in (*pair, "".join(pair))) for pair in pairs)


def _is_sentencepiece(path: Path) -> bool:
    """A protocol buffer of messages in the fields 1 to 5, which begins with a piece."""
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        return False
    data, at = path.read_bytes(), 0
    field = re.compile(rb"[\x0a\x12\x1a\x22\x2a]([\x80-\xff]{0,4}[\0-\x7f])")
    while header := field.match(data, at):
        at = header.end() + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[1]))
        if at >= len(data):
            break
    return at == len(data) and data[:3:2] == b"\n\n"


def _is_chat_template(path: Path) -> bool:
    return bool(re.search(r"\{[%{][^}]*\bmessages\b", read_text(path, MAX_TOKENIZER_BYTES)))


COMPANIONS: dict[str, Callable[[Path], bool]] = {
    # The run has built its tokenizer from this one.
    TOKENIZER: lambda path: True,
    SETTINGS: _has_keys(TOKENIZER_KEYS),
    SPECIAL_TOKENS: _has_keys(TOKENIZER_KEYS),
    ADDED_TOKENS: _is_vocabulary,
    "vocab.json": _is_vocabulary,
    "merges.txt": _is_merges,
    "tokenizer.model": _is_sentencepiece,
    "generation_config.json": _has_keys(GENERATION_KEYS),
    CHAT_TEMPLATE: _is_chat_template,
}


def companions(tokenizer: TokenizerFiles | None) -> tuple[dict[str, bytes], list[Path]]:
    """The content of those that parse, by their names, and the paths of the others."""
    if tokenizer is None:
        return {}, []
    found, refused = dict[str, bytes](), list[Path]()
    for path in filter(os.path.lexists, map(tokenizer.path.with_name, COMPANIONS)):
        try:
            if path.is_file() and COMPANIONS[path.name](path):
                found[path.name] = path.read_bytes()
        except (Error, OSError, ValueError, RecursionError):
            pass
        refused += [path] * (path.name not in found)
    if is_unnamed(tokenizer):
        settings = tokenizer.beside(SETTINGS) if SETTINGS in found else {}
        found[SETTINGS] = json.dumps(settings | {"tokenizer_class": f"{AS_WRITTEN}Fast"}, indent=2).encode() + b"\n"
    return found, refused
