"""What a sweep is asked, and the meshes and settings that it tries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spmd.errors import Error, suggest
from spmd.mesh.cluster import Cluster
from spmd.mesh.process_mesh import Axes, Ints, ProcessMesh
from spmd.train.step import TrainStep

# Outermost first, in the usual order.
AXES = ("pp", "dp", "cp", "tp")
# Those of a stage, with the data-parallel ranks told apart.
STAGE_AXES = ("dp", "fsdp", "ep", "cp", "tp")
# Context parallelism is tried for as long as it leaves a rank this many tokens of a sequence. Experts need more.
FEWEST_TOKENS, FEWEST_ROUTED = 1024, 4096
# tp splits an expert's matrices only if that leaves them this wide. Otherwise its ranks take whole experts.
NARROWEST_EXPERT = 4096


@dataclass(frozen=True)
class Question:
    """`step` has the whole batch. `pinned` fixes the sizes of some axes. `memory` is the most that a rank may hold."""

    step: TrainStep
    gpus: int
    cluster: Cluster
    memory: int | None
    pinned: Mapping[str, int] = field(default_factory=dict)


class Sizes(NamedTuple):
    """The `ep` ranks that share out the experts are taken from the `borrowed` axes, and then from `dp`."""

    pp: int
    dp: int
    cp: int
    tp: int
    ep: int = 1
    borrowed: Axes = ()

    @property
    def ep_of_dp(self) -> int:
        return self.ep // math.prod(getattr(self, axis) for axis in self.borrowed)


class Layout(NamedTuple):
    """`order` has the axes from the outermost on, and `sharding` is the strategy on `dp`: zero, fsdp or hsdp.

    Under hsdp the axis `fsdp` has `shards` ranks. If it `scatters`, each micro-batch's gradients are reduced.
    """

    sizes: Sizes
    order: tuple[str, ...]
    sharding: str
    micro_batches: int
    interleave: int
    recompute: str
    shards: int = 1
    scatters: bool = False

    @property
    def _axes(self) -> dict[str, int]:
        data = {
            "dp": self.sizes.dp // self.sizes.ep_of_dp // self.shards,
            "fsdp": self.shards,
            "ep": self.sizes.ep_of_dp,
        }
        parts = (data if axis == "dp" else {axis: getattr(self.sizes, axis)} for axis in self.order)
        return {axis: size for part in parts for axis, size in part.items()}

    @property
    def mesh(self) -> ProcessMesh:
        """`dp` stays even with one rank, for the state is also shared out along `cp` and `ep` in its name."""
        kept = ("dp", "fsdp")[: 1 + (self.sharding == "hsdp")]
        return ProcessMesh(**{axis: size for axis, size in self._axes.items() if size > 1 or axis in kept})

    @property
    def strategy(self) -> str:
        experts = ["ep"] * (self.sizes.ep_of_dp > 1) + [f"ep:{axis}" for axis in self.sizes.borrowed]
        return "+".join([self.sharding, *["tp", "sp"] * (self.sizes.tp > 1), *experts])

    def rows(self, batch: int) -> int:
        """The sequences that a rank takes in one micro-batch."""
        return -(-batch // self.micro_batches // self.sizes.dp)

    def ranks(self, stage: int = 0) -> Ints:
        """Along the `STAGE_AXES`. What shards the weights is `fsdp`, whatever the mesh calls it."""
        grid = _grid((*self._axes.items(),))[stage]
        return grid.swapaxes(0, 1) if self.sharding == "fsdp" else grid


@lru_cache(maxsize=16)
def _grid(axes: tuple[tuple[str, int], ...]) -> Ints:
    names, shape = zip(*axes)
    return np.arange(math.prod(shape)).reshape(shape).transpose([*map(names.index, ("pp", *STAGE_AXES))])


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def all_sizes(question: Question) -> list[Sizes]:
    """`tp` divides the key heads and fits a node, each stage has a layer, and each replica a sequence."""
    model, gpus, pinned, seq = question.step.model, question.gpus, question.pinned, question.step.seq
    stacks = [x for x in model.weights().values() if x.experts and len(x.shape) == 3]
    if unknown := [axis for axis in pinned if axis not in (known := (*AXES, *["ep"] * bool(stacks)))]:
        raise Error(f"This sweep has no axis {unknown[0]!r}. {suggest(unknown[0], known)}")
    fewest = FEWEST_ROUTED if stacks else FEWEST_TOKENS
    sensible = {
        "pp": lambda n: n <= model.layers,
        "dp": lambda n: n <= question.step.batch,
        "cp": lambda n: n == 1 or (model.heads and seq % n == 0 and seq // n >= fewest),
        "tp": lambda n: model.kv_heads % n == 0 and n <= question.cluster.ranks_per_node,
    }
    options = {axis: [pinned[axis]] if axis in pinned else [*filter(sensible[axis], divisors(gpus))] for axis in AXES}
    found = [
        Sizes(pp, dp, cp, tp)
        for tp, cp, pp in itertools.product(options["tp"][:: 1 if stacks else -1], options["cp"], options["pp"])
        if (dp := gpus // (pp * cp * tp)) * pp * cp * tp == gpus and dp in options["dp"] and pp <= model.layers
    ]
    if stacks:
        # Of an expert's two matrices, the last takes its inner width to the stream's.
        experts, inner = (
            stacks[0].experts,
            math.prod(stacks[-1].shape[1:]) // next(iter(model.weights().values())).shape[-1],
        )
        counts = [pinned["ep"]] if "ep" in pinned else divisors(experts)
        found = [own for x in found for n in counts if (own := _with_experts(x, n, experts, inner, "ep" in pinned))]
    if not found:
        raise Error(
            f"No mesh{' with these sizes' * bool(pinned)} keeps {gpus} GPUs busy with {model.layers} layers and a "
            f"batch of {question.step.batch}. Give a larger --batch, other --gpus, or other sizes in --mesh."
        )
    return found


def _with_experts(sizes: Sizes, ep: int, experts: int, inner: int, is_pinned: bool) -> Sizes | None:
    is_narrow, sizes = inner < NARROWEST_EXPERT * sizes.tp and not experts % sizes.tp, sizes._replace(ep=ep)
    for axis in ("tp", "cp")[not is_narrow :]:
        if (size := getattr(sizes, axis)) > 1 and not sizes.ep_of_dp % size:
            sizes = sizes._replace(borrowed=(axis, *sizes.borrowed))
    is_sensible = is_pinned or not is_narrow or not ep % sizes.tp
    return sizes if is_sensible and not sizes.dp % sizes.ep_of_dp else None


def orders(sizes: Sizes, ranks_per_node: int) -> Iterator[tuple[str, ...]]:
    """One order of the axes for each way in which they can share a node. Experts want the usual one."""
    seen = set()
    for order in [AXES] if sizes.ep > 1 else itertools.permutations(AXES):
        room, near = ranks_per_node, {}
        for axis in reversed(order):
            near[axis] = min(getattr(sizes, axis), max(room, 1))
            room //= getattr(sizes, axis)
        if (key := tuple(near[axis] for axis in AXES)) not in seen:
            seen.add(key)
            yield order
