"""Writes a report to a file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from spmd.errors import Error

FilePath = str | os.PathLike[str]


def require_writable(path: FilePath, option: str) -> None:
    """Finds out before the work what would otherwise fail after it."""
    folder = Path(path).parent
    if os.path.isdir(path):
        raise Error(f"{path} is a folder. Give {option} the name of a file.")
    if not os.path.isdir(folder):
        raise Error(f"There is no folder {folder}. Make it, or give {option} another path.")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise Error(f"{path} may not be written. Give {option} another path.")


def refuse_clashes(written: Mapping[str, FilePath | None], read: Iterable[FilePath | None]) -> None:
    """No file that a command writes, by its option, may be one that it reads or writes for another."""

    def identity(path: FilePath) -> object:
        return (os.stat(path).st_dev, os.stat(path).st_ino) if os.path.isfile(path) else os.path.realpath(path)

    taken = {identity(path) for path in read if path and os.path.isfile(path)}
    for option, path in written.items():
        if path and identity(path) in taken:
            raise Error(f"{option} would overwrite {path}, which this command uses. Give it a file of its own.")
        taken |= {identity(path)} if path else set()


def write_text(path: FilePath, text: str) -> None:
    try:
        Path(path).write_text(text, "utf-8", errors="backslashreplace")
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Give another path.") from None
