"""The plan for one kind of call of a module, cut in two inside an `autograd.Function`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd.api.choosing import Goal, no_collection
from spmd.api.origin import FromFunction, Options
from spmd.api.planning import Plan
from spmd.errors import Error
from spmd.frontend.torch.modules import ModuleCall
from spmd.frontend.torch.tensors import as_array, as_tensor
from spmd.graph.patterns import Pattern
from spmd.mesh.block import Array
from spmd.mesh.dialects import DIALECTS
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import axes_of
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.passes import forward_and_backward
from spmd.runtime.cpu.backend import CPU
from spmd.runtime.executor import Executor
from spmd.runtime.torch.communicator import TorchCommunicator

WHOLE = "..."
communicator = cache(TorchCommunicator)


class Setting(NamedTuple):
    mesh: ProcessMesh
    device_mesh: Any
    patterns: tuple[Pattern, ...]
    goal: Goal


def placements(layout: DistAttr) -> list[Any]:
    if objection := "cannot hold a partial here" if layout.partial else DIALECTS["torch"].objection(layout):
        raise Error(f"The layout [{layout}] is of no use for a parameter: DTensor {objection}. Split it plainly.")
    dims = {axis: number for number, dim in enumerate(layout.dims) for axis in axes_of(dim)}
    return [Shard(dims[axis]) if axis in dims else Replicate() for axis in layout.mesh.names]


def planned(
    call: ModuleCall,
    differentiated: Sequence[str],
    mesh: ProcessMesh,
    layouts: Mapping[str, Any] | None,
    patterns: tuple[Pattern, ...],
    goal: Goal,
) -> Plan:
    """A parameter's gradient is laid out like it. The other results are whole, but for those beside a loss."""
    sources = call.reaching(differentiated)
    ties = {f"out.grads.{name}": name for name in sources if name.startswith("params.")}
    whole = [f"outputs.{name}" for name in call.outputs if name not in call.beside_a_loss]
    whole += [f"buffers.{x}" for x in call.written] + [f"grads.{x}" for x in sources if x.startswith("inputs.")]
    options = Options(layouts, {f"out.{name}": WHOLE for name in whole}, (), True, patterns, goal, ties=ties)
    with no_collection():
        return Plan(FromFunction(call.step, (*call.arguments(differentiated),), mesh, None, options))


class _Halves:
    """The plan that takes gradients for these outputs, and an executor for each of its passes."""

    def __init__(self, passes: Passes, differentiated: tuple[str, ...], layouts: Mapping[str, Any]) -> None:
        setting, self.sources = passes.setting, passes.call.reaching(differentiated)
        self.plan = planned(passes.call, differentiated, setting.mesh, layouts, setting.patterns, setting.goal)
        graph, self.whole = self.plan._lowered.graph, self.plan._lowered.chosen.lowered
        halves = forward_and_backward(self.whole, [x for x in self.whole.outputs if not x.startswith("out.grads.")])
        fused = (CPU.fuse(program, graph) if setting.patterns else program for program in halves)
        self.forward, self.backward = (Executor(program, CPU, communicator()) for program in fused)

    def run(self, executor: Executor, tensors: Mapping[str, Any], saved: Mapping[str, Array]) -> dict[str, Array]:
        """From `DTensor`s, and whole tensors of which this rank reads its block, to its blocks of the results."""
        rank, program = communicator().rank, executor.program

        def block(name: str) -> Array:
            layout, x = program.slots[program.inputs[name]].layout, tensors[name]
            if isinstance(x, DTensor):
                is_there = list(x.placements) == placements(layout)
                return as_array((x if is_there else x.redistribute(placements=placements(layout))).to_local())
            ranges: Any = [slice(start, stop) for ((_, start, stop),) in layout.block(rank).dims]
            return as_array(x)[(*ranges, ...)]

        given = {name: {rank: saved[name] if name in saved else block(name)} for name in program.inputs}
        with communicator().lock, np.errstate(all="ignore"):
            return {name: blocks[rank] for name, blocks in executor.run(given).items()}


class Passes:
    """If the module returns a loss, the plan is for the gradient of that alone, and its other outputs stay sharded."""

    def __init__(self, call: ModuleCall, setting: Setting, layouts: Mapping[str, Any]) -> None:
        self.call, self.setting = call, setting
        self.usual = first = _Halves(self, call.usually_differentiated, layouts)
        self.plan, self._halves = first.plan, {call.usually_differentiated: first}
        self.is_random = "seed" in first.forward.program.inputs
        self.parameter_layouts = {path: x for path, x in self.plan.layouts.items() if path.startswith("params.")}

    def halves_for(self, differentiated: tuple[str, ...]) -> _Halves:
        if differentiated not in self._halves:
            self._halves[differentiated] = _Halves(self, differentiated, self.parameter_layouts)
        return self._halves[differentiated]

    def __call__(self, model: Any, inputs: Mapping[str, Any], seed: int) -> Any:
        sides = {"params": model.named_parameters(), "buffers": model.named_buffers(), "inputs": inputs.items()}
        tensors = {f"{side}.{name}": x for side, pairs in sides.items() for name, x in pairs}
        tensors["seed"] = torch.tensor(seed)
        return self.call.returned(dict(zip(self.call.outputs, _Run.apply(self, [*tensors], *tensors.values()))))

    def sharded_like(self, block: Array, layout: DistAttr) -> Any:
        strides = torch.empty(layout.shape, device="meta").stride()
        mesh, shape = self.setting.device_mesh, torch.Size(layout.shape)
        return DTensor.from_local(as_tensor(block), mesh, placements(layout), shape=shape, stride=strides)


class _Run(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, passes: Passes, names: Sequence[str], *given: Any) -> tuple[Any, ...]:
        halves, call, tensors = passes.usual, passes.call, dict(zip(names, given))
        blocks, whole = halves.run(halves.forward, tensors, {}), halves.whole

        def result(name: str) -> Array:
            """The user may write to it, so it is a copy if the backward pass reads it."""
            return blocks.pop(name) if name in blocks else blocks[str(whole.outputs[name])].copy()

        outputs = {}
        for name in call.outputs:
            block, layout = result(path := f"out.outputs.{name}"), whole.slots[whole.outputs[path]].layout
            outputs[name] = passes.sharded_like(block, layout) if name in call.beside_a_loss else as_tensor(block)
        for name in call.written:
            buffer, tensors[f"buffers.{name}"] = tensors[f"buffers.{name}"], tensors[f"buffers.{name}"].clone()
            buffer.copy_(as_tensor(result(f"out.buffers.{name}")))
        ctx.passes, ctx.names, ctx.kept = passes, names, [*blocks]
        ctx.save_for_backward(*tensors.values(), *map(as_tensor, blocks.values()))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for name, x in outputs.items() if name not in call.differentiable))
        return (*outputs.values(),)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *output_grads: Any) -> tuple[Any, ...]:
        passes, held = ctx.passes, ctx.saved_tensors
        given = {name: dy for name, dy in zip(passes.call.outputs, output_grads) if dy is not None}
        tensors = dict(zip(ctx.names, held)) | {f"output_grads.{name}": dy for name, dy in given.items()}
        if (halves := passes.halves_for((*given,))) is passes.usual:
            saved = dict(zip(ctx.kept, map(as_array, held[len(ctx.names) :])))
        else:
            # Another plan keeps other values, so its forward pass runs first, with the same random numbers.
            saved = halves.run(halves.forward, tensors, {})
        blocks, grads = halves.run(halves.backward, tensors, saved), {}
        for name in halves.sources:
            block, layout = blocks[path := f"out.grads.{name}"], halves.whole.slots[halves.whole.outputs[path]].layout
            grads[name] = passes.sharded_like(block, layout) if name.startswith("params.") else as_tensor(block)
        return None, None, *map(grads.get, ctx.names)
