"""A checkpoint's `index.json`: what it holds, and the checksums. It names no file, so it can reach none."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmd.errors import Error
from spmd.files import read_json
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.notation import parse_layout
from spmd.mesh.process_mesh import ProcessMesh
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


def read_index(folder: Path) -> Index:
    content = read_json(path := folder / INDEX)
    if content.get("format") != FORMAT:
        raise Error(f"{path} is no index of a checkpoint.")
    if content.pop("index_crc32", None) != _crc(content):
        raise Error(f"{path} does not match its checksum.")
    if (version := content.get("version")) not in range(1, VERSION + 1):
        raise TooNew(f"{path} has format version {version!r}; this spmd reads up to {VERSION}. Upgrade spmd.")
    try:
        meshes = [ProcessMesh(x["ranks"], **dict(x["axes"])) for x in content["meshes"]]
        tensors = {
            name: (x["dtype"], parse_layout(x["layout"], meshes[x["mesh"]], tuple(map(_count, x["shape"])), name))
            for name, x in content["tensors"].items()
        }
        if any(dtype not in CODES or layout.partial or layout.has_halo for dtype, layout in tensors.values()):
            raise ValueError("a dtype or layout that is never saved")
        crcs = {_count(int(rank)): _count(crc) for rank, crc in content["crc32"].items()}
        return Index(_count(content["step"]), tensors, crcs, dict(content["notes"]), content["version"])
    except (Error, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error(f"{path} is malformed ({type(error).__name__}: {error}).") from None


def _crc(content: Mapping[str, Any]) -> int:
    """Of the content and not the bytes, so that the file may be reformatted."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is no count")
    return value
