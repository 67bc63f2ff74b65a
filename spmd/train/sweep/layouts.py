"""What a sweep is asked, and the meshes and settings that it tries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spmd.errors import Error, suggest
from spmd.mesh.cluster import Cluster
from spmd.mesh.process_mesh import ProcessMesh
from spmd.train.model import Model

# Outermost first, in the usual order.
AXES = ("pp", "dp", "cp", "tp")
# Context parallelism is tried for as long as it leaves a rank this many tokens of a sequence.
FEWEST_TOKENS = 1024


@dataclass(frozen=True)
class Question:
    """`pinned` fixes the sizes of some axes. `memory` is the most that a rank may hold."""

    model: Model
    gpus: int
    cluster: Cluster
    batch: int
    seq: int
    dtype: str
    memory: int | None
    dropout: float = 0.0
    pinned: Mapping[str, int] = field(default_factory=dict)


class Sizes(NamedTuple):
    pp: int
    dp: int
    cp: int
    tp: int


class Layout(NamedTuple):
    """`order` has the axes from the outermost on, and `sharding` is the strategy on `dp`."""

    sizes: Sizes
    order: tuple[str, ...]
    sharding: str
    micro_batches: int
    interleave: int
    recompute: str

    @property
    def mesh(self) -> ProcessMesh:
        """`dp` stays even with one rank, for the state is also shared out along `cp` in its name."""
        sizes = self.sizes._asdict()
        return ProcessMesh(**{axis: sizes[axis] for axis in self.order if sizes[axis] > 1 or axis == "dp"})

    @property
    def strategy(self) -> str:
        return self.sharding + "+tp+sp" * (self.sizes.tp > 1)

    def rows(self, batch: int) -> int:
        """The sequences that a rank takes in one micro-batch."""
        return -(-batch // self.micro_batches // self.sizes.dp)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def all_sizes(question: Question) -> list[Sizes]:
    """`tp` divides the key heads and fits a node, each stage has a layer, and each replica a sequence."""
    model, gpus, pinned, seq = question.model, question.gpus, question.pinned, question.seq
    if unknown := [axis for axis in pinned if axis not in AXES]:
        raise Error(f"A sweep has no axis {unknown[0]!r}. {suggest(unknown[0], AXES)}")
    sensible = {
        "pp": lambda n: n <= model.layers,
        "dp": lambda n: n <= question.batch,
        "cp": lambda n: n == 1 or (seq % n == 0 and seq // n >= FEWEST_TOKENS),
        "tp": lambda n: model.kv_heads % n == 0 and n <= question.cluster.ranks_per_node,
    }
    options = {axis: [pinned[axis]] if axis in pinned else [*filter(sensible[axis], _divisors(gpus))] for axis in AXES}
    found = [
        Sizes(pp, dp, cp, tp)
        for tp, cp, pp in itertools.product(options["tp"][::-1], options["cp"], options["pp"])
        if (dp := gpus // (pp * cp * tp)) * pp * cp * tp == gpus and dp in options["dp"] and pp <= model.layers
    ]
    if not found:
        raise Error(
            f"No mesh{' with these sizes' * bool(pinned)} keeps {gpus} GPUs busy with {model.layers} layers and a "
            f"batch of {question.batch}. Give a larger --batch, other --gpus, or sizes in --mesh that divide them."
        )
    return found


def orders(sizes: Sizes, ranks_per_node: int) -> Iterator[tuple[str, ...]]:
    """One order of the axes for each way in which they can share a node."""
    seen = set()
    for order in itertools.permutations(AXES):
        room, near = ranks_per_node, {}
        for axis in reversed(order):
            near[axis] = min(getattr(sizes, axis), max(room, 1))
            room //= getattr(sizes, axis)
        if (key := tuple(near[axis] for axis in AXES)) not in seen:
            seen.add(key)
            yield order
