"""Sizes, times and tables as text that fits a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

WIDTH = 80
# Two spaces, which keep their width where a line is wrapped.
GAP = "  "


class Styled(str):
    """A line that a terminal may show in colour. `code` is its ANSI style."""

    code = ""


class Heading(Styled):
    code = "1"


class Traffic(Styled):
    code = "33"


class Aside(Styled):
    code = "2"


class Alarm(Styled):
    code = "1;31"


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def time_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(items: Iterable[object], most: int) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot move the cursor or start a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table(rows: Sequence[Sequence[object]], indent: str = "  ", right: Iterable[int] = ()) -> list[str]:
    """The columns numbered in `right` are set flush right."""
    cells, flush = [[printable(str(cell)) for cell in row] for row in rows], set(right)
    widths = [max(map(columns, column)) for column in zip(*cells)]

    def padded(cell: str, index: int) -> str:
        padding = " " * (widths[index] - columns(cell))
        return padding + cell if index in flush else cell + padding

    return [(indent + GAP.join(padded(cell, i) for i, cell in enumerate(row))).rstrip() for row in cells]


def wrapped(text: str, indent: str, hang: str | None = None) -> list[str]:
    """The lines after the first start with `hang`. A number stays with its unit."""
    text, hang = printable(text), indent if hang is None else hang
    if columns(indent + text) <= WIDTH:
        return [indent + text]
    lines, line, is_empty = [], indent, True
    for space, word in re.findall(r"( *)(\S+(?: (?:[KMGT]i)?B\b\S*| [mu]?s\b\S*)?)", text):
        if not is_empty and columns(line + space + word) > WIDTH:
            lines.append(line)
            line, is_empty = hang, True
        line, is_empty = line + space * (not is_empty) + word, False
        while columns(line) > WIDTH:
            cut = next(i for i in range(min(len(line), WIDTH), 0, -1) if columns(line[:i]) <= WIDTH)
            lines.append(line[:cut])
            line = hang + line[cut:]
    return [*lines, line]


def fitted(lines: Iterable[str]) -> Iterator[str]:
    """Each line within the width, in its own style. What is left over goes on below, further in."""
    for line in lines:
        text = line.lstrip(" ")
        indent = " " * min(len(line) - len(text), WIDTH // 2)
        yield from map(type(line), wrapped(text, indent, indent + "    "))


def joined(lines: Iterable[str], colour: bool = False) -> str:
    return "\n".join(f"\x1b[{x.code}m{x}\x1b[0m" if colour and isinstance(x, Styled) else x for x in fitted(lines))
