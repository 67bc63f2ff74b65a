"""The pieces that ops on sharded arrays ran in, and their collectives by line: as text, and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from spmd.report.page import frame, outer_page
from spmd.report.text import Aside, Heading, counted, listed, size_text, table
from spmd.report.view import View

MOST_SHOWN = 20
HEADS = "line", "collective", "times", "received"


class Ran(NamedTuple):
    """A piece that serves several sizes is shown at the first."""

    view: View
    runs: int

    @property
    def sources(self) -> list[str]:
        return [*map(str, sorted({row.step.source for row in self.view.rows if row.step.source}))]

    def __str__(self) -> str:
        sizes = counted(self.runs, "run"), counted(len(self.view.collectives), "collective")
        return f"{self.view.name}: {', '.join(sizes)}, {listed(self.sources, 3)}"


class Line(NamedTuple):
    """`bytes` is what the rank that receives the most does, added up over all the `times`."""

    source: str
    kind: str
    times: int
    bytes: int


def _title(pieces: Sequence[Ran], lines: Sequence[Line]) -> str:
    runs, size = counted(sum(x.runs for x in pieces), "run"), size_text(sum(x.bytes for x in lines))
    return f"{runs} of {counted(len(pieces), 'piece')}. A rank received {size}."


def _cells(line: Line) -> tuple[str, ...]:
    return line.source, line.kind, f"{line.times:,}", size_text(line.bytes)


def _busiest(pieces: Sequence[Ran]) -> tuple[list[Ran], list[str]]:
    ranked = sorted(pieces, key=lambda x: -x.runs * x.view.timeline.seconds)
    return ranked[:MOST_SHOWN], [f"and {len(ranked) - MOST_SHOWN} lighter ones"] * (len(ranked) > MOST_SHOWN)


def pieces_lines(pieces: Sequence[Ran], lines: Sequence[Line]) -> list[str]:
    (head, *body), (shown, rest) = table([HEADS, *map(_cells, lines)], right=(2, 3)), _busiest(pieces)
    return [Heading(_title(pieces, lines)), *[Aside(head)] * bool(body), *body, *map(str, shown), *rest]


def pieces_page(pieces: Sequence[Ran], lines: Sequence[Line]) -> str:
    shown, rest = _busiest(pieces)
    rows = (f"<tr>{''.join(f'<td>{escape(x)}</td>' for x in cells)}</tr>" for cells in (HEADS, *map(_cells, lines)))
    plans = (f"<details><summary>{escape(str(x))}</summary>{frame(x.view)}</details>" for x in shown)
    body = f"<p>{_title(pieces, lines)}</p><table>{''.join(rows)}</table>{''.join(plans)}<p>{''.join(rest)}</p>"
    return outer_page("Ops on sharded arrays", body)
