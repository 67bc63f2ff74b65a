"""Safetensors files, read and written a block at a time, so that a rank never holds more than its own share."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.files import refuse_lfs_pointer
from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.pieces import chunks, shared_pieces, view
from spmd.mesh.reductions import dtype_named
from spmd.rules.value import TensorType
from spmd.train.defaults import hub_library

DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
DTYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
CODES = {name: code for code, name in DTYPES.items()}
CHUNK_BYTES = 1 << 22


class Stored(NamedTuple):
    """A tensor in a file. `dtype` is NumPy's name, or the file's code for a dtype that NumPy lacks."""

    path: Path
    offset: int
    shape: Shape
    dtype: str

    def copy_into(self, out: Array, target: Block, source: Block) -> None:
        """Fills the part of `target` that this tensor, which is the block `source` of the whole, has."""
        if out.size and math.prod(self.shape) and (pieces := shared_pieces(source, target)):
            # Mapped for each tensor, so that the pages it touches do not add up.
            mapped = self._mapped(0, math.prod(self.shape))
            for piece in pieces:
                part = view(mapped.reshape(self.shape), piece.source)
                np.copyto(view(out, piece.target), part, casting="unsafe")

    def equals(self, other: Stored) -> bool:
        """Whether both are floats of the same shape and values."""
        if self.shape != other.shape or not all("float" in x.dtype for x in (self, other)):
            return False
        size, step = math.prod(self.shape), CHUNK_BYTES // 8
        spans = ((start, min(step, size - start)) for start in range(0, size, step))
        return all((self._mapped(*span).astype(float) == other._mapped(*span).astype(float)).all() for span in spans)

    def _mapped(self, start: int, count: int) -> Array:
        dtype = dtype_named(self.dtype)
        try:
            return np.asarray(np.memmap(self.path, dtype, "r", self.offset + start * dtype.itemsize, count))
        except (OSError, ValueError) as error:
            raise Error(f"{self.path} changed while it was being read ({error}). Try again.") from None


class Joined(NamedTuple):
    """A tensor whose `parts`, each with its block of the whole, are stored apart, as experts' matrices are."""

    shape: Shape
    dtype: str
    parts: tuple[tuple[Stored, Block], ...]

    def copy_into(self, out: Array, target: Block, source: Block) -> None:
        for part, block in self.parts:
            part._replace(shape=block.shape).copy_into(out, target, block)

    def equals(self, other: object) -> bool:
        return self == other


def contents(path: Path) -> dict[str, Stored]:
    safetensors = hub_library("safetensors")
    if path.exists() and not path.is_file():
        raise Error(f"{path} is no regular file. Check the path.")
    try:
        refuse_lfs_pointer(path)
        # The library refuses a header that is too large, or that does not fit the file.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise Error(f"Cannot read the tensors in {path} ({error}). Fetch or save the file again.") from None
    return {
        name: Stored(path, 8 + length + x["data_offsets"][0], tuple(x["shape"]), DTYPES.get(x["dtype"], x["dtype"]))
        for name, x in header.items()
        if name != "__metadata__"
    }


def write_tensors(path: Path, types: Mapping[str, TensorType], arrays: Iterable[Array]) -> int:
    """Writes each array as it comes, where the library would want them all at once. Returns the file's CRC-32."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, dtype, _) in types.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": CODES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(opening := len(text).to_bytes(8, "little") + text)
        crc = zlib.crc32(opening)
        for array in arrays:
            for chunk in chunks(array, CHUNK_BYTES // array.itemsize):
                file.write(data := np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
                crc = zlib.crc32(data, crc)
        file.flush()
        os.fsync(file.fileno())
    return crc


def file_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES):
            crc = zlib.crc32(data, crc)
    return crc
