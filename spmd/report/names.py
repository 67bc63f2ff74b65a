"""What the paths of a plan's arguments tell: which are layers, and which are trees with the same leaves."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spmd.errors import ranges_text
from spmd.planner.program import Program

LONGEST_NAME, MOST_RANGES = 32, 4
_NUMBERED = re.compile(r"([^.]+)\.([0-9]{1,9})(?:-([0-9]{1,4})(?=\.))?(?=\.|$)")
_FOLDED = re.compile(r".*?\.\d[-,\d]*(?:\.\.\.)?\.(?=[^.\d])")


def layer_of(path: str) -> str | None:
    """`layers.3` for `params.model.layers.3.mlp.weight`."""
    return match[0] if (match := _NUMBERED.search(path)) else None


def layer_numbers(path: str) -> range:
    """Those of `layers.3` or of `layers.0-31`."""
    match = _NUMBERED.search(f"{path}.")
    return range(int(match[2]), int(match[3] or match[2]) + 1) if match else range(0)


def folded(facts: Mapping[str, tuple[str, ...]], within: str = "") -> dict[str, tuple[str, ...]]:
    """One row, of a name and the facts, for the paths that have the same facts and differ only in the layer.

    Each row is keyed by the first of its paths. The names leave out the path that they are `within`.
    """
    groups: dict[tuple[str, str, tuple[str, ...]], tuple[str, list[int]]] = {}
    for path, own in facts.items():
        name = path.removeprefix(f"{within}.")
        if match := _NUMBERED.search(name):
            numbers = layer_numbers(name)
            groups.setdefault((name[: match.start(2)], name[match.end() :], own), (path, []))[1].extend(numbers)
        else:
            groups[name, "", own] = path, []
    return {
        path: (head + ranges_text(numbers, MOST_RANGES) + tail, *own)
        for (head, tail, own), (path, numbers) in groups.items()
    }


def under_layers(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Folded rows with shorter names: their layers get a row of their own, above them."""
    found: list[tuple[str, ...]] = []
    for head, group in itertools.groupby(rows, lambda row: (match := _FOLDED.match(row[0])) and match[0]):
        own = list(group)
        if head and (len(own) > 1 or len(own[0][0]) > LONGEST_NAME):
            found += [(head, *[""] * len(own[0][1:])), *(("  " + row[0][len(head) :], *row[1:]) for row in own)]
        else:
            found += own
    return found


class Trees(NamedTuple):
    """Parameters, and the optimizer's state for them: `main` is the path of the one, `alike` those of the others."""

    main: str = ""
    alike: tuple[str, ...] = ()

    def split(self, path: str) -> tuple[str, str]:
        """The tree that a path is in, or else "", and the rest of the path."""
        tree = next((x for x in (self.main, *self.alike) if x and path.startswith(f"{x}.")), "")
        return tree, path[len(tree) + bool(tree) :]


def trees_of(program: Program) -> Trees:
    trees: dict[str, set[tuple[str, tuple[int, ...]]]] = {}
    for path, slot in program.inputs.items():
        parts = path.split(".")
        for depth in range(1, min(len(parts), 3)):
            if not parts[depth - 1].isdigit():
                leaf = ".".join(parts[depth:]), program.slots[slot].layout.shape
                trees.setdefault(".".join(parts[:depth]), set()).add(leaf)
    for main, leaves in trees.items():
        if alike := tuple(name for name, own in trees.items() if name != main and own <= leaves):
            return Trees(main, alike)
    return Trees()
