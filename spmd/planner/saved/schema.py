"""The shape of the file, its limits, and the digest of what it computes."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from spmd.errors import Error, suggest

FORMAT, VERSION = "spmd plan", 1
MAX_BYTES, MAX_DEPTH = 64 << 20, 200
Json = dict[str, Any]

# A key that ends in ? may be left out. A list holds any number of its one entry, and a tuple just its entries.
_PLACE = {"id": int, "layout": str, "mesh?": int}
_VALUE = {"name": str, "dtype": str, "shape": [int], **_PLACE}
_ORIGIN = {"at?": (str, int), "backward?": bool}
_CALL = {"declared?": bool, "call?": list, "attrs?": dict}
_STEPS: dict[str, Json] = {
    "op": {"op": str, **_CALL, "reads": [int], "makes": [_VALUE], "place?": int, **_ORIGIN},
    "reshard": {"reshard": int, "makes": _PLACE, "why?": str, **_ORIGIN},
    "repeat": {"repeat": int, "carries": [(int, int)], "steps": [dict]},
}
_MESH = {"axes": str, "ranks?": [int]}
_FILE = {
    "format": str,
    "version": int,
    "name": str,
    "digest": str,
    "meshes": [_MESH],
    "pipeline?": {"mesh": _MESH, "axis": str, "cuts": [int], "ties": [(str, str)]},
    "cluster": {"name": str, "profile?": dict},
    "fuse": bool,
    "rewrites": [{"pattern": str, "at?": (str, int)}],
    "arguments": [str],
    "fixed": dict,
    "donated": [str],
    "inputs": [_VALUE],
    "steps": [dict],
    "outputs": [(str, int)],
    "results": object,
}
_KINDS = {int: "a whole number from 0", str: "text", bool: "true or false", dict: "an object", list: "a list"}


def check_schema(content: Any) -> None:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Error(
            f'It is no saved plan, which has "format": "{FORMAT}". Make one with plan.save or spmd plan --save.'
        )
    check_depth(content)
    _check(version := content.get("version"), int, "version")
    if version != VERSION:
        raise Error(f"Its version is {version}, but this spmd reads version {VERSION}. Upgrade spmd.")
    _check(content, _FILE, "")
    _check_steps(content["steps"], "steps")


def check_depth(content: Json) -> None:
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        inner = itertools.chain.from_iterable(x.values() if type(x) is dict else x for x in level)
        if not (level := [x for x in inner if type(x) in (dict, list)]):
            return
    raise Error(f"It is nested more than {MAX_DEPTH} deep, which is the limit. Flatten its arguments and results.")


def _check_steps(steps: list[Json], path: str) -> None:
    for number, step in enumerate(steps):
        if not (kinds := [kind for kind in _STEPS if kind in step]):
            raise damaged(f"{path}[{number}] has none of the keys {', '.join(_STEPS)}")
        _check(step, _STEPS[kinds[0]], f"{path}[{number}]")
        _check_steps(step.get("steps", []), f"{path}[{number}].steps")


def _check(thing: Any, shape: Any, path: str) -> None:
    kind: Any = shape if isinstance(shape, type) else dict if isinstance(shape, dict) else list
    if kind is not object and (type(thing) is not kind or (kind is int and not 0 <= thing < 2**63)):
        raise damaged(f"{path} is {json.dumps(thing)[:40]}, where {_KINDS[kind]} belongs")
    if kind is str and not (thing.isascii() or thing == thing.encode(errors="replace").decode()):
        raise damaged(f"{path} has half of a character")
    if isinstance(shape, dict):
        for key, value in thing.items():
            if (inner := shape.get(f"{key}?") or (not key.endswith("?") and shape.get(key))) in (None, False):
                known = [name.rstrip("?") for name in shape]
                raise Error(f"{path or 'It'} has the unknown key {key[:40]!r}. {suggest(key[:40], known)}")
            _check(value, inner, f"{path}.{key}".lstrip("."))
        if missing := [key for key in shape if key not in thing and not key.endswith("?")]:
            raise damaged(f"{path or 'It'} lacks the key {missing[0]!r}")
    elif isinstance(shape, tuple | list):
        if isinstance(shape, tuple) and len(thing) != len(shape):
            raise damaged(f"{path} has {len(thing)} entries, where {len(shape)} belong")
        for number, (item, inner) in enumerate(zip(thing, itertools.cycle(shape))):
            _check(item, inner, f"{path}[{number}]")


def damaged(fault: str) -> Error:
    return Error(f"{fault}. Undo the change, or save the plan again.")


def digest_of(content: Json) -> str:
    """Of all that decides the results, but not of layouts, reshards, meshes, ids or what is only shown.

    It also checks that each id is made once, before it is read, and is not read outside its loop.
    """
    used: set[int] = set()
    numbers = itertools.count()

    def define(known: dict[int, int], entry: Json, number: int | None = None) -> None:
        if entry["id"] in used:
            raise damaged(f"Two values have the id {entry['id']}")
        used.add(entry["id"])
        known[entry["id"]] = next(numbers) if number is None else number

    def read(known: dict[int, int], *ids: int) -> list[int]:
        if unknown := [x for x in ids if x not in known]:
            raise damaged(f"Value {unknown[0]} is read before it is made, or outside the loop that makes it")
        return [known[x] for x in ids]

    def facts(steps: list[Json], known: dict[int, int]) -> Iterator[Any]:
        for step in steps:
            if "reshard" in step:
                define(known, step["makes"], *read(known, step["reshard"]))
            elif "op" in step:
                yield [step["op"], step.get("declared", False), step.get("call"), step.get("attrs", {})]
                yield [read(known, *step["reads"]), [(x["dtype"], x["shape"]) for x in step["makes"]]]
                if "pipeline" in content:
                    yield [step.get("place", 0), step.get("backward", False)]
                for value in step["makes"]:
                    define(known, value)
            else:
                starts = [start for start, _ in step["carries"]]
                yield [step["repeat"], read(known, *starts)]
                # A carried value changes, so a copy that was made before the loop cannot stand in for it.
                inner = known | dict(zip(starts, numbers))
                yield from facts(step["steps"], inner)
                yield read(inner, *(following for _, following in step["carries"]))
                known.update(zip(starts, numbers))

    known: dict[int, int] = {}
    for value in content["inputs"]:
        define(known, value)
    everything = [
        [content[key] for key in ("arguments", "fixed", "results")],
        [(x["name"], x["dtype"], x["shape"]) for x in content["inputs"]],
        list(facts(content["steps"], known)),
        [(name, *read(known, value)) for name, value in content["outputs"]],
    ]
    return hashlib.sha256(json.dumps(everything, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
