"""Nested dicts, lists and tuples, and the dotted paths of their leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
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
        and isinstance(thing[1], str | type | np.dtype)
    )


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "", depth: int = 0) -> Any:
    """The same structure, holding `function(path, leaf)`. None is an empty place and stays."""
    if not isinstance(tree, dict | list | tuple) or is_shape_and_dtype(tree):
        return None if tree is None else function(path, tree)
    if depth > MAX_DEPTH:
        raise Error(f"{path[:60]}... is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")
    keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
    items = tree.values() if isinstance(tree, dict) else tree
    mapped = [map_leaves(function, x, f"{path}.{key}" if path else str(key), depth + 1) for key, x in zip(keys, items)]
    if isinstance(tree, dict):
        return dict(zip(tree, mapped))
    return type(tree)(*mapped) if hasattr(tree, "_fields") else type(tree)(mapped)


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> None:
        if name in found:
            raise Error(f"Two arrays have the path {name!r}. Rename one of the keys.")
        found[name] = leaf

    map_leaves(note, tree, path)
    return found


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """The paths that a glob names, itself or as the start of a longer path."""
    return [p for p in paths if p == pattern or fnmatchcase(p, pattern) or fnmatchcase(p, f"{pattern}.*")]
