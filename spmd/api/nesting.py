"""Takes apart and builds nested arguments and results with no Python for each leaf, of which a model has hundreds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spmd.frontend.numpy.function import Static
from spmd.graph.tree import children, is_record, is_shape_and_dtype, rebuilt


class Nesting:
    """A tree whose leaves are names."""

    def __init__(self, tree: Any) -> None:
        self.tree, self.kind, self.keys = tree, type(tree), tuple(children(tree) or ())
        self.names = [x if isinstance(x, str) else None for x in _items(tree)]
        self.inner = [(place, Nesting(x)) for place, x in enumerate(_items(tree)) if _is_container(x)]
        self.static = [(place, x.value) for place, x in enumerate(_items(tree)) if isinstance(x, Static)]

    def filled(self, values: Mapping[Any, Any]) -> Any:
        items = [*map(values.get, self.names)]
        for place, inner in self.inner:
            items[place] = inner.filled(values)
        for place, value in self.static:
            items[place] = value
        if self.kind is list or self.kind is tuple:
            return self.kind(items)
        by_key = dict(zip(self.keys, items))
        return by_key if self.kind is dict else rebuilt(self.tree, by_key)


class TreeShape(NamedTuple):
    """A tree's nodes are numbered level by level. Each container has its number, and its keys or its length."""

    containers: list[tuple[int, tuple[Any, ...] | int]]
    types: list[Any]
    names: Sequence[str]
    places: list[int]

    @staticmethod
    def of(tree: tuple[Any, ...], names: Sequence[str]) -> TreeShape | None:
        """`names` are those of its leaves, in order. None if types alone do not tell leaves from containers."""
        nodes, paths, containers = [tree], [tuple[int, ...]()], list[tuple[int, Any]]()
        for place, node in enumerate(nodes):
            if is_shape_and_dtype(node):
                return None
            if _is_container(node):
                containers.append((place, len(node) if isinstance(node, list | tuple) else tuple(children(node) or ())))
                nodes += _items(node)
                paths += [(*paths[place], index) for index in range(len(_items(node)))]
        places = [place for place, node in enumerate(nodes) if node is not None and not _is_container(node)]
        return TreeShape(containers, [*map(type, nodes)], names, sorted(places, key=paths.__getitem__))

    def leaves(self, tree: tuple[Any, ...]) -> dict[str, Any] | None:
        """By name, if the tree has this shape."""
        nodes: list[Any] = [tree]
        for place, keys in self.containers:
            if type(node := nodes[place]) is not self.types[place]:
                return None
            if isinstance(keys, int):
                if len(node) != keys:
                    return None
                nodes += node
            elif tuple(items := node if type(node) is dict else children(node) or {}) == keys:
                nodes += items.values()
            else:
                return None
        return dict(zip(self.names, map(nodes.__getitem__, self.places))) if [*map(type, nodes)] == self.types else None


def _is_container(node: Any) -> bool:
    return isinstance(node, dict | list | tuple) or is_record(node)


def _items(container: Any) -> list[Any]:
    return [*(children(container) or {}).values()]
