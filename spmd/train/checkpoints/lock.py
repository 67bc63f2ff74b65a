"""Lets one job at a time write in a folder. The system frees a lock when its process ends, however that happens."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spmd.errors import Error
from spmd.train.defaults import hub_library

LOCK = ".spmd.lock"
# A program that saves to ever new folders holds the latest few, and so does not run out of open files.
MOST_KEPT = 16


class FolderLock:
    """Makes the folder and holds it. If it is released while still empty, a folder that it made goes again."""

    def __init__(self, folder: Path) -> None:
        library, self._path, self._process = hub_library("filelock"), folder.absolute() / LOCK, os.getpid()
        self._made = [path for path in self._path.parents if not os.path.lexists(path)]
        self._lock = library.FileLock(self._path, timeout=0, thread_local=False)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except library.Timeout:
            raise Error(f"Another job is writing to {folder}. Wait for it to end, or give another folder.") from None
        self._file = self._path.stat()

    @property
    def is_held(self) -> bool:
        """Not after a fork, nor once the folder has been removed."""
        with suppress(OSError):
            return self._process == os.getpid() and os.path.samestat(self._file, self._path.stat())
        return False

    def release(self) -> None:
        with suppress(OSError):
            if self.is_held:
                self._path.unlink()
        if self._process == os.getpid():
            self._lock.release()
            with suppress(OSError):
                for folder in self._made:
                    folder.rmdir()


_kept: dict[str, FolderLock] = {}
_busy: set[str] = set()
_guard = threading.Lock()


@contextmanager
def kept(folder: Path) -> Iterator[None]:
    """Holds the folder for this thread in the block, and for this process until it ends."""
    with _guard:
        if (key := os.path.realpath(folder)) in _busy:
            raise Error(f"Another thread is saving to {folder}. Save from one thread at a time.")
        if (lock := _kept.pop(key, None)) and not lock.is_held:
            lock.release()
        _kept[key] = lock if lock and lock.is_held else FolderLock(folder)
        _busy.add(key)
        for old in [old for old in [*_kept][:-MOST_KEPT] if old not in _busy]:
            _kept.pop(old).release()
    try:
        yield
    finally:
        _busy.remove(key)


@atexit.register
def _release_kept() -> None:
    while _kept:
        _kept.popitem()[1].release()
