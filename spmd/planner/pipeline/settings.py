"""What a user asks of a pipeline, and the meshes of its stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from spmd.errors import Error
from spmd.mesh.process_mesh import ProcessMesh

MAX_CHUNKS = 4096


@dataclass(frozen=True)
class Pipeline:
    """Cuts the loop of `accumulate` into one stage for each position along `axis`.

    interleave: the chunks of the model that each stage holds. 1 is the 1F1B schedule.
    cuts: the named values after which each chunk but the last ends. By default they are chosen by cost and memory.
    """

    axis: str = "pp"
    interleave: int = 1
    cuts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if type(self.interleave) is not int or not 1 <= self.interleave <= MAX_CHUNKS:
            raise Error(f"interleave is {self.interleave!r}. Give a whole number from 1 to {MAX_CHUNKS}.")
        if not isinstance(self.cuts, list | tuple) or not all(isinstance(name, str) for name in self.cuts):
            raise Error(f"cuts is {self.cuts!r}. Give a list of the names of values.")
        object.__setattr__(self, "cuts", tuple(self.cuts))


@lru_cache(maxsize=64)
def stage_meshes(mesh: ProcessMesh, axis: str) -> tuple[ProcessMesh, ...]:
    """For each position along `axis`, the mesh of the other axes."""
    if mesh[axis] > MAX_CHUNKS:
        raise Error(f"{mesh[axis]} stages are past the limit of {MAX_CHUNKS}. Use a shorter {axis} axis.")
    others = {name: mesh[name] for name in mesh.names if name != axis} or {axis: 1}
    grids = (mesh.grid.take(stage, mesh.names.index(axis)) for stage in range(mesh[axis]))
    return tuple(ProcessMesh(grid.ravel().tolist(), **others) for grid in grids)
