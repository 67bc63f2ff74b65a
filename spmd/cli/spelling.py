"""Finds the file, function or model that a mistyped name probably means."""

from __future__ import annotations

import difflib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from spmd.errors import Error
from spmd.train.presets import PRESETS

# A folder with more entries than this is searched only that far.
MOST_ENTRIES = 2000


def check_target(target: str) -> None:
    """Refuses a function or a model that is not there, if something like it is."""
    if target in PRESETS or os.path.exists(target):
        return
    if match := re.fullmatch(r"(.+?)(?:\.py[:.]+|:+)(\w+)(?:\(\))?|(.+)\.py", target):
        file, name = f"{match[1] or match[3]}.py", f":{match[2]}" if match[2] else ""
        meant = file if os.path.isfile(file) else near_file(file) or near_file(file[:-3].replace(".", "/") + ".py")
        if meant and meant + name != target:
            raise Error(f"There is no {target}. Did you mean {meant}{name}?")
    elif target.endswith(".json"):
        if not os.path.exists(os.path.expanduser(target)):
            check_file(target)
            raise Error(f"There is no file or folder {target!r}. Give a saved plan, a config.json or a model's name.")
    elif "/" not in target:
        starts = [name for name in PRESETS if len(target) > 4 and name.startswith(target.lower())]
        if near := starts or difflib.get_close_matches(target.lower(), PRESETS, n=1, cutoff=0.75):
            raise Error(f"There is no model {target!r}. Did you mean {' or '.join(near)}?")


def check_file(path: str) -> None:
    if not os.path.exists(path) and (meant := near_file(path)):
        raise Error(f"There is no file {path}. Did you mean {meant}?")


def near_file(path: str) -> str | None:
    """A file whose path differs by a slip in each part, or that lies one folder further down."""
    found = Path()
    for part in Path(path).parts:
        found /= part if os.path.exists(found / part) else _nearest(part, _entries(found)) or part
    below = (Path(folder, path) for folder in _entries(Path()))
    return next((str(file) for file in itertools.chain([found], below) if os.path.isfile(file)), None)


def _entries(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in itertools.islice(entries, MOST_ENTRIES))
    except (OSError, ValueError):
        return []


def _nearest(name: str, known: Iterable[str]) -> str | None:
    lowered = {entry.lower(): entry for entry in known}
    return next((lowered[x] for x in difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.8)), None)
