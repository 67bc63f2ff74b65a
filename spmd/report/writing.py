"""Writes a report to a file."""

from __future__ import annotations

import os
from pathlib import Path

from spmd.files import replacing

FilePath = str | os.PathLike[str]


def write_text(path: FilePath, text: str) -> None:
    """Whole or not at all."""
    with replacing(Path(path)) as scratch:
        scratch.write_text(text, "utf-8", errors="backslashreplace")
