"""A program: the steps of all ranks, as plain data that can be printed, priced and run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spmd.errors import Source
from spmd.graph.ir import Layers, Var, first_layer
from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.hops import Hop
from spmd.mesh.process_mesh import Axes, ProcessMesh
from spmd.mesh.reductions import DType
from spmd.mesh.reshard import most_received
from spmd.planner.schedules import Order
from spmd.rules.op import Attrs, Op
from spmd.rules.value import TensorType


class Slot(NamedTuple):
    """A value in one layout. `var` is its variable in the traced graph; a decomposition's own have none.

    With `layers` it stands for one array in each of them.
    """

    name: str
    dtype: DType
    layout: DistAttr
    var: Var | None = None
    layers: Layers | None = None
    density: float = 1

    @property
    def type(self) -> TensorType:
        return TensorType(self.layout.shape, self.dtype, self.density)

    @property
    def is_routed(self) -> bool:
        return self.density < 1

    @property
    def itemsize(self) -> float:
        return self.dtype.itemsize * self.density

    @property
    def nbytes(self) -> int:
        """On the rank that holds the most."""
        return math.ceil(self.layout.largest_block * self.itemsize)


class Compute(NamedTuple):
    """`place` is that of the graph's node: it tells which forward op a backward one serves."""

    op: Op
    attrs: Attrs
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    source: Source | None = None
    backward: bool = False
    place: int = 0

    @property
    def is_view(self) -> bool:
        return self.op.view


class Move(NamedTuple):
    """If `bucketed`, it travels in the same messages as the next step, which is a move of its kind.

    In a scan over layers, the buckets of `sharers` layers are one.
    """

    hop: Hop
    reads: tuple[int]
    writes: tuple[int]
    why: str
    source: Source | None = None
    backward: bool = False
    bucketed: bool = False
    sharers: int = 1

    @property
    def is_view(self) -> bool:
        """A window on a rank's own block needs no copy."""
        pairs = zip(self.hop.source.dims, self.hop.target.dims)
        plain = all(old == new or len(old) == len(new) == 1 for old, new in pairs)
        return self.hop.kind == "slice" and self.hop.target.has_halo and plain


class Pass(NamedTuple):
    """One chunk of a pipeline, forwards or backwards, on one micro-batch. `sends` go to later passes."""

    steps: tuple[Step, ...]
    sends: tuple[Move, ...]
    carried: tuple[tuple[int, int], ...]


class Schedule(NamedTuple):
    """The passes of a pipeline, in the order in which a micro-batch takes them, and the meshes of its stages."""

    axis: str
    meshes: tuple[ProcessMesh, ...]
    passes: tuple[Pass, ...]

    def order(self, rounds: int) -> Order:
        return Order(len(self.meshes), len(self.passes) // 2 // len(self.meshes), rounds)


class Repeat(NamedTuple):
    """After each round, the second slot of each carried pair is copied into the first.

    With a `schedule`, the steps are those of its passes, and the rounds overlap. One over `layers` is only
    shown and priced: what runs is lowered with each layer written out.
    """

    rounds: int
    steps: tuple[Step, ...]
    carried: tuple[tuple[int, int], ...]
    schedule: Schedule | None = None
    layers: Layers | None = None
    reverse: bool = False

    @staticmethod
    def of_passes(rounds: int, schedule: Schedule) -> Repeat:
        steps = tuple(step for x in schedule.passes for step in x.steps + x.sends)
        return Repeat(rounds, steps, tuple(pair for x in schedule.passes for pair in x.carried), schedule)


Step = Compute | Move | Repeat


def walk(steps: Sequence[Step], rounds: int = 1) -> Iterator[tuple[Compute | Move, int]]:
    """Each step once, with the number of times that it runs."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from walk(step.steps, rounds * step.rounds)
        else:
            yield step, rounds


def slots_read(step: Step) -> Sequence[int]:
    if not isinstance(step, Repeat):
        return step.reads
    return [*{slot for inner in step.steps for slot in slots_read(inner)}.union(*step.carried)]


@dataclass(frozen=True)
class Collective:
    """`bytes` is the most that a rank receives each time; it runs `count` times in one run of the plan."""

    kind: str
    axes: Axes
    why: str
    tensor: str
    shape: tuple[int, ...]
    bytes: int
    count: int
    backward: bool
    source: str


class Fusion(NamedTuple):
    pattern: str
    source: Source | None


class Staging(NamedTuple):
    """All that a pipeline is made from: the `whole` plan on one stage's mesh, and the places where it is cut.

    `ties` names, for a result, the argument whose stage it keeps.
    """

    whole: Program
    axis: str
    cuts: tuple[int, ...]
    ties: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Program:
    """All ranks follow the same steps, each skipping those on meshes that it is not part of.

    Ranks on different meshes, such as pipeline stages, so have programs of their own, joined by the moves
    between the meshes.
    """

    mesh: ProcessMesh
    cluster: Cluster
    slots: tuple[Slot, ...]
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    steps: tuple[Step, ...]
    donated: frozenset[str] = frozenset()
    fused: tuple[Fusion, ...] = ()
    staging: Staging | None = None

    @cached_property
    def pipeline(self) -> Repeat | None:
        """The loop that has a schedule."""
        return next((step for step in self.steps if isinstance(step, Repeat) and step.schedule), None)

    def by_path(self, ends: Mapping[str, int]) -> dict[str, int]:
        """The inputs or the outputs, with a name for each layer's array."""
        found, renamed = dict[str, int](), first_layer if any(self.slots[x].layers for x in ends.values()) else str
        for name, slot in ends.items():
            layers = self.slots[slot].layers
            found |= {layers.renamed(name, x): slot for x in layers.each()} if layers else {renamed(name): slot}
        return found

    @cached_property
    def collectives(self) -> list[Collective]:
        found = []
        for step, count in walk(self.steps):
            if isinstance(step, Move) and not step.hop.is_local:
                slot, hop = self.slots[step.reads[0]], step.hop
                size = math.ceil(np.max(hop.received) * slot.itemsize)
                facts = slot.name, slot.layout.shape, size, count, step.backward, str(step.source or "")
                found.append(Collective(hop.kind, hop.axes, step.why, *facts))
        return found

    @cached_property
    def bytes_received(self) -> int:
        moves = [(step, count) for step, count in walk(self.steps) if isinstance(step, Move)]
        return most_received([(m.hop, count * self.slots[m.reads[0]].itemsize) for m, count in moves])
