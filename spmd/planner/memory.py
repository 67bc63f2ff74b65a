"""The memory that a plan holds at each step, from the lifetimes of its buffers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spmd.mesh.process_mesh import Ints, ProcessMesh
from spmd.planner.buffers import lifetimes
from spmd.planner.plan import Move, Plan, walk

KINDS = ("arguments", "results", "activations", "gradients", "resharded copies", "temporaries")


class Buffer(NamedTuple):
    """The memory that `slot` is the first to use, held from step `first` to step `last` as `walk` numbers them."""

    slot: int
    kind: str
    nbytes: int
    first: int
    last: int


class Memory(NamedTuple):
    """The fullest rank's buffers, and for each of `KINDS` the bytes that it holds at each step."""

    buffers: list[Buffer]
    held: dict[str, Ints]
    peak_step: int

    @property
    def peak_by_kind(self) -> dict[str, int]:
        return {kind: int(held[self.peak_step]) for kind, held in self.held.items()}

    @property
    def peak_bytes(self) -> int:
        return sum(self.peak_by_kind.values())


def memory_of(plan: Plan) -> Memory:
    """Each buffer counts with its largest block. Arguments and results are held for the whole run."""
    by_mesh: dict[ProcessMesh, list[Buffer]] = {}
    buffers, count = _buffers(plan)
    for buffer in buffers:
        by_mesh.setdefault(plan.slots[buffer.slot].layout.mesh, []).append(buffer)
    if len(by_mesh) <= 1:
        return _summed(buffers, count)
    memberships = dict.fromkeys(tuple(mesh for mesh in by_mesh if rank in mesh) for rank in plan.mesh.ranks)
    options = (_summed([x for mesh in meshes for x in by_mesh[mesh]], count) for meshes in memberships)
    return max(options, key=lambda option: option.peak_bytes)


def _buffers(plan: Plan) -> tuple[list[Buffer], int]:
    steps, live = [step for step, _ in walk(plan.steps)], lifetimes(plan)
    end, found = max(len(steps) - 1, 0), []
    for slot, (first, ends) in live.spans.items():
        last = min(int(ends), end)
        if first < 0 or ends >= len(steps):
            kind, first, last = "arguments" if first < 0 else "results", 0, end
        elif steps[first].backward != steps[last].backward:
            kind = "gradients" if steps[first].backward else "activations"
        else:
            kind = "resharded copies" if isinstance(steps[first], Move) else "temporaries"
        found.append(Buffer(slot, kind, plan.slots[slot].nbytes, first, last))
    return found, end + 1


def _summed(buffers: list[Buffer], count: int) -> Memory:
    changes = {kind: [0] * (count + 1) for kind in KINDS}
    for buffer in buffers:
        changes[buffer.kind][buffer.first] += buffer.nbytes
        changes[buffer.kind][buffer.last + 1] -= buffer.nbytes
    held = {kind: np.cumsum(change[:-1]) for kind, change in changes.items()}
    return Memory(buffers, held, int(np.argmax(sum(held.values()))))
