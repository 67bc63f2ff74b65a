"""The CPU as a `Backend`."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterator
from functools import cache

from spmd.graph.ir import Graph
from spmd.planner.program import Compute, Program, Step
from spmd.rules.op import Attrs, Op, Site
from spmd.runtime.backend import Backend, Calls
from spmd.runtime.commands import Action, CommandBuffer, Writer
from spmd.runtime.cpu.chains import as_own_loop
from spmd.runtime.cpu.commands import LONGEST_BATCH, CpuCommands, batch, is_brief
from spmd.runtime.cpu.fusion import fuse_locally
from spmd.runtime.cpu.registry import tuned_writer


@cache
def _load_kernels() -> None:
    """Late, so that planning does not wait for them."""
    importlib.import_module("spmd.runtime.cpu.kernels")


class CpuBackend(Backend):
    @property
    def for_any_shape(self) -> Backend:
        return Backend()

    def commands(self, scratch_bytes: int) -> CommandBuffer:
        return CpuCommands(scratch_bytes)

    def fuse(self, program: Program, graph: Graph) -> Program:
        return fuse_locally(program, graph)

    def tuned(self, op: Op, attrs: Attrs, site: Site) -> Writer | None:
        _load_kernels()
        return tuned_writer(op, attrs, site)

    def is_batched(self, call: Action) -> bool:
        return is_brief(call)

    def for_batch(self, program: Program, step: Compute) -> Compute:
        return as_own_loop(program, step) or step

    def batches(self, calls: Calls) -> Iterator[tuple[Step, Action]]:
        for are_brief, group in itertools.groupby(calls, lambda entry: is_brief(entry[1])):
            run = [*group]
            if not are_brief:
                yield from run
                continue
            for start in range(0, len(run), LONGEST_BATCH):
                yield run[start][0], batch([call for _, call in run[start : start + LONGEST_BATCH]])


CPU = CpuBackend()
