"""The shape of the file, its limits, and the digest of what it computes.

Version 1 is JSON in UTF-8 or UTF-16. `tests/saved/plan-v1.json` is a sample.

- `format`, `version`, `name`, `digest`: `"spmd plan"`, 1, the function's name, and a SHA-256
- `meshes`: `{"axes": "dp=2,tp=2"}`, with `ranks` unless they count from 0. The first is the plan's.
- `pipeline`: If there is one: the whole `mesh`, the `axis` of the stages, the `cuts` between the ops' `place`s, and the
  `ties` of results to arguments. The steps are then those of one stage's mesh.
- `cluster`: a preset's `name`, or a name and a `profile`
- `fuse`, `rewrites`: whether to fuse on loading, and the patterns that were applied before saving
- `arguments`, `fixed`, `donated`: the parameters' names, the arguments that are part of the plan, and the donated paths
- `inputs`: a value for each array among the arguments
- `steps`: the steps below, in order
- `outputs`, `results`: pairs of a result's path and an id, and how the results are nested

A value has an `id`, a `name`, a `dtype`, a `shape` and a `layout`, and the number of its `mesh` unless that is 0.

- `{"op": "matmul", "reads": [0, 1], "makes": [value]}`: An op, with its `attrs`. A user's is `declared`; a NumPy
  function with no rule has the arguments of its `call`.
- `{"reshard": 2, "makes": {"id": 3, "layout": "dp,_"}}`: The same value in another layout, and `why`.
- `{"repeat": 4, "carries": [[5, 9]], "steps": [...]}`: A loop. After each round, the second value of each pair replaces
  the first.

Ops and reshards may give the file and line that they are `at`, and whether they are in the `backward` pass. In
attributes a list stands for a tuple, and what JSON lacks is tagged, as in `{"float": "-inf"}`. An array is its dtype,
its shape and its little-endian bytes in base64.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, UnsetType

from spmd.errors import Error
from spmd.schemas import Count, Schema, validated

FORMAT, VERSION = "spmd plan", 1
MAX_BYTES, MAX_DEPTH = 64 << 20, 200
Json = dict[str, Any]

REMEDY = "Undo the change, or save the plan again."


class Place(Schema):
    id: Count
    layout: str
    mesh: Count = 0


class Value(Place, kw_only=True):
    name: str
    dtype: str
    shape: list[Count]


class Located(Schema):
    at: tuple[str, Count] = ("", 0)


class OpStep(Located, kw_only=True):
    op: str
    reads: list[Count]
    makes: list[Value]
    declared: bool = False
    call: list[Any] = []
    attrs: Json = {}
    place: Count = 0
    backward: bool = False


class ReshardStep(Located, kw_only=True):
    reshard: Count
    makes: Place
    why: str = ""
    backward: bool = False


class RepeatStep(Schema):
    repeat: Count
    carries: list[tuple[Count, Count]]
    steps: list[Json]


class Rewrite(Located, kw_only=True):
    pattern: str


class Mesh(Schema):
    axes: str
    ranks: list[Count] = []


class Stages(Schema):
    mesh: Mesh
    axis: str
    cuts: list[Count]
    ties: list[tuple[str, str]]


class Machines(Schema):
    name: str
    profile: Json = {}


class File(Schema):
    format: str
    version: Count
    name: str
    digest: str
    meshes: list[Mesh]
    cluster: Machines
    fuse: bool
    rewrites: list[Rewrite]
    arguments: list[str]
    fixed: Json
    donated: list[str]
    inputs: list[Value]
    steps: list[Json]
    outputs: list[tuple[str, Count]]
    results: Any
    pipeline: Stages | UnsetType = UNSET


# A step is known by one of its keys.
STEPS: dict[str, type[Schema]] = {"op": OpStep, "reshard": ReshardStep, "repeat": RepeatStep}


def check_schema(content: Any) -> None:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Error(
            f'It is no saved plan, which has "format": "{FORMAT}". Make one with plan.save or spmd plan --save.'
        )
    check_depth(content)
    if (version := validated(content.get("version"), int, REMEDY, "version")) != VERSION:
        raise Error(f"Its version is {version}, but this spmd reads version {VERSION}. Upgrade spmd.")
    validated(content, File, REMEDY)
    _check_steps(content["steps"], "steps")


def check_depth(content: Json) -> None:
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        inner = [*itertools.chain.from_iterable(x.values() if type(x) is dict else x for x in level)]
        if any(type(x) is str and not x.isascii() and x != x.encode(errors="replace").decode() for x in inner):
            raise damaged("A text in it has half of a character")
        if not (level := [x for x in inner if type(x) in (dict, list)]):
            return
    raise Error(f"It is nested more than {MAX_DEPTH} deep, which is the limit. Flatten its arguments and results.")


def _check_steps(steps: list[Json], path: str) -> None:
    for number, step in enumerate(steps):
        if not (kinds := [kind for kind in STEPS if kind in step]):
            raise damaged(f"{path}[{number}] has none of the keys {', '.join(STEPS)}")
        validated(step, STEPS[kinds[0]], REMEDY, f"{path}[{number}]")
        _check_steps(step.get("steps", []), f"{path}[{number}].steps")


def damaged(fault: str) -> Error:
    return Error(f"{fault}. {REMEDY}")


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
