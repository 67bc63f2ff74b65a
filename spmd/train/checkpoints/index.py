"""A checkpoint's `index.json`: what it holds, and the checksums. It names no file, so it can reach none.

The format has version 2.

```
DIR/step-00000010/index.json
DIR/step-00000010/rank-00000.safetensors
DIR/step-00000010/rank-00001.safetensors
```

A rank's file is plain safetensors, with that rank's block of each tensor under the tensor's dotted path. Of ranks that
hold the same block, one writes it.

The keys of `index.json` are:

- `format`, `version`: `"spmd-checkpoint"`, `2`
- `step`: the step
- `meshes`: each mesh's `axes`, as name and size, and its `ranks`
- `tensors`: for each path, the `dtype`, the global `shape`, the number of its `mesh`, and its `layout` as text
- `crc32`: for each rank, the CRC-32 of its file
- `notes`: what `spmd train` remembers: the `recipe`, the `model`, a digest of the `tokenizer`, the `end_token`, and
  `text_crc32` to notice another text
- `index_crc32`: the CRC-32 of the other keys, as JSON with sorted keys and no spaces

Version 1 has only `recipe` and `text_crc32` in its notes. It resumes by the shapes alone, and the run says so if its
text now gets other tokens. `tests/train/run_v1` and `run_v2` are samples.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from spmd.errors import Error
from spmd.files import read_json
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.notation import parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.schemas import Count
from spmd.train.checkpoints.tensor_files import CODES

FORMAT, VERSION, INDEX = "spmd-checkpoint", 2, "index.json"


class TooNew(Error):
    """Not damage, so an older checkpoint must not be taken in its place."""


@dataclass(frozen=True)
class Index:
    """`tensors` has each one's dtype and the layout it was saved in; `crcs` has one for each rank's file."""

    step: int
    tensors: Mapping[str, tuple[str, DistAttr]]
    crcs: Mapping[int, int]
    notes: Mapping[str, Any]
    version: int = VERSION

    def to_bytes(self) -> bytes:
        meshes = list(dict.fromkeys(layout.mesh for _, layout in self.tensors.values()))
        content = {
            "format": FORMAT,
            "version": self.version,
            "step": self.step,
            "notes": self.notes,
            "crc32": {str(rank): crc for rank, crc in self.crcs.items()},
            "meshes": [{"axes": [[axis, x[axis]] for axis in x.names], "ranks": [*x.ranks]} for x in meshes],
            "tensors": {
                path: {"dtype": dtype, "shape": layout.shape, "mesh": meshes.index(layout.mesh), "layout": str(layout)}
                for path, (dtype, layout) in self.tensors.items()
            },
        }
        return json.dumps(content | {"index_crc32": _crc(content)}).encode() + b"\n"


class _Mesh(msgspec.Struct):
    axes: list[tuple[str, Count]]
    ranks: list[Count]


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    mesh: Count
    layout: str


class _File(msgspec.Struct):
    step: Count
    notes: dict[str, Any]
    crc32: dict[Count, Count]
    meshes: list[_Mesh]
    tensors: dict[str, _Tensor]


def read_index(folder: Path) -> Index:
    content = read_json(path := folder / INDEX)
    if content.get("format") != FORMAT:
        raise Error(f"{path} is no index of a checkpoint.")
    if content.pop("index_crc32", None) != _crc(content):
        raise Error(f"{path} does not match its checksum.")
    if (version := content.get("version")) not in range(1, VERSION + 1):
        raise TooNew(f"{path} has format version {version!r}; this spmd reads up to {VERSION}. Upgrade spmd.")
    try:
        file = msgspec.convert(content, _File, str_keys=True)
        meshes = [ProcessMesh(x.ranks, **dict(x.axes)) for x in file.meshes]
        tensors = {n: (x.dtype, parse_layout(x.layout, meshes[x.mesh], x.shape, n)) for n, x in file.tensors.items()}
        if any(dtype not in CODES or layout.partial or layout.has_halo for dtype, layout in tensors.values()):
            raise Error("a dtype or layout that is never saved")
    except (Error, IndexError, TypeError, msgspec.ValidationError) as error:
        raise Error(f"{path} is malformed ({error}).") from None
    return Index(file.step, tensors, file.crc32, file.notes, content["version"])


def _crc(content: Mapping[str, Any]) -> int:
    """Of the content and not the bytes, so that the file may be reformatted."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
