"""Reads users' text and JSON files, however they were saved."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from spmd.errors import Error

MAX_JSON_BYTES = 16 << 20


def read_text(path: Path, limit: int | None = None) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Line ends become `\\n`."""
    try:
        if limit and path.stat().st_size > limit:
            raise Error(f"{path} is larger than the limit of {limit >> 20} MiB. Check that it is the right file.")
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = path.read_text("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError as error:
        raise Error(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise Error(f"{path} has NUL bytes, so it is binary or UTF-16 without a mark. Save it as UTF-8.")
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}). Correct it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} must hold one JSON object, not a {type(content).__name__}.")
    return content
