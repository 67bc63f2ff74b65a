"""Refuses, before any work, an output that cannot be written or that would take the place of an input or an output."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from spmd.errors import Error
from spmd.files import FilePath, is_stream

# How a page, a trace, a log, a saved plan and exported layouts begin.
REPORT = re.compile(rb'<!doctype html>|\{\s*"(traceEvents|step)":|\{\s*"format":\s*"spmd |\Z')


def require_writable(path: FilePath, option: str) -> None:
    """A file is replaced by a new one beside it, so its folder must be writable too."""
    folder = real(path).parent
    if os.path.isdir(path):
        raise Error(f"{path} is a folder. Give {option} the name of a file.")
    if is_stream(Path(path)):
        return
    if not os.path.isdir(folder):
        raise Error(f"There is no folder {Path(path).parent}. Make it, or give {option} another path.")
    if not all(os.access(x, os.W_OK) for x in (path, folder) if os.path.exists(x)):
        raise Error(f"{path} may not be written. Give {option} another path.")


def require_writable_folder(folder: Path, option: str) -> None:
    """It need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"{option} cannot write in {folder}, as {nearest} is no writable folder. Give another.")


def refuse_clashes(written: Mapping[str, FilePath | None], read: Iterable[FilePath | None]) -> None:
    """`written` has the outputs by their options. A folder that is `read` stands for all in it but earlier reports."""
    inputs = [path for path in read if path]
    folders = [real(path) for path in inputs if os.path.isdir(path)]
    # An entry may be a link to a file elsewhere, or have another name there.
    entries = [entry for folder in folders for entry in _entries(folder)]
    taken, held = {*map(_identity, inputs)}, {*map(_identity, entries)}
    for option, path in written.items():
        if not path or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)):
            continue
        is_held = _identity(path) in held or any(_is_within(path, folder) for folder in folders)
        if _identity(path) in taken or (is_held and os.path.isfile(path) and not REPORT.match(_start(path))):
            raise Error(f"{option} would overwrite {path}, which this command uses. Give it a path of its own.")
        # The user's code may import or load any of these, and spmd cannot know which before it has run.
        if os.path.isfile(path) and (real(path).suffix == ".py" or b"\0" in _start(path)):
            raise Error(f"{option} would overwrite {path}, which holds code or binary data. Give it a path of its own.")
        taken.add(_identity(path))


def real(path: FilePath) -> Path:
    return Path(os.path.realpath(path))


def _is_within(path: FilePath, folder: FilePath) -> bool:
    """Whether the path lies in the folder or is that folder, by its name or by where it leads."""
    entry = Path(os.path.normpath(real(Path(path).parent) / Path(path).name))
    return real(path).is_relative_to(real(folder)) or entry.is_relative_to(real(folder))


def _identity(path: FilePath) -> object:
    try:
        facts = os.stat(path)
    except OSError:
        return real(path)
    return facts.st_dev, facts.st_ino


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _start(path: FilePath) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 12)
    except OSError:
        return b"unreadable"


def profile_files(cluster: str | None) -> list[Path]:
    return [Path(cluster)] if cluster and os.path.isfile(cluster) else []
