"""A folder of checkpoints: `step-00000010/` and its kin. A checkpoint has such a name only once it is whole."""

from __future__ import annotations

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from spmd.errors import Error
from spmd.files import sync_folder
from spmd.train.checkpoints.index import INDEX, read_index

UNFINISHED = ".unfinished"
STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,17})")
OWN_FILE = re.compile(rf"{re.escape(INDEX)}|rank-[0-9]{{5,7}}\.safetensors")


def place_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def rank_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"rank-{rank:05d}.safetensors"


def named_steps(folder: Path) -> list[int]:
    """Of all that has a checkpoint's name, with the newest first."""
    try:
        names = [entry.name for entry in folder.iterdir()] if folder.exists() else []
    except OSError as error:
        raise Error(f"Cannot list {folder}: {error.strerror}. Give a folder for checkpoints.") from None
    return sorted((int(match[1]) for match in map(STEP.fullmatch, names) if match), reverse=True)


def steps_in(folder: Path) -> list[int]:
    """Of its checkpoints, whole or damaged, with the newest first. A folder with only the user's files is none."""

    def is_checkpoint(place: Path) -> bool:
        try:
            with os.scandir(place) as entries:
                return any(OWN_FILE.fullmatch(entry.name) for entry in entries)
        except OSError as error:
            return not isinstance(error, NotADirectoryError | FileNotFoundError)

    return [step for step in named_steps(folder) if is_checkpoint(place_of(folder, step))]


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
    """Removes the files of an unfinished save. Anything else under that name is the user's, and gets another."""
    if (unfinished := folder / UNFINISHED).is_dir() and not unfinished.is_symlink():
        for file in [file for file in unfinished.iterdir() if OWN_FILE.fullmatch(file.name) and not file.is_dir()]:
            file.unlink()
        if not any(unfinished.iterdir()):
            unfinished.rmdir()
    if os.path.lexists(unfinished):
        _set_aside(unfinished, "kept")


def commit(folder: Path, step: int) -> None:
    sync_folder(folder / UNFINISHED)
    (folder / UNFINISHED).rename(place_of(folder, step))
    sync_folder(folder)


def keep_newest(folder: Path, count: int) -> None:
    """Removes the older ones' indexes and the files that those list. Nothing else is known to be spmd's."""
    indexed = list[tuple[Path, list[Path]]]()
    for place in (place_of(folder, step) for step in steps_in(folder)):
        with suppress(Error):
            indexed.append((place, [place / INDEX, *(rank_file(place, rank) for rank in read_index(place).crcs)]))
    for place, files in (entry for entry in indexed[count:] if not entry[0].is_symlink()):
        discard(folder)
        if {*place.iterdir()} <= {*files}:
            # It loses its name first, so that no half of it is ever taken for a checkpoint.
            place.rename(folder / UNFINISHED)
        else:
            # The index goes last, so that the next save can finish this.
            for file in reversed(files):
                file.unlink(missing_ok=True)
    discard(folder)


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the later checkpoints. What is left of them stays for the user to look at."""
    for later in (later for later in steps_in(folder) if later > step):
        _set_aside(place_of(folder, later), "damaged")


def _set_aside(path: Path, label: str) -> None:
    names = (path.with_name(f"{path.name}.{label}-{number}") for number in itertools.count(1))
    path.rename(next(name for name in names if not os.path.lexists(name)))
