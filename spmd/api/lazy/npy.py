"""Writes a sharded array as one `.npy` file, in which each rank fills in its own rows."""

from __future__ import annotations

import io
import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from spmd.api.lazy.recording import root_of
from spmd.api.lazy.rows import by_rows, rows_of
from spmd.api.team import Team
from spmd.errors import Error
from spmd.files import is_stream, replacing


def save_npy(file: Any, x: Any) -> None:
    """The file is whole or as it was. All ranks must see the same folder."""
    tape = root_of(x)._tape
    path = (
        Path(name if (name := os.fsdecode(file)).endswith(".npy") else f"{name}.npy")
        if not hasattr(file, "write")
        else None
    )
    if path is None or is_stream(path):
        raise Error("The ranks cannot share an open file or a pipe. Give np.save a path, or np.asarray(x).")
    if x.dtype.kind == "V":
        raise Error(f"A .npy file cannot hold {x.dtype}. Convert it to float32, or use spmd.save.")
    facts, header = (
        {"descr": np.lib.format.dtype_to_descr(x.dtype), "fortran_order": False, "shape": x.shape},
        io.BytesIO(),
    )
    np.lib.format.write_array_header_1_0(header, facts)
    x, team, failing = x if x.ndim else x.reshape(1), Team(tape.mesh, tape.communicator), f"Cannot write {path}: {{}}."
    with tape.lock, ExitStack() as stack:
        blocks, name = rows_of(tape, x), ""

        def begin() -> None:
            nonlocal name
            (scratch := stack.enter_context(replacing(path))).write_bytes(header.getvalue())
            name = str(scratch)

        def write(rank: int) -> None:
            first = by_rows(tape.mesh, x.shape).block(rank).dims[0][0].start
            with open(name, "r+b") as stream:
                stream.seek(header.tell() + first * math.prod(x.shape[1:]) * x.itemsize)
                stream.write(np.ascontiguousarray(blocks[rank]).reshape(-1).view(np.uint8).data)
                stream.flush()
                os.fsync(stream.fileno())

        team.once(begin, failing)
        name = tape.communicator.announce(team.first, name)
        team.each(write, failing)
        team.once(stack.close, failing)
