"""Why a tensor has its layouts, and why a collective is there."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from spmd.errors import Error, suggest
from spmd.report.origins import Origins
from spmd.report.text import Heading, counted, listed, size_text, time_text, wrapped
from spmd.report.view import Row, View

MOST_READERS, MOST_MATCHES = 4, 3


class Reason(NamedTuple):
    """Each of `facts` is a label and its lines."""

    title: str
    facts: dict[str, list[str]]

    def lines(self) -> list[str]:
        lines: list[str] = [Heading(self.title)]
        for label, own in self.facts.items():
            for index, line in enumerate(own):
                lines += wrapped(line, f"  {'' if index else label:<8}", " " * 12)
        return lines

    def as_json(self) -> dict[str, Any]:
        return {"title": self.title} | {label.lower(): own for label, own in self.facts.items()}


def reason_for(view: View, subject: str | int) -> Reason:
    """`subject` is a collective's number, or a tensor's name or the end of it."""
    origins, text = Origins(view), str(subject).strip()
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        if not 0 <= int(text) < (count := len(view.collectives)):
            known = f"Give a number from 0 to {count - 1}, or" if count else "It has none; give"
            raise Error(f"The plan has no collective {text}. {known} a tensor's name.")
        return _of_collective(view, origins, view.collectives[int(text)][0])
    names = aliases(view, origins)
    first, *others = _matches(str(subject), names)
    reason = _of_tensor(view, origins, view.original(names[first]))
    return reason._replace(facts=reason.facts | {"Also": [f"matched {listed(others, MOST_MATCHES)}"] * bool(others)})


def aliases(view: View, origins: Origins) -> dict[str, int]:
    """Every name by which a slot is known: its own, a result's path, or that of a layout given for it."""
    found = dict(view.program.inputs)
    for slot in view.makers:
        found.setdefault(view.program.slots[slot].name, slot)
    for slot, pin in origins.pins.items():
        found.setdefault(pin.name, slot)
    found |= {name: slot for name, slot in view.program.outputs.items() if name not in found}
    return found | view.program.by_path(found)


def _matches(text: str, names: Iterable[str]) -> list[str]:
    if text in names:
        return [text]
    # A folded row of the summary, such as h.0-11.weight, stands for its first layer.
    pattern = re.sub(r"(?<=\.)(\d+)[-,][-,\d]*(?:\d|,\.\.\.)(?=\.|$)", r"\1", text)
    found = [x for x in names if f".{x}".endswith(f".{pattern}")]
    if found := found or [x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"*.{pattern}")]:
        return found
    tails = dict.fromkeys(".".join(name.split(".")[-text.count(".") - 1 :]) for name in names)
    raise Error(f"The plan has no tensor {text!r}. {suggest(text, tails)} A collective is asked for by its number.")


def _line(view: View, row: Row) -> list[str]:
    source, phase = row.step.source, ", in the backward pass" * row.step.backward
    return [f"{source}{phase}", *filter(None, [view.code(source)])] if source else []


def _made(view: View, slot: int) -> str:
    row, layout = view.makers.get(slot), view.program.slots[slot].layout
    where = f" on {view.holders(layout.mesh)}" * (len(view.meshes) > 1)
    return f"by {row.place if row else 'the caller'}, as [{layout}]{where}"


def _needs(view: View, slots: Iterable[int]) -> list[str]:
    lines = []
    for slot in slots:
        users = list(dict.fromkeys(row.place for row in view.readers[slot] if not row.hop))
        users += [f"the result {view.results[slot]}"] if slot in view.results else []
        maker = view.makers.get(slot)
        through = f", through collective {maker.number}" if maker and maker.number is not None else ""
        lines += [f"as {view.layout_text(slot)} by {listed(users, MOST_READERS)}{through}"] * bool(users)
    return lines


def _of_collective(view: View, origins: Origins, row: Row) -> Reason:
    collective, (source,), (target,) = view.program.collectives[row.number or 0], row.step.reads, row.step.writes
    often = f", {counted(row.rounds, 'time')} a step" * (row.rounds > 1)
    facts = {
        "Line": _line(view, row),
        "Moves": [
            f"{collective.tensor}, {view.type_text(source)}: {view.layout_text(source)} -> {view.layout_text(target)}"
        ],
        "Cost": [f"a rank receives {size_text(collective.bytes)} in {time_text(row.seconds)}, {row.lane}{often}"],
        "Bucket": [view.buckets[row.number]] if row.number in view.buckets else [],
        "Reason": [collective.why],
        "Made": [_made(view, view.original(source))],
        "Needed": _needs(view, view.copies(target)),
        "Given": origins.of_collective(row),
    }
    return Reason(f"Collective {row.number}: {row.title}", facts)


def _of_tensor(view: View, origins: Origins, slot: int) -> Reason:
    copies, maker = view.copies(slot), view.makers.get(slot)
    moves = [row for x in copies[1:] if (row := view.makers[x]).number is not None]
    facts = {
        "Line": _line(view, maker) if maker else [],
        "Size": [f"a rank holds at most {size_text(view.program.slots[slot].nbytes)}"],
        "Made": [_made(view, slot)],
        "Needed": _needs(view, copies),
        "Moved": [
            f"by collective {row.number}, {row.title}, to {view.layout_text(row.step.writes[0])}" for row in moves
        ],
        "Given": list(dict.fromkeys(sentence for x in copies for sentence in origins.of_slot(x))),
    }
    return Reason(f"Tensor {view.program.slots[slot].name}: {view.type_text(slot)}", facts)
