"""What the executor asks of a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from spmd.graph.ir import Graph
from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import DType
from spmd.planner.program import Compute, Program, Step
from spmd.rules.op import Attrs, Op, Site
from spmd.runtime.buffers import BufferPool
from spmd.runtime.commands import Action, CommandBuffer, Writer, aligned_bytes

Calls = list[tuple[Step, Action]]


class Backend:
    """Maps each op to a kernel, and owns buffers. This one runs every op by its reference kernel, and fuses none."""

    def allocate(self, nbytes: int) -> Array:
        return aligned_bytes(nbytes)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def pool(self, shape: Shape, dtype: DType, keeps: bool) -> Callable[[], Array]:
        """Gives a new array at each call. If it `keeps` memory, that may be of one which is no longer in use."""
        return BufferPool(shape, dtype, keeps).take

    def is_view_of(self, base: Array, x: Array) -> bool:
        return np.may_share_memory(base, x)

    def from_host(self, x: Array) -> Array:
        return x

    def on_host(self, x: Array) -> Array:
        """The host waits for it."""
        return x

    @property
    def for_any_shape(self) -> Backend:
        """One that has nothing to prepare for a new shape."""
        return self

    def commands(self, scratch_bytes: int) -> CommandBuffer:
        return CommandBuffer(scratch_bytes)

    def fuse(self, program: Program, graph: Graph) -> Program:
        """A program that computes the same blocks with this backend's fused ops. It was lowered from `graph`."""
        return program

    def tuned(self, op: Op, attrs: Attrs, site: Site) -> Writer | None:
        """The backend's own kernel, if it has one. That of a view takes only the operands, and returns the results."""
        return None

    def writer(self, op: Op, attrs: Attrs, site: Site) -> Writer:
        """The tuned kernel, or else the reference kernel, whose results are then copied."""

        def reference(*arrays: Array) -> None:
            for out, result in zip(arrays[len(site.inputs) :], op.run(arrays[: len(site.inputs)], attrs, site)):
                np.copyto(out, result)

        def write(commands: CommandBuffer, *arrays: Array) -> None:
            if op.in_place:
                commands.copy(arrays[0], arrays[-1])
                commands.call(op.in_place, arrays[-1], *arrays[1:-1])
            else:
                commands.call(reference, *arrays)

        return self.tuned(op, attrs, site) or write

    def viewer(self, op: Op, attrs: Attrs, site: Site) -> Callable[..., Any]:
        return self.tuned(op, attrs, site) or (lambda *given: op.run(given, attrs, site))

    def is_batched(self, call: Action) -> bool:
        """Whether it can share one call from Python with its neighbours."""
        return False

    def for_batch(self, program: Program, step: Compute) -> Compute:
        """The step in a form that can join a batch, if it has one. That form gives no floating-point warnings."""
        return step

    def batches(self, calls: Calls) -> Iterable[tuple[Step, Action]]:
        return calls
