"""A folder of checkpoints: `step-00000010/` and its kin. A checkpoint has such a name only once it is whole."""

from __future__ import annotations

import itertools
import re
import shutil
from pathlib import Path

from spmd.errors import Error
from spmd.files import sync_folder
from spmd.train.checkpoint_index import INDEX

UNFINISHED = ".unfinished"


def place_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def rank_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"rank-{rank:05d}.safetensors"


def steps_in(folder: Path) -> list[int]:
    """The newest first."""
    try:
        names = [entry.name for entry in folder.iterdir()] if folder.exists() else []
    except OSError as error:
        raise Error(f"Cannot list {folder}: {error.strerror}. Give a folder for checkpoints.") from None
    found = (re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,17})", name) for name in names)
    return sorted((int(match[1]) for match in found if match), reverse=True)


def candidates(folder: Path) -> list[Path]:
    """The folder's checkpoints with the newest first, or the folder itself if it is one."""
    found = [place_of(folder, step) for step in steps_in(folder)] or [folder] * (folder / INDEX).is_file()
    if not found:
        raise Error(f"There is no checkpoint in {folder}. Give the folder that was saved to.")
    return found


def begin(folder: Path) -> None:
    """Makes an empty place to write in, in place of what an interrupted save left."""
    folder.mkdir(parents=True, exist_ok=True)
    discard(folder)
    (folder / UNFINISHED).mkdir()


def discard(folder: Path) -> None:
    if (folder / UNFINISHED).is_symlink():
        (folder / UNFINISHED).unlink()
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)


def commit(folder: Path, step: int) -> None:
    sync_folder(folder / UNFINISHED)
    (folder / UNFINISHED).rename(place_of(folder, step))
    sync_folder(folder)


def keep_newest(folder: Path, count: int) -> None:
    """An old one loses its name first, so that no half of it is ever taken for a checkpoint."""
    for step in steps_in(folder)[count:]:
        discard(folder)
        place_of(folder, step).rename(folder / UNFINISHED)
    discard(folder)


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the later checkpoints. What is left of them stays for the user to look at."""
    for place in (place_of(folder, later) for later in steps_in(folder) if later > step):
        names = (place.with_name(f"{place.name}.damaged-{number}") for number in itertools.count(1))
        place.rename(next(name for name in names if not name.exists()))
