"""What must still hold at a call for an earlier trace to stand in for the function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from spmd.frontend.numpy.outside import Outside
from spmd.frontend.numpy.places import Route, is_same
from spmd.frontend.numpy.tracer import Tracer, raising
from spmd.graph.tree import children, is_record, nodes


def kind_of(node: Any) -> Any:
    """What a function can tell of a node of its arguments, its shape and its elements aside."""
    if (items := children(node)) is not None:
        return type(node), *items
    for kind in (np.generic, float, np.ndarray):
        if isinstance(node, kind):
            return kind
    return node is None


def aliases_in(given: Mapping[str, Any]) -> dict[str, str]:
    """For each array that is passed more than once, from its later paths to its first."""
    first: dict[int, str] = {}
    arrays = ((path, x) for path, x in given.items() if isinstance(x, np.ndarray) or hasattr(type(x), "layout"))
    return {path: first[id(x)] for path, x in arrays if first.setdefault(id(x), path) != path}


class Guards:
    """`fixed` are the arguments that are part of the trace, and `outside` is all else that the function has read."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        fixed: Mapping[str, Any],
        aliases: Mapping[str, str],
        tracer: Tracer,
        outside: Outside,
    ) -> None:
        found = dict(nodes(dict(arguments)))
        self.kinds = {path: kind_of(node) for path, node in found.items()}
        self.records = tuple(f"{path}." for path, node in found.items() if is_record(node))
        self.fixed, self.numbers, self.errstate = fixed, tracer.numbers, tracer.errstate
        self.places, self.arrays, self.aliases = outside.places, outside.arrays, aliases
        # It tells whether an argument can be reached both ways.
        self.outside = outside
        arrays = [name for name in tracer.inputs if tracer.relies_on_memory_order]
        self.orders = {name: is_in_c_order(found[name]) for name in arrays}

    def changed_outside(self) -> Route | None:
        for place in self.places:
            if not place.holds():
                return place.changed()
        return None

    def fit_structure(self, arguments: Mapping[str, Any]) -> bool:
        """A `ShardedArray` stands for whatever kind of array or number was planned."""
        found = dict(nodes(dict(arguments)))
        if found.keys() != self.kinds.keys():
            return False
        pairs = ((kind_of(found[path]), old) for path, old in self.kinds.items())
        return all(new == old or (new is False and isinstance(old, type)) or (old is False and new is np.ndarray)
                   for new, old in pairs)  # fmt: skip

    def fit_values(self, given: Mapping[str, Any]) -> bool:
        if (errstate := np.geterr()) != self.errstate and raising(errstate) != raising(self.errstate):
            return False
        for name, value in self.fixed.items():
            if given[name] is not value and not is_same(given[name], value):
                return False
        for name, was_in_c_order in self.orders.items():
            if is_in_c_order(given[name]) != was_in_c_order:
                return False
        if (self.aliases or self.outside.identity_test) and aliases_in(given) != self.aliases:
            return False
        return self.numbers.hold(given)


def is_in_c_order(x: Any) -> bool:
    return not isinstance(x, np.ndarray) or x.flags.c_contiguous
