"""Reads layouts: text such as `dp,(3)(12:tp)(64)/sum:cp`, or a `dims_mapping` list."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, axes_of, size_of
from spmd.mesh.process_mesh import AXIS_NAME, Axes, ProcessMesh

LayoutSpec = str | Sequence[int | Sequence[int]] | DistAttr

MAX_FACTORS = 64
_AXES = rf"{AXIS_NAME}(?:\+{AXIS_NAME})*"
_NUMBER = "[0-9]{1,18}"
_FACTOR = rf"\(({_NUMBER})(?::({_AXES}))?(?:@({_NUMBER}-{_NUMBER}(?:\|{_NUMBER}-{_NUMBER})*))?\)"


def parse_layout(spec: LayoutSpec, mesh: ProcessMesh, shape: Shape, name: str = "the tensor") -> DistAttr:
    """The layout that `spec` gives a tensor. Errors call the tensor `name`."""
    try:
        if isinstance(spec, DistAttr):
            if spec.shape != shape:
                raise Error(f"It was made for shape {spec.shape}. Give it as text instead.")
            return spec
        if isinstance(spec, str):
            return _from_text(spec, mesh, shape)
        if isinstance(spec, list | tuple):
            return _from_mapping(spec, mesh, shape)
        raise Error("Give text such as 'dp,_', or a dims_mapping list such as [0, -1].")
    except Error as error:
        raise Error(f"Bad layout {spec!r:.300} for {name} of shape {shape}. {error.message}") from None


def _from_text(text: str, mesh: ProcessMesh, shape: Shape) -> DistAttr:
    compact = "".join(piece.strip() for piece in re.split(r"([,+:()/@|-])", text))
    body, slash, pending = compact.partition("/")
    entries = body.split(",") if body else []
    if entries.count("...") == 1 and len(entries) <= len(shape) + 1:
        at = entries.index("...")
        entries[at : at + 1] = ["_"] * (len(shape) + 1 - len(entries))
    _need_one_per_dim(entries, shape)
    dims = tuple(_dim(entry, mesh, size) for entry, size in zip(entries, shape))
    if not slash:
        return DistAttr(mesh, dims)
    match = re.fullmatch(rf"([a-z]+):({_AXES})", pending)
    if not match:
        raise Error(f"Cannot read '/{pending}'. Write one kind of partial, like /sum:tp or /max:dp+tp.")
    return DistAttr(mesh, dims, _axes(match[2], mesh), match[1])


def _need_one_per_dim(entries: Sequence[object], shape: Shape) -> None:
    if len(entries) != len(shape):
        raise Error(
            f"It has {len(entries)} entries for {len(shape)} dimensions. "
            "Give one for each: '_' (or -1) keeps a dimension whole, and '...' keeps the rest whole."
        )


def _axes(text: str, mesh: ProcessMesh) -> Axes:
    axes = tuple(text.split("+")) if text else ()
    mesh.count(axes)
    return axes


def _dim(entry: str, mesh: ProcessMesh, size: int) -> DimLayout:
    if entry == "_":
        return (Factor(size),)
    if re.fullmatch(_AXES, entry):
        return (Factor(size, _axes(entry, mesh)),)
    if entry.count("(") > MAX_FACTORS:
        raise Error(f"A dimension has more than the limit of {MAX_FACTORS} factors. Merge some.")
    if not re.fullmatch(f"(?:{_FACTOR})+", entry):
        raise Error(f"Cannot read {entry!r:.80}. Write '_', axes like dp or dp+tp, or factors like (3)(12:tp).")
    dim = tuple(_factor(size, axes, ranges, mesh) for size, axes, ranges in re.findall(_FACTOR, entry))
    if size_of(dim) != size:
        raise Error(f"The factors {entry} multiply to {size_of(dim)}. Make them multiply to {size}.")
    return dim


def _factor(size: str, axes: str, ranges: str, mesh: ProcessMesh) -> Factor:
    spans = tuple((int(start), int(stop)) for start, stop in re.findall("([0-9]+)-([0-9]+)", ranges))
    factor = Factor(int(size), _axes(axes, mesh), spans)
    count = mesh.count(factor.axes)
    if spans and (len(spans) != count or not all(a <= b <= factor.size for a, b in spans)):
        raise Error(f"Give {count} ascending ranges within 0-{size} after '@'.")
    return factor


def _from_mapping(mapping: Sequence[Any], mesh: ProcessMesh, shape: Shape) -> DistAttr:
    _need_one_per_dim(mapping, shape)
    dims = []
    for entry, size in zip(mapping, shape):
        indices = entry if isinstance(entry, list | tuple) else [] if entry == -1 else [entry]
        if not all(isinstance(i, int | np.integer) and 0 <= i < len(mesh.names) for i in indices):
            raise Error(f"{entry!r} is no dim of {mesh!r}. Use -1 or 0 to {len(mesh.names) - 1}.")
        dims.append((Factor(size, tuple(mesh.names[i] for i in indices)),))
    return DistAttr(mesh, tuple(dims))


def split_axes(spec: LayoutSpec, mesh: ProcessMesh, ndim: int) -> list[Axes]:
    """The axes that split each dim, for a tensor whose sizes are not yet known."""
    if isinstance(spec, str):
        # Factors tell their dim's size, and any size will do for the other dims.
        spec = re.sub(r"(?:\([^()]*\)\s*)+", lambda m: "+".join(re.findall(AXIS_NAME, m[0])) or "_", spec)
    shape = spec.shape if isinstance(spec, DistAttr) else (mesh.size,) * ndim
    return [axes_of(dim) for dim in parse_layout(spec, mesh, shape, "a block").dims]
