"""Reads what `spmd export` wrote. It needs no NumPy, so it works beside any framework.

Version 1 is a JSON object of at most 16 MiB; `tests/export/export-v1.json` is a sample. Beside `format`, `version`,
`framework` and `name`:

- `mesh`: its `names`, `shape` and `ranks`
- `parameters`: a model's, under their Hugging Face names
- `optimizer`: `first.NAME` and `second.NAME` for Adam's moments, and `master.NAME` under half precision
- `inputs`, `outputs`: a model's `input_ids` and `labels`, for one micro-batch; or a function's arguments and results,
  by path
- `activations`: `MODULE:input` and `MODULE:weight` as the module's op reads them, and `MODULE:output` as the next op
  does
- `pipeline`: If there is one: `micro_batches`, the `ranks` of each stage, and the `stages` of the parameters. `mesh` is
  then the first stage's.
- `striped`: Under `cp`: the inputs and activations whose sequence is dealt out in stripes, with our layouts. They are
  in no other section, and the command says so.
- `recomputed_ops`: how many ops the search chose to run again in the backward pass

Each tensor has its `shape`, its `layout`, and `placements` (one for each mesh axis) or a `spec` (one entry for each
dim). A weight has `again` if it is gathered again.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from spmd.errors import Error, suggest
from spmd.files import read_json
from spmd.schemas import Count, Schema

FORMAT, VERSION = "spmd export", 1
SECTIONS = ("parameters", "optimizer", "inputs", "activations", "outputs")
Source = str | os.PathLike[str] | Mapping[str, Any]
_PLACEMENT = re.compile(r"Replicate\(\)|Shard\(([0-9]{1,2})(?:, ?shard_order=([0-9]{1,2}))?\)")


class Tensor(NamedTuple):
    """`splits` has, for each dim, the mesh axes that split it, major first."""

    shape: tuple[int, ...]
    splits: tuple[tuple[str, ...], ...]
    again: bool


class _Mesh(Schema):
    names: tuple[str, ...]
    shape: tuple[Count, ...]
    ranks: list[Count]


class _Entry(msgspec.Struct):
    shape: tuple[Count, ...]
    spec: list[str | tuple[str, ...] | None] = []
    placements: list[str] = []
    again: bool = False


class Export:
    def __init__(self, source: Source, framework: str) -> None:
        is_file = isinstance(source, str | os.PathLike)
        content: Any = read_json(Path(source)) if isinstance(source, str | os.PathLike) else source
        self.origin = str(source) if is_file else "The export"
        if not isinstance(content, Mapping) or content.get("format") != FORMAT:
            raise Error(f"{self.origin} is not from spmd export. Make one with: spmd export ... --to {framework}")
        if content.get("version") != VERSION:
            raise Error(f"{self.origin} has version {content.get('version')!r}, not {VERSION}. Upgrade spmd.")
        if content.get("framework") != framework:
            raise Error(f"{self.origin} is for {content.get('framework')}. Export the plan with --to {framework}.")
        if "pipeline" in content:
            raise Error(f"{self.origin} has pipeline stages, which this helper cannot cut. Plan without a pp axis.")
        if "striped" in content:
            raise Error(f"{self.origin} has striped sequences, which this helper cannot make. Plan without a cp axis.")
        part = "mesh"
        try:
            mesh = msgspec.convert(content.get("mesh"), _Mesh)
            names, shape, ranks = self.names, self.shape, self.ranks = mesh.names, mesh.shape, mesh.ranks
            if not 0 < len({*names}) == len(names) == len(shape) or not len({*ranks}) == len(ranks) == math.prod(shape):
                raise ValueError("its names, shape and ranks do not agree")
            self.sections: dict[str, dict[str, Tensor]] = {title: {} for title in SECTIONS}
            for title, tensors in self.sections.items():
                part = title
                for part, entry in content.get(title, {}).items():
                    tensors[part] = self._tensor(msgspec.convert(entry, _Entry), framework)
        except (AttributeError, IndexError, ValueError, msgspec.ValidationError) as error:
            raise Error(f"{self.origin}: cannot read {part} ({error!r}). Correct it, or export again.") from None

    def _tensor(self, entry: _Entry, framework: str) -> Tensor:
        shape = entry.shape
        if framework == "jax":
            splits = [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in entry.spec]
        else:
            ordered: list[list[tuple[int, int]]] = [[] for _ in shape]
            for axis, text in zip(range(len(self.names)), entry.placements, strict=True):
                if not (match := _PLACEMENT.fullmatch(text)) or (match[2] and framework != "paddle"):
                    raise ValueError(f"{text} is no placement")
                if match[1]:
                    ordered[int(match[1])].append((int(match[2] or 0), axis))
            splits = [tuple(self.names[axis] for _, axis in sorted(axes)) for axes in ordered]
        used = [axis for axes in splits for axis in axes]
        if len(splits) != len(shape) or len({*used} & {*self.names}) != len(used):
            raise ValueError("it needs one entry for each dim, and may use each axis of the mesh once")
        return Tensor(shape, tuple(splits), entry.again)

    def find(self, name: str) -> Tensor:
        for tensors in self.sections.values():
            if name in tensors:
                return tensors[name]
        known = [name for tensors in self.sections.values() for name in tensors]
        raise Error(f"{self.origin} has no tensor {name!r}. {suggest(name, known)}")

    def check_parameters(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """A parameter that the plan does not know would stay whole without a word."""
        planned = self.sections["parameters"]
        if not planned:
            raise Error(f"{self.origin} is of a function, so it has no parameters. Lay out its inputs one by one.")
        for name in (*shapes, *planned):
            found = tuple(shapes[name]) if name in shapes else "absent"
            if found != (expected := planned[name].shape if name in planned else "absent"):
                raise Error(f"{name} is {found} in the model and {expected} in the plan. Plan from its config.json.")
