"""Puts the decisions that play the same part in repeated layers into one class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from spmd.graph.repeats import numbered
from spmd.planner.search.network import CHOICE, Link, Network


class Bundle(NamedTuple):
    """`copies` links like `link`. `places` number it among each end's links; -1 in a class of one."""

    link: Link
    copies: int
    places: tuple[int, int]


class Folding(NamedTuple):
    """`owners` leads from each decision to the first of its aliases. `members` are the owners in each class."""

    classes: list[int]
    owners: list[int]
    members: list[list[int]]
    bundles: list[Bundle]
    bundle_of: list[int]


def fold(network: Network) -> Folding:
    problem, decisions = network.problem, network.decisions
    roles = network.roles
    owners = [problem.aliases[x.choice][0] if x.kind == CHOICE else number for number, x in enumerate(decisions)]
    ends: list[list[int]] = [[] for _ in decisions]
    places = []
    for (source, out), (target, into), *_ in network.links:
        first, second = ends[owners[source]], ends[owners[target]]
        first.append(out)
        place = len(first)
        second.append(~into)
        places.append((place, len(second)))

    def key(number: int) -> Hashable:
        kind, choice, var, optional = decisions[number]
        role = tuple(roles[alias] for alias in problem.aliases[choice]) if kind == CHOICE else roles[choice]
        if var < 0:
            return kind, role, optional, tuple(ends[number])
        seen[kind, var] += 1
        return kind, role, optional, tuple(ends[number]), problem.makers[var][1], seen[kind, var]

    seen: Counter[tuple[str, int]] = Counter()
    heads = [number for number, owner in enumerate(owners) if number == owner]
    class_of = dict(zip(heads, numbered(map(key, heads))))
    classes = [class_of[owner] for owner in owners]
    members: list[list[int]] = [[] for _ in range(max(classes, default=-1) + 1)]
    for head in heads:
        members[classes[head]].append(head)
    alone = [len(group) == 1 for group in members]
    keys = []
    for link, (first_place, second_place) in zip(network.links, places):
        a, b = classes[link.source[0]], classes[link.target[0]]
        both = (-1 if alone[a] else first_place, -1 if alone[b] else second_place)
        keys.append((a, link.source[1], b, link.target[1], link.rounds, both))
    bundle_of = numbered(keys)
    _, firsts, counts = np.unique(bundle_of, return_index=True, return_counts=True)
    bundles = [Bundle(network.links[at], count, keys[at][-1]) for at, count in zip(firsts.tolist(), counts.tolist())]
    return Folding(classes, owners, members, bundles, bundle_of)
