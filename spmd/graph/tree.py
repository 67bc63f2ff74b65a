"""Nested dicts, lists, tuples and dataclasses, and the dotted paths of their leaves."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np

from spmd.errors import Error

MAX_DEPTH = 64


def is_shape_and_dtype(thing: Any) -> bool:
    """`((8, 4), "float32")` describes an array, and is no container."""
    return (
        type(thing) is tuple
        and len(thing) == 2
        and isinstance(thing[0], tuple)
        and all(isinstance(size, int | str) for size in thing[0])
        # Trees of paths look alike.
        and (isinstance(thing[1], type | np.dtype) or (isinstance(thing[1], str) and "." not in thing[1]))
    )


def is_record(node: Any) -> bool:
    """A user's dataclass. Ours, such as a layout or an optimizer, are leaves, and so is an array of any class."""
    kind: Any = type(node)
    return _is_record_class(kind)


@lru_cache(maxsize=1 << 10)
def _is_record_class(kind: type) -> bool:
    is_ours = any(base.__module__.startswith("spmd.") for base in kind.__mro__)
    is_array = hasattr(kind, "__array_ufunc__") or issubclass(kind, dict | list | tuple)
    return dataclasses.is_dataclass(kind) and not is_ours and not is_array


def children(node: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or name. None for a leaf."""
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return None if is_shape_and_dtype(node) else dict(zip(getattr(node, "_fields", range(len(node))), node))
    if is_record(node):
        fields = (field.name for field in dataclasses.fields(node))
        return {name: getattr(node, name) for name in fields if hasattr(node, name)} | getattr(node, "__dict__", {})
    return None


def rebuilt(node: Any, items: Mapping[Any, Any]) -> Any:
    """A container like `node` that holds these children. A dataclass's `__post_init__` does not run again."""
    kind = type(node)
    if kind is dict:
        return dict(items)
    if kind is list:
        return [*items.values()]
    if isinstance(node, tuple):
        return kind(*items.values()) if hasattr(node, "_fields") else kind(items.values())
    new: Any = copy.copy(node) if isinstance(node, dict | list) else object.__new__(kind)
    if getattr(node, "__dict__", None) is node:
        # A dict whose keys are its attributes.
        new.__dict__ = new
    refill(new, items)
    return new


def refill(node: Any, items: Mapping[Any, Any]) -> None:
    """Gives a dict, a list or a dataclass these children in place of its own."""
    if isinstance(node, list):
        node[:] = items.values()
    elif isinstance(node, dict):
        if [*node] != [*items]:
            node.clear()
        for key, item in items.items():
            node[key] = item
    else:
        for name in (children(node) or {}).keys() - items.keys():
            object.__delattr__(node, name)
        for name, item in items.items():
            object.__setattr__(node, name, item)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "", depth: int = 0) -> Any:
    """The same structure, holding `function(path, leaf)`. None is an empty place and stays."""
    if (items := children(tree)) is None:
        return None if tree is None else function(path, tree)
    _check_depth(path, depth)
    return rebuilt(tree, {key: map_leaves(function, x, _joined(path, key), depth + 1) for key, x in items.items()})


def nodes(tree: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every container, leaf and empty place with its path, each container before what it holds."""
    yield path, tree
    if items := children(tree):
        _check_depth(path, depth)
        for key, x in items.items():
            yield from nodes(x, _joined(path, key), depth + 1)


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Error(f"{path[:60]}... is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    _note_leaves(found := dict[str, Any](), tree, path, 0)
    return found


def _note_leaves(found: dict[str, Any], node: Any, path: str, depth: int) -> None:
    """No closure, since one that calls itself would keep the leaves alive until the garbage collector runs."""
    if (items := children(node)) is not None:
        _check_depth(path, depth)
        for key, x in items.items():
            _note_leaves(found, x, _joined(path, key), depth + 1)
    elif node is not None:
        if path in found:
            raise Error(f"Two arrays have the path {path!r}. Rename one of the keys.")
        found[path] = node


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """The paths that a glob names, itself or as the start of a longer path."""
    return [p for p in paths if p == pattern or fnmatchcase(p, pattern) or fnmatchcase(p, f"{pattern}.*")]
