"""Users' data files as a stream of records, so that a file of any size takes little memory."""

from __future__ import annotations

import csv
import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spmd.errors import Error, nearest
from spmd.files import opened, text_chunks
from spmd.train.defaults import hub_library

MAX_RECORD = 64 << 20
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
JSON, TABLES, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab"), (".parquet", ".pq")
TEXTS = (".txt", ".text", ".md")
UNREAD = re.compile(
    r"\.(arrow|feather|avro|orc|xls[xmb]?|ods|docx?|pdf|rtf|xml|ya?ml|db|sqlite3?|pkl|zip|tar|tgz|bz2|xz)"
)
# What lies beside the data in a dataset's folder.
NO_DATA = re.compile(r"(?i)[._].*|(readme|licen[cs]e|changelog)(\..*)?|(dataset_(infos?|dict)|state)\.json")
MESSAGES, PROMPT, COMPLETION = "messages", "prompt", "completion"
# A title may stand above a table's header.
DELIMITERS, HEADER_LINES = ",;\t|", 20
PARQUET_ROWS = 64


class Reading(NamedTuple):
    """`key` is the column that has the text."""

    key: str = "text"
    encoding: str | None = None


class Record(NamedTuple):
    """`at` says where it is, for a message. It has the columns that are trained on, and no others."""

    at: str
    columns: dict[str, Any]


def data_files(names: Iterable[Path], flag: str) -> list[Path]:
    """The files of a folder or a glob come in the order of their paths."""
    found: list[Path] = []
    for name in (Path(os.path.expanduser(name)) for name in names):
        matches = [name] if os.path.exists(name) else sorted(map(Path, glob.glob(str(name), recursive=True)))
        files = [file for x in matches for file in (_in_folder(x) if os.path.isdir(x) else [x])]
        if not files and os.path.isdir(name):
            kinds = ", ".join((*JSON, *TABLES, *PARQUET, *TEXTS))
            raise Error(f"{name} has no file that ends in {kinds}. Give {flag} its files by a glob.")
        if not files or not all(map(os.path.isfile, files)):
            missing = next((file for file in files if not os.path.isfile(file)), name)
            raise Error(f"There is no file {missing}. Give {flag} a file, a folder or a glob.")
        found += dict.fromkeys(files)
    return found


def _in_folder(folder: Path) -> list[Path]:
    known = (x for x in folder.rglob("*") if _suffix(x) in (*JSON, *TABLES, *PARQUET, *TEXTS) and not x.is_dir())
    return sorted(x for x in known if not any(map(NO_DATA.fullmatch, x.relative_to(folder).parts)))


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def has_records(path: Path) -> bool:
    return _suffix(path) in (*JSON, *TABLES, *PARQUET)


def _chunks(path: Path, reading: Reading) -> Iterator[str]:
    def decompressed(file: Any) -> Any:
        return hub_library("pyarrow").input_stream(file, compression) if compression else file

    compression = COMPRESSIONS.get(path.suffix.lower())
    advice = "Name its encoding with --encoding, such as cp1252, or save it as UTF-8."
    return text_chunks(path, None, reading.encoding, decompressed, advice)


def plain_text(path: Path, reading: Reading) -> Iterator[str]:
    """Blank lines around the text depend on the editor, and must not change the batches."""
    if UNREAD.fullmatch(_suffix(path)):
        raise Error(
            f"spmd does not read {_suffix(path)} files, such as {path}. Save it as JSONL, CSV, Parquet or .txt."
        )
    blank, has_begun = list[str](), False
    for chunk in _chunks(path, reading):
        if not has_begun:
            _refuse_records(chunk := chunk.lstrip(), path, reading.key)
        if text := chunk.rstrip():
            yield from (*blank, text)
            blank, has_begun = [], True
        blank.append(chunk[len(text) :])
    if not has_begun:
        raise Error(f"{path} has no text. Check that it is the right file.")
    yield "\n"


def _refuse_records(start: str, path: Path, key: str) -> None:
    if re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', start):
        raise Error(f"{path} holds JSON, which is no text to train on. Give it a name that ends in .jsonl or .json.")
    for names in (_cells(start.partition("\n")[0], delimiter) for delimiter in DELIMITERS):
        if len(names) > 1 and all(re.fullmatch(r"[\w.-]*", x) for x in names) and _wanted(names, key):
            raise Error(f"{path} holds a table, which is no text to train on. Give it a name that ends in .csv.")


def records(path: Path, reading: Reading) -> Iterator[Record]:
    suffix = _suffix(path)
    for at, found in (_json if suffix in JSON else _table if suffix in TABLES else _parquet)(path, reading):
        if not isinstance(found, dict):
            raise Error(f'{at} is no JSON object. Write one like {{"{reading.key}": "..."}} on each line.')
        # Where records of several kinds share a table, each leaves the others' columns empty.
        names = _wanted([x for x in found if found[x] not in (None, "")], reading.key) or _wanted(found, reading.key)
        if not names:
            raise _missing(at, found, reading.key)
        if any(
            (columns := {role: found[name] for role, name in names.items()})[role] not in (None, "") for role in names
        ):
            yield Record(at, columns)


def _wanted(names: Iterable[str], key: str) -> dict[str, str]:
    """The columns to train on, each as it is spelt here."""
    spelt = {name.strip().casefold(): name for name in names} | {name: name for name in names}
    spelt |= {key: spelt[key.casefold()]} if key not in spelt and key.casefold() in spelt else {}
    choices = [[key], *[[MESSAGES], [PROMPT, COMPLETION]] * (key == Reading().key)]
    return next(({role: spelt[role] for role in roles} for roles in choices if {*roles} <= spelt.keys()), {})


def _missing(at: str, names: Iterable[str], key: str) -> Error:
    listed = [*names]
    others = f", no {MESSAGES!r}, and no {PROMPT!r} with {COMPLETION!r}" * (key == Reading().key)
    meant = f" Did you mean {near!r}?" if (near := nearest(key, listed)) else ""
    found = ", ".join(f"{name!r:.40}" for name in listed[:50]) + ", ..." * (len(listed) > 50) or "none"
    return Error(f"{at} has no {key!r}{others}. Its columns are {found}. Name one with --text-key.{meant}")


def _lines(path: Path, reading: Reading) -> Iterator[str]:
    begun = ""
    for chunk in _chunks(path, reading):
        # Not splitlines, which would also cut at characters that a cell may hold.
        first, *rest = chunk.split("\n")
        if len(begun := begun + first) > MAX_RECORD:
            raise Error(f"{path} has a line past the limit of {MAX_RECORD:,} characters. Write a record on each line.")
        if rest:
            yield from (f"{line}\n" for line in (begun, *rest[:-1]))
            begun = rest[-1]
    yield begun


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _table(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    """The header is the first line that names a wanted column, and shows the delimiter."""
    lines, delimiters = _lines(path, reading), DELIMITERS if _suffix(path) == ".csv" else f"\t{DELIMITERS}"
    first = [*itertools.islice(lines, HEADER_LINES)]
    headers = ((n, x) for n, line in enumerate(first) for x in delimiters if _wanted(_cells(line, x), reading.key))
    if (header := next(headers, None)) is None:
        line = next((line for line in first if line.strip()), "")
        raise _missing(str(path), filter(None, _cells(line, max(delimiters, key=line.count))), reading.key)
    csv.field_size_limit(MAX_RECORD)
    # A space after the delimiter is part of a text, unless the header has one too.
    is_spaced, rest = f"{header[1]} " in first[header[0]], itertools.chain(first[header[0] :], lines)
    rows = csv.reader(rest, delimiter=header[1], skipinitialspace=is_spaced, strict=True)
    at = f"{path}, line {header[0] + 1},"
    advice = "Put a cell that has a delimiter, a line end or a quote between quotes, and double its own."
    try:
        names = [name.strip() for name in next(rows)]
        if twice := [name for name in _wanted(names, reading.key).values() if names.count(name) > 1]:
            raise Error(f"{at} has two columns named {twice[0]!r}. Rename one.")
        width = max(place for place, name in enumerate(names, 1) if name)
        while (at := f"{path}, line {header[0] + rows.line_num + 1},") and (row := next(rows, None)) is not None:
            if not "".join(row).strip() or [cell.lstrip("\ufeff").strip() for cell in row] == names:
                continue
            if len(row) < width or any(row[width:]):
                raise Error(f"{at} has {len(row)} cells, and the header has {width}. {advice}")
            yield at, {name: _parsed(cell) for name, cell in zip(names, row)}
    except csv.Error as error:
        raise Error(f"{at} is no valid row ({error}). {advice}") from None


def _parsed(cell: str) -> Any:
    """A table holds a conversation as JSON."""
    try:
        return json.loads(cell) if re.match(r'\s*\[\s*\{\s*"', cell) and '"role"' in cell else cell
    except (ValueError, RecursionError):
        return cell


def _json(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    """Values that follow each other, or the items of an array, on however many lines."""
    chunks, decoder = _chunks(path, reading), json.JSONDecoder()
    # Files that were joined with cat keep their byte-order marks.
    gap, text, place, line, count, is_open = re.compile(r"[\s\ufeff,]*"), "", 0, 1, 0, False
    is_array: bool | None = None
    while True:
        start = gap.match(text, place).end()  # type: ignore[union-attr]
        line, place, fault = line + text.count("\n", place, start), start, None
        if (mark := text[place : place + 1]) == "[]"[is_open] and is_array is not False:
            is_array, is_open, place = True, not is_open, place + 1
            continue
        at = f"{path}, line {line}," + f" record {count + 1}," * is_open
        if mark:
            is_array = bool(is_array)
            try:
                found, place = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                fault = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                # What fails before the last line end does not fail for want of more text.
                chunks = chunks if getattr(error, "pos", 0) > text.rfind("\n") else iter(())
            else:
                line, count = line + text.count("\n", start, place), count + 1
                yield at, found
                continue
        if len(text := text[place:]) > MAX_RECORD:
            raise Error(f"{at} has a record past the limit of {MAX_RECORD:,} characters. Check that it ends.")
        if not (more := _at_least(len(text), chunks)):
            if fault or is_open:
                cause = fault or "the array does not end"
                raise Error(
                    f"{at} is not valid JSON ({cause}). Write one JSON object on each line, or an array of them."
                )
            return
        text, place = text + more, 0


def _at_least(size: int, chunks: Iterator[str]) -> str:
    """So that a long record is parsed anew only each time that its text has doubled."""
    found = next(chunks, "")
    while len(found) < size and (more := next(chunks, "")):
        found += more
    return found


def _parquet(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() in COMPRESSIONS:
        raise Error(f"{path} is Parquet inside another compression, and cannot be read in parts. Decompress it.")
    parquet, failure = hub_library("pyarrow.parquet"), hub_library("pyarrow").ArrowException
    with opened(path) as raw:
        try:
            file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            if not _wanted(names := file.schema_arrow.names, reading.key):
                raise _missing(str(path), names, reading.key)
            roles = {reading.key.casefold(), MESSAGES, PROMPT, COMPLETION}
            columns = [name for name in names if name.strip().casefold() in roles]
            batches = file.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number},", _without_nulls(row)
        except (failure, OSError, UnicodeError) as error:
            raise Error(f"{path} is no whole Parquet file ({error}). Save or fetch it again.") from None


def _without_nulls(x: Any, depth: int = 0) -> Any:
    """Parquet gives each message every key that any message has."""
    if isinstance(x, dict):
        return {
            key: _without_nulls(y, depth + 1) for key, y in x.items() if y is not None or not depth or key == "content"
        }
    return [_without_nulls(y, depth) for y in x] if isinstance(x, list) else x
