"""Named strategies. Each is only a set of layouts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from spmd.errors import Error, suggest
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import is_whole, subdivided
from spmd.mesh.notation import LayoutSpec, parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.train.model import STREAM, Model, Weight

# For each strategy, the axes that it looks for, in order.
HOMES = {"dp": ("dp", "fsdp"), "fsdp": ("fsdp", "dp"), "tp": ("tp",), "sp": ("sp", "tp")}
IN_USE, AUTO = "weight", "auto"


@dataclass(frozen=True)
class Parallelism:
    """The mesh axis that each strategy uses. With `auto` there are none, and every layout is left open."""

    mesh: ProcessMesh
    axes: dict[str, str]
    auto: bool = False

    def __str__(self) -> str:
        return AUTO if self.auto else "+".join(name for name in HOMES if name in self.axes) or "none"

    def in_use(self, weight: Weight) -> DistAttr:
        if "tp" not in self.axes:
            return parse_layout("...", self.mesh, weight.shape)
        return parse_layout(weight.tensor_parallel.replace("tp", self.axes["tp"]), self.mesh, weight.shape)

    def stored(self, weight: Weight) -> DistAttr:
        layout = self.in_use(weight)
        if "fsdp" not in self.axes:
            return layout
        dims = list(layout.dims)
        index = next((index for index, dim in enumerate(dims) if is_whole(dim)), 0)
        dims[index] = subdivided(dims[index], (self.axes["fsdp"],), self.mesh)
        return DistAttr(self.mesh, tuple(dims))

    def layouts(self, model: Model, per_parameter: Mapping[str, Iterable[str]]) -> dict[str, LayoutSpec]:
        """`per_parameter` has, for the path of each dict that is laid out like the parameters, its keys."""
        if self.auto:
            return {}
        batch = "+".join(self.mesh.ordered(self.axes[name] for name in ("dp", "fsdp") if name in self.axes)) or "_"
        layouts: dict[str, LayoutSpec] = {
            "batch": f"...,{batch},_",
            STREAM: f"{batch},{self.axes.get('sp', '_')},_",
        }
        weights = model.weights()
        layouts |= {f"{IN_USE}.{name}": self.in_use(weight) for name, weight in weights.items()}
        stored = {weight: self.stored(weight) for weight in {*weights.values()}}
        return layouts | {f"{at}.{name}": stored[weights[name]] for at, own in per_parameter.items() for name in own}


def parallelism(strategy: str | None, mesh: ProcessMesh) -> Parallelism:
    """An axis that no named strategy takes does what its own name says."""
    if strategy and strategy.strip().lower() == AUTO:
        return Parallelism(mesh, {}, auto=True)
    axes = {}
    for name in re.split(r"\s*[+,]\s*", strategy.strip().lower()) if strategy else ():
        if name not in HOMES:
            raise Error(f"{name!r} is no strategy. {suggest(name, HOMES)} Combine them like tp+sp.")
        found = [axis for axis in HOMES[name] if axis in mesh.names] or mesh.names
        if len(mesh.names) > 1 and found[0] not in HOMES[name]:
            raise Error(f"The strategy {name} needs a mesh axis named {HOMES[name][0]!r}, which {mesh} lacks. Add it.")
        axes[name] = found[0]
    for axis in mesh.names:
        if axis in HOMES and axis not in axes.values():
            axes[axis] = axis
        elif axis not in axes.values() and mesh[axis] > 1:
            raise Error(f"No strategy uses the mesh axis {axis!r}. Name it {', '.join(HOMES)}, or give --strategy.")
    for first, second in ((a, b) for a in ("dp", "fsdp") for b in ("tp", "sp") if a in axes and b in axes):
        if axes[first] == axes[second]:
            raise Error(f"{first} and {second} each need an axis of their own. Give --mesh {first}=2,{second}=2.")
    return Parallelism(mesh, axes)
