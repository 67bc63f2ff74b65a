"""The layout of one tensor on a mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from spmd.errors import Error, suggest
from spmd.mesh.block import Block, Range, Shape
from spmd.mesh.factors import DimLayout, Factor, axes_of, bounds, canonical, longest, size_of, without
from spmd.mesh.process_mesh import Axes, ProcessMesh
from spmd.mesh.reductions import REDUCTIONS


@dataclass(frozen=True)
class DistAttr:
    """How each dim is split, and the mesh axes over which `reduction` is still pending.

    It is always in canonical form. One tensor has one kind of pending reduction, because two kinds
    would not commute.
    `str` gives its text. It also has `shape`, `dims_mapping` and `partial_status`, and may be given wherever a
    layout is.
    """

    mesh: ProcessMesh
    dims: tuple[DimLayout, ...]
    partial: Axes = ()
    reduction: str = "sum"

    def __post_init__(self) -> None:
        if self.reduction not in REDUCTIONS:
            raise Error(f"{self.reduction!r} is no kind of partial. {suggest(self.reduction, REDUCTIONS)}")
        used = [axis for dim in self.dims for axis in axes_of(dim)] + list(self.partial)
        if len(set(used)) < len(used):
            self._refuse_reuse(next(axis for axis in used if used.count(axis) > 1))
        partial = self.mesh.ordered(axis for axis in self.partial if self.mesh[axis] > 1)
        object.__setattr__(self, "dims", tuple(canonical(dim, self.mesh) for dim in self.dims))
        object.__setattr__(self, "partial", partial)
        object.__setattr__(self, "reduction", self.reduction if partial else "sum")

    def _refuse_reuse(self, axis: str) -> None:
        uses = [f"on dimension {i}" for i, dim in enumerate(self.dims) for a in axes_of(dim) if a == axis]
        uses += ["as partial"] * self.partial.count(axis)
        raise Error(
            f"Mesh axis {axis!r} is used {' and '.join(uses)}. An axis can be used only once in a tensor. "
            f"Replicate one of them, or use another axis of {self.mesh!r}."
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.dims, self.partial, self.reduction))

    def __str__(self) -> str:
        pending = f"/{self.reduction}:{'+'.join(self.partial)}" if self.partial else ""
        return ",".join(_dim_text(dim) for dim in self.dims) + pending

    def __repr__(self) -> str:
        return f"DistAttr({str(self)!r}, shape={self.shape}, mesh={self.mesh!r})"

    @cached_property
    def shape(self) -> Shape:
        return tuple(size_of(dim) for dim in self.dims)

    @cached_property
    def split_axes(self) -> Axes:
        return self.mesh.ordered(axis for dim in self.dims for axis in axes_of(dim))

    @cached_property
    def largest_block(self) -> int:
        """The most elements that a rank holds."""
        return math.prod(longest(dim, self.mesh) for dim in self.dims)

    @cached_property
    def has_halo(self) -> bool:
        return any(factor.spans for dim in self.dims for factor in dim)

    @property
    def dims_mapping(self) -> list[int | list[int]]:
        """PaddlePaddle's form: per dim -1, a mesh dim or a list of them. It leaves out factor sizes."""
        mapping = [[self.mesh.names.index(axis) for axis in axes_of(dim)] for dim in self.dims]
        return [entry if len(entry) > 1 else (entry or [-1])[0] for entry in mapping]

    @property
    def partial_status(self) -> dict[str, str]:
        return dict.fromkeys(self.partial, self.reduction)

    def with_partial(self, axes: Iterable[str], reduction: str | None = None) -> DistAttr:
        return DistAttr(self.mesh, self.dims, tuple(axes), reduction or self.reduction)

    @cached_property
    def reduced(self) -> DistAttr:
        return self.with_partial(()) if self.partial else self

    def gathered(self, axes: Axes) -> DistAttr:
        """This layout with no dim split over `axes`."""
        dims = tuple(without(dim, axes, self.mesh) for dim in self.dims)
        return DistAttr(self.mesh, dims, self.partial, self.reduction)

    def block(self, rank: int) -> Block:
        return _block(self, rank)


@lru_cache(maxsize=1 << 14)
def _block(layout: DistAttr, rank: int) -> Block:
    mesh, coords = layout.mesh, layout.mesh.coords(rank)
    return Block(tuple(tuple(Range(f.size, *map(int, bounds(f, mesh, coords))) for f in dim) for dim in layout.dims))


@lru_cache(maxsize=1 << 12)
def replicated(mesh: ProcessMesh, shape: Shape) -> DistAttr:
    return DistAttr(mesh, tuple((Factor(size),) for size in shape))


def _dim_text(dim: DimLayout) -> str:
    if len(dim) == 1 and not dim[0].spans:
        return "+".join(dim[0].axes) or "_"
    text = ""
    for size, axes, spans in dim:
        ranges = "@" + "|".join(f"{start}-{stop}" for start, stop in spans) if spans else ""
        text += f"({size}{':' * bool(axes)}{'+'.join(axes)}{ranges})"
    return text
