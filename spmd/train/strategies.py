"""Named strategies. Each is only a set of layouts, apart from `pp`, which cuts the plan that they lead to."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from spmd.errors import Error, suggest
from spmd.frontend.numpy.experts import AT_EXPERTS, AT_TOKENS
from spmd.frontend.numpy.function import ArraySpec
from spmd.mesh.block import Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, canonical, is_whole, subdivided, without
from spmd.mesh.notation import LayoutSpec, parse_layout
from spmd.mesh.process_mesh import Axes, ProcessMesh
from spmd.planner.pipeline.stages import Pipeline, relocated, stage_meshes
from spmd.train.model import HEADS, STREAM, Model, Weight, layer_end

# For each strategy, the axes that it looks for, in order.
HOMES = {
    "dp": ("dp", "fsdp", "zero", "ep"),
    "zero": ("zero", "dp", "ep"),
    "fsdp": ("fsdp", "dp", "ep"),
    "ep": ("ep", "fsdp", "zero", "dp"),
    "tp": ("tp",),
    "sp": ("sp", "tp"),
    "cp": ("cp",),
    "pp": ("pp",),
}
# Strategies of one family may share an axis.
DATA = ("dp", "zero", "fsdp")
BATCH = (*DATA, "ep")
FAMILIES = (BATCH, ("tp", "sp"), ("cp",), ("pp",))
IN_USE, GRADIENT, AUTO, HSDP = "weight", "gradient", "auto", "hsdp"


@dataclass(frozen=True)
class Parallelism:
    """The mesh axis that each strategy uses. With `auto` only `pp` has one, and every layout is left open.

    Under `pp` each stage holds `interleave` chunks, and `stage_layers` may give the layers of each chunk. The
    experts are split along `ep`, and along the `borrowed` axes, which have other strategies too.
    """

    mesh: ProcessMesh
    axes: dict[str, str]
    auto: bool = False
    interleave: int = 1
    stage_layers: tuple[int, ...] = ()
    borrowed: Axes = ()

    def __str__(self) -> str:
        names = [AUTO] * self.auto + [name for name in HOMES if name in self.axes]
        return "+".join(names + [f"ep:{axis}" for axis in self.borrowed]) or "none"

    def count(self, *strategies: str) -> int:
        """How many ranks these strategies span together."""
        return self.mesh.count(self._axes(*strategies))

    @property
    def batch_axes(self) -> str:
        """As a dim of a layout."""
        return "+".join(self._axes(*BATCH)) or "_"

    @property
    def expert_axes(self) -> Axes:
        return self.mesh.ordered(x for x in (*self._axes("ep"), *self.borrowed) if self.mesh[x] > 1)

    def _axes(self, *strategies: str) -> Axes:
        return self.mesh.ordered(self.axes[name] for name in strategies if name in self.axes)

    @cached_property
    def stage_mesh(self) -> ProcessMesh:
        """The mesh that layouts are given on: that of the first stage."""
        return stage_meshes(self.mesh, self.axes["pp"])[0] if self.count("pp") > 1 else self.mesh

    def pipeline(self, model: Model) -> Pipeline | None:
        if self.count("pp") == 1:
            return None
        layers, chunks = self.stage_layers, self.count("pp") * self.interleave
        if layers and (len(layers) != chunks or sum(layers) != model.layers or 0 in layers[1:-1]):
            raise Error(
                f"--stage-layers gives {sum(layers)} layers to {len(layers)} chunks. Give the model's {model.layers} "
                f"to {chunks}; only the first and the last may have none."
            )
        cuts = [layer_end(count - 1) for count in itertools.accumulate(layers[:-1])]
        return Pipeline(self.axes["pp"], self.interleave, cuts)

    def in_use(self, weight: Weight) -> DistAttr:
        """An axis that splits the experts does not split their matrices too."""
        experts = self.expert_axes if weight.experts else ()
        text, axis = weight.tensor_parallel.removeprefix("ep,"), self.axes.get("tp")
        text = "..." if axis in (None, *experts) else text.replace("tp", str(axis))
        return parse_layout(
            f"{'+'.join(experts) or '_'},{text}" if weight.experts else text, self.stage_mesh, weight.shape
        )

    def stored(self, weight: Weight, is_state: bool = False) -> DistAttr:
        """Of a parameter, or of its optimizer state. Ranks along `cp` and `ep` that have the same weights share too."""
        layout, sharing = self.in_use(weight), self._axes("fsdp", *["zero"] * is_state)
        if not sharing:
            return layout
        dims = list(layout.dims)
        index = next((index for index, dim in enumerate(dims) if is_whole(dim)), 0)
        axes = dict.fromkeys((*self._axes("fsdp" if "fsdp" in self.axes else "zero", "ep", "cp"), *sharing))
        dims[index] = subdivided(dims[index], tuple(x for x in axes if x not in layout.split_axes), layout.mesh)
        return DistAttr(layout.mesh, tuple(dims))

    def layouts(
        self,
        model: Model,
        per_parameter: Mapping[str, Iterable[str]],
        shape: Shape,
        sums: Iterable[str] = (),
        weights: Mapping[str, Weight] | None = None,
        scatters: bool = False,
    ) -> dict[str, LayoutSpec]:
        """`per_parameter` has, for the path of each dict that is laid out like the parameters, its keys.

        `shape` is the batch's. `sums` are the parameters whose gradients are added up over micro-batches: whole, or
        if it `scatters` each micro-batch's, laid out as the parameters are. `weights` replace the model's.
        """
        if self.auto:
            return {}
        weights, layouts = weights or model.weights(), self._activations(model, shape[-1])
        layouts |= self.routed_layouts(weights.values(), *shape[-2:])
        in_use = {weight: self.in_use(weight) for weight in {*weights.values()}}
        layouts |= {f"{IN_USE}.{name}": in_use[weight] for name, weight in weights.items()}
        for at, names in per_parameter.items():
            stored = {weight: self.stored(weight, not at.endswith("params")) for weight in in_use}
            layouts |= {f"{at}.{name}": stored[weights[name]] for name in names}
        if self.count("sp", "cp") == 1 and not scatters:
            return layouts
        # Left free, a gradient may follow the split sequence: a rank would then sum a whole embedding's.
        own, parts = {x for x in self._axes("tp", "sp") if self.mesh[x] > 1}, self._axes(*BATCH, "cp")
        split = {
            weight: self.stored(weight) if scatters else x for weight, x in in_use.items() if own <= {*x.split_axes}
        }
        split = {weight: x.with_partial({*parts} - {*x.split_axes}) for weight, x in split.items()}
        return layouts | {f"{GRADIENT}.{name}": split[weights[name]] for name in sums if weights[name] in split}

    def routed_layouts(self, weights: Iterable[Weight], rows: int, seq: int) -> dict[str, LayoutSpec]:
        """Routed tensors have the stream's tokens in one dim."""
        if not (experts := self.expert_axes):
            return {}
        if not any(weight.experts for weight in weights):
            raise Error("ep splits a model's experts, and this one has none. Use dp in its place.")
        mesh, factors = self.stage_mesh, (Factor(rows, self._axes(*BATCH)), *self._sequence(seq)[1])
        tokens, gathered = (DistAttr(mesh, (dim,)) for dim in (factors, without(factors, experts, mesh)))
        return {AT_TOKENS: f"{tokens},...", AT_EXPERTS: f"{gathered},{'+'.join(experts)},..."}

    def _sequence(self, seq: int) -> tuple[DimLayout, DimLayout]:
        """Its layout in attention, and in the stream."""
        stripes = striped(seq, self.axes["cp"], self.stage_mesh) if self.count("cp") > 1 else (Factor(seq),)
        return stripes, subdivided(stripes, self._axes("sp"), self.stage_mesh)

    def forward_layouts(self, model: Model, params: Mapping[str, Any], shape: Shape) -> dict[str, LayoutSpec]:
        """For one forward pass on a batch of this shape. In a pipeline, activations go to each weight's stage."""
        layouts = self.layouts(model, {}, shape)
        if self.count("pp") == 1 or self.auto:
            return layouts
        weights = model.weights()
        homes = {f"{IN_USE}.{n}": relocated(self.in_use(weights[n]), x.layout.mesh) for n, x in params.items()}
        return {"batch": layouts["batch"], **homes}

    def _activations(self, model: Model, seq: int) -> dict[str, LayoutSpec]:
        batch, mesh = self.batch_axes, self.stage_mesh
        if self.count("cp") == 1:
            return {"batch": f"...,{batch},_", STREAM: f"{batch},{self.axes.get('sp', '_')},_"}
        tokens, stream = (DistAttr(mesh, (dim,)) for dim in self._sequence(seq))
        if not model.heads or not isinstance(model.inputs((1, seq), "float32"), ArraySpec):
            raise Error("cp needs one sequence of tokens, and attention by PyTorch's own function. Plan without it.")
        heads = f"({model.kv_heads}:{self.axes['tp']})({model.heads // model.kv_heads})" if "tp" in self.axes else "_"
        return {"batch": f"...,{batch},{tokens}", STREAM: f"{batch},{stream},_", HEADS: f"{batch},{tokens},{heads},_"}


def parallelism(
    strategy: str | None, mesh: ProcessMesh, interleave: int = 1, stage_layers: str | Iterable[int] | None = None
) -> Parallelism:
    """An axis that no named strategy takes does what its own name says."""
    names = re.split(r"\s*[+,]\s*", strategy.strip().lower()) if strategy else []
    is_auto = {*names} - {"pp"} == {AUTO}
    borrowed = [name.removeprefix("ep:") for name in names if name.startswith("ep:")]
    if HSDP in names and not {"dp", "fsdp"} <= {*mesh.names}:
        raise Error(
            f"hsdp shards along an axis fsdp and replicates along dp, which {mesh} lacks. Give --mesh dp=8,fsdp=8."
        )
    names = [name for name in names if name != HSDP and not name.startswith("ep:")]
    if "ep" in names and "cp" in mesh.names and not {*HOMES["ep"]} & {*mesh.names}:
        names, borrowed = [name for name in names if name != "ep"], [*borrowed, "cp"]
    axes = dict.fromkeys({"pp"} & {*mesh.names}, "pp") if is_auto else _assigned(names, mesh)
    if odd := [axis for axis in borrowed if axis not in mesh.names or axis == axes.get("pp")]:
        raise Error(f"ep:{odd[0]} needs an axis of {mesh} within a stage. Name one, as in ep:tp.")
    parallel = Parallelism(mesh, axes, is_auto, interleave, _counts(stage_layers), mesh.ordered(borrowed))
    if (interleave > 1 or parallel.stage_layers) and parallel.count("pp") == 1:
        raise Error("--interleave and --stage-layers are for a pipeline. Add an axis such as pp=2 to --mesh.")
    return parallel


def _assigned(names: list[str], mesh: ProcessMesh) -> dict[str, str]:
    axes = {}
    for name in names:
        if name not in HOMES:
            raise Error(f"{name!r} is no strategy. {suggest(name, [*HOMES, HSDP])} Combine them like tp+sp.")
        found = [axis for axis in HOMES[name] if axis in mesh.names] or mesh.names
        if len(mesh.names) > 1 and found[0] not in HOMES[name]:
            raise Error(f"The strategy {name} needs a mesh axis named {HOMES[name][0]!r}, which {mesh} lacks. Add it.")
        axes[name] = found[0]
    for axis in mesh.names:
        if axis == "ep" or (axis in HOMES and axis not in axes.values()):
            axes[axis] = axis
        elif axis not in axes.values() and mesh[axis] > 1:
            raise Error(f"No strategy uses the mesh axis {axis!r}. Name it {', '.join(HOMES)}, or give --strategy.")
    for first, second in (pair for two in itertools.combinations(FAMILIES, 2) for pair in itertools.product(*two)):
        if first in axes and axes[first] == axes.get(second):
            raise Error(f"{first} and {second} each need an axis of their own. Give --mesh {first}=2,{second}=2.")
    return axes


def _counts(layers: str | Iterable[int] | None) -> tuple[int, ...]:
    if not isinstance(layers, str):
        return tuple(layers or ())
    if not re.fullmatch(r"\s*[0-9]{1,6}(\s*,\s*[0-9]{1,6})*\s*", layers):
        raise Error(f"Cannot read --stage-layers {layers!r}. Give each chunk's layers, like 3,4,4,3.")
    return tuple(map(int, layers.split(",")))


# With stripes of w tokens, the last of n ranks has 2 w (n - 1) / seq more work than the first.
IMBALANCE = 0.01


def striped(seq: int, axis: str, mesh: ProcessMesh) -> DimLayout:
    """The widest stripes within `IMBALANCE`, or else single tokens. A length that does not divide is cut plainly."""
    share, rest = divmod(seq, mesh[axis])
    if rest:
        return canonical((Factor(seq, (axis,)),), mesh)
    widest = max(int(IMBALANCE * seq / 2 / max(mesh[axis] - 1, 1)), 1)
    width = next(width for width in range(widest, 0, -1) if share % width == 0)
    return canonical((Factor(share // width), Factor(mesh[axis], (axis,)), Factor(width)), mesh)
