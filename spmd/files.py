"""Reads users' text and JSON files, however they were saved, and writes files that survive a crash."""

from __future__ import annotations

import codecs
import errno
import io
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from spmd.errors import Error

MAX_JSON_BYTES = 16 << 20
MAX_JSON_DEPTH = 100
CHUNK = 1 << 18
MARKS = {codecs.BOM_UTF8: "UTF-8-sig", codecs.BOM_UTF32_LE: "UTF-32", codecs.BOM_UTF32_BE: "UTF-32"}
MARKS |= {codecs.BOM_UTF16_LE: "UTF-16", codecs.BOM_UTF16_BE: "UTF-16"}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def read_text(path: Path, limit: int | None = None) -> str:
    return "".join(text_chunks(path, limit))


@contextmanager
def opened(path: Path, limit: int | None = None) -> Iterator[BinaryIO]:
    try:
        # A pipe or a device might never end.
        if not stat.S_ISREG((facts := path.stat()).st_mode):
            raise Error(f"{path} is no regular file. Check the path.")
        if limit and facts.st_size > limit:
            raise Error(f"{path} is larger than the limit of {limit >> 20} MiB. Check that it is the right file.")
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            yield file
    except OSError as error:
        advice = "Check the path." if error.strerror else "It is damaged, or not what its name says."
        raise Error(f"Cannot read {path}: {error.strerror or error}. {advice}") from None


def text_chunks(
    path: Path,
    limit: int | None = None,
    encoding: str | None = None,
    unpacked: Callable[[BinaryIO], Any] = lambda file: file,
    advice: str = "Save it as UTF-8.",
) -> Iterator[str]:
    """By default UTF-8. A byte-order mark overrules the `encoding`. Line ends become `\\n`."""
    with opened(path, limit) as file:
        raw = io.BufferedReader(unpacked(file))
        encoding = next((name for mark, name in MARKS.items() if raw.peek(4).startswith(mark)), encoding or "UTF-8")
        try:
            with io.TextIOWrapper(raw, encoding) as text:
                while chunk := text.read(CHUNK):
                    if "\0" in chunk:
                        raise Error(f"{path} has NUL bytes, so it is binary or UTF-16 without a mark. {advice}")
                    yield chunk
        except UnicodeError as error:
            start, end = getattr(error, "start", 0), getattr(error, "end", 0)
            near = getattr(error, "object", b"")[max(start - 20, 0) : end + 10]
            raise Error(f"{path} is not {encoding.removesuffix('-sig')} text, near {near!r}. {advice}") from None
        except LookupError:
            raise Error(
                f"There is no text encoding {encoding!r}. Give one such as utf-8, cp1252 or shift_jis."
            ) from None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise Error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}). Correct it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} must hold one JSON object, not a {type(content).__name__}.")
    refuse_deep(content, path)
    return content


def refuse_deep(content: Any, path: Path) -> None:
    level = [content]
    for _ in range(MAX_JSON_DEPTH):
        inner = (x for outer in level for x in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [x for x in inner if isinstance(x, dict | list)]):
            return
    raise Error(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH}. Check that it is the right file.")


def require_within(folder: Path, path: Path) -> None:
    """Refuses a link that leads out of a folder which may have come from a stranger."""
    home, target = (Path(os.path.realpath(x)) for x in (folder, path))
    if not target.is_relative_to(home):
        raise Error(f"{path} is a link that leads out of {folder}. Put the file itself there, or a hard link to it.")


def is_stream(path: Path) -> bool:
    """A pipe, a device, or a descriptor such as /dev/stdout. It can be written to, but not replaced."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. Unless the writing fails, that file then takes the place of `path` in one step."""
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".spmd-{os.urandom(8).hex()}{path.suffix}"
    try:
        if is_stream(path):
            yield path
            return
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Give another path.") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def append_line(path: Path, line: str) -> None:
    """Adds the whole line or nothing, and never to the end of another."""
    if is_stream(path):
        with path.open("a", encoding="utf-8") as stream:
            print(line, file=stream)
        return
    with path.open("a+b", buffering=0) as file:
        size, data = file.seek(0, os.SEEK_END), line.encode() + b"\n"
        file.seek(max(size - 1, 0))
        data = data if file.read(1) in (b"", b"\n") else b"\n" + data
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes the folder's entries survive a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


FilePath = str | os.PathLike[str]


def write_text(path: FilePath, text: str) -> None:
    """Whole or not at all."""
    with replacing(Path(path)) as scratch:
        scratch.write_text(text, "utf-8", errors="backslashreplace")
