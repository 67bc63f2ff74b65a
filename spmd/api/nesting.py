"""Takes apart and builds nested arguments and results with no Python for each leaf, of which a model has hundreds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spmd.graph.tree import is_shape_and_dtype


class Nesting:
    """Dicts, lists and tuples whose leaves are names."""

    def __init__(self, tree: Any) -> None:
        self.kind, self.keys = type(tree), tuple(tree) if isinstance(tree, dict) else None
        self.names = [x if isinstance(x, str) else None for x in _items(tree)]
        self.inner = [(place, Nesting(x)) for place, x in enumerate(_items(tree)) if _is_container(x)]

    def filled(self, values: Mapping[Any, Any]) -> Any:
        items = [*map(values.get, self.names)]
        for place, inner in self.inner:
            items[place] = inner.filled(values)
        if self.keys is not None:
            return dict(zip(self.keys, items))
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)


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
                containers.append((place, tuple(node) if isinstance(node, dict) else len(node)))
                nodes += _items(node)
                paths += [(*paths[place], index) for index in range(len(node))]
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
            elif tuple(node) == keys:
                nodes += node.values()
            else:
                return None
        return dict(zip(self.names, map(nodes.__getitem__, self.places))) if [*map(type, nodes)] == self.types else None


def _is_container(node: Any) -> bool:
    return isinstance(node, dict | list | tuple)


def _items(container: Any) -> list[Any]:
    return [*(container.values() if isinstance(container, dict) else container)]
