"""The plan for one kind of call of a module, cut in two inside an `autograd.Function`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from spmd.api.agreement import fingerprint
from spmd.api.choosing import Goal, no_collection
from spmd.api.origin import FromFunction, Options
from spmd.api.planning import Plan
from spmd.frontend.numpy.function import ArraySpec, pure
from spmd.frontend.torch.modules import ModuleCall
from spmd.graph.patterns import Pattern
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.buckets import fill_buckets
from spmd.planner.passes import forward_and_backward
from spmd.planner.program import Program
from spmd.rules.ops.optimizer import AdamScalars, adam
from spmd.runtime.cpu.fusion import fuse_locally
from spmd.runtime.executor import Executor
from spmd.runtime.routed import Rows
from spmd.runtime.torch.arrays import DeviceArray
from spmd.runtime.torch.backend import TorchBackend, running
from spmd.runtime.torch.communicator import of_default_group
from spmd.torch.ranks import Ranks, objection, placements

WHOLE = "..."
MOMENTS = ("first", "second")

# Before the name of a routed value that is saved, for its mask.
CHOSEN = "chosen:"


class Setting(NamedTuple):
    """With `has_optimizer`, a plan counts the time and the memory of an Adam, though the user's own runs."""

    mesh: ProcessMesh
    patterns: tuple[Pattern, ...]
    goal: Goal
    has_optimizer: bool = False
    recompute: bool | None = None


def planned(
    call: ModuleCall,
    differentiated: Sequence[str],
    layouts: Mapping[str, Any] | None,
    setting: Setting,
    sharded: Collection[str] | None = None,
) -> Plan:
    """A gradient is laid out like its source. The outputs are whole, but for the `sharded`: those beside a loss."""
    sources, arguments = call.reaching(differentiated), call.arguments(differentiated)
    trained = [name.removeprefix("params.") for name in sources if name.startswith("params.")]
    ties = {f"out.grads.params.{name}": f"params.{name}" for name in trained}
    whole = [f"outputs.{x}" for x in call.outputs if x not in (call.beside_a_loss if sharded is None else sharded)]
    whole += [f"buffers.{x}" for x in call.written] + [f"grads.{x}" for x in sources if x.startswith("inputs.")]
    step: Callable[..., Any] = call.step
    donated = []

    @pure
    def training_step(params: Any, buffers: Any, inputs: Any, output_grads: Any, seed: Any, optimizer: Any) -> Any:
        results = call.step(params, buffers, inputs, output_grads, seed)
        updated: dict[str, Any] = {}
        for name in trained:
            moments = (optimizer[key][name] for key in MOMENTS)
            new = adam(params[name], results["grads"][f"params.{name}"], *moments, optimizer["settings"])
            updated |= {f"{key}.{name}": x for key, x in zip(("params", *MOMENTS), new)}
        return results | {"updated": updated}

    if setting.has_optimizer and trained:
        step, moments = training_step, {key: {name: arguments[0][name] for name in trained} for key in MOMENTS}
        arguments.append(moments | {"settings": ArraySpec((len(AdamScalars._fields),), np.float64)})
        for name in trained:
            own = [f"optimizer.{key}.{name}" for key in MOMENTS]
            ties |= dict.fromkeys([*own, *(f"out.updated.{x}.{name}" for x in ("params", *MOMENTS))], f"params.{name}")
        donated = ["params", *(f"optimizer.{key}" for key in MOMENTS)]
    outs = {f"out.{name}": WHOLE for name in whole}
    options = Options(layouts, outs, donated, True, setting.patterns, setting.goal, ties=ties)
    with no_collection():
        return Plan(FromFunction(step, (*arguments,), setting.mesh, None, options))


class _Halves:
    """The plan that takes gradients for these outputs, and a program for each of its passes."""

    def __init__(self, passes: Passes, differentiated: tuple[str, ...], layouts: Mapping[str, Any]) -> None:
        call, self.passes = passes.call, passes
        self.sources, self.sharded = call.reaching(differentiated), call.beside_a_loss
        self.plan = planned(call, differentiated, layouts, passes.setting)
        if odd := {name for name in self.sharded if objection(self.layout_of(f"out.outputs.{name}"))}:
            self.sharded = self.sharded - odd
            self.plan = planned(call, differentiated, layouts, passes.setting, self.sharded)
        whole = self.plan._lowered.chosen.lowered
        outputs = {name: slot for name, slot in whole.outputs.items() if not name.startswith("out.updated.")}
        self.whole = whole = replace(whole, outputs=outputs, donated=frozenset())
        self.forward, self.backward = forward_and_backward(
            whole, [x for x in outputs if not x.startswith("out.grads.")]
        )
        self._executors: dict[tuple[Program, Any], Executor] = {}

    def layout_of(self, result: str) -> DistAttr:
        program = self.plan._lowered.chosen.lowered
        return program.slots[program.outputs[result]].layout

    def _executor(self, program: Program, device: Any) -> Executor:
        if (key := (program, device)) not in self._executors:
            (communicator := of_default_group(device)).prepare(program)
            fused = replace(program, steps=tuple(fill_buckets(program, program.steps)))
            if self.passes.setting.patterns:
                fused = fuse_locally(program, self.plan._lowered.graph, chains=False)
            # With no arena, what a pass is done with serves the next pass, the optimizer and other plans.
            self._executors[key] = Executor(fused, TorchBackend(device), communicator, keeps=False, is_part=True)
        return self._executors[key]

    def run(self, program: Program, tensors: Mapping[str, Any], saved: dict[str, Any], device: Any) -> dict[str, Any]:
        """From `DTensor`s, and whole tensors of which this rank reads its block, to its blocks of the results.

        It takes what is `saved` out of that dict, so that each is freed as soon as it has been read.
        """
        rank, executor = dist.get_rank(), self._executor(program, device)

        def block(name: str) -> Any:
            slot = program.slots[program.inputs[name]]
            if name in saved:
                values = DeviceArray(saved.pop(name), slot.dtype)
                return Rows(saved.pop(CHOSEN + name).numpy(), values) if CHOSEN + name in saved else values
            if isinstance(x := tensors[name], DTensor):
                if self.passes.holds(x, name, slot.layout):
                    return DeviceArray(x.to_local().detach().to(device), slot.dtype)
                x = x.full_tensor()
            return slot.layout.block(rank).take(DeviceArray(x.detach().to(device), slot.dtype))  # type: ignore[arg-type]

        with executor.communicator.lock, running(device):
            results: Any = executor.run({name: {rank: block(name)} for name in program.inputs})
        found = {}
        for name, x in ((name, blocks[rank]) for name, blocks in results.items()):
            if isinstance(x, Rows):
                found[CHOSEN + name], x = torch.from_numpy(x.chosen), x.values
            found[name] = x.tensor
        return found


class Passes:
    """If the module returns a loss, the plan is for the gradient of that alone, and its other outputs stay sharded."""

    def __init__(self, call: ModuleCall, setting: Setting, layouts: Mapping[str, Any], ranks: Ranks) -> None:
        self.call, self.setting, self.ranks = call, setting, ranks
        self.usual = first = _Halves(self, call.usually_differentiated, layouts)
        self.plan, self._halves = first.plan, {call.usually_differentiated: first}
        self.is_random = "seed" in first.forward.inputs
        self.parameter_layouts = {path: x for path, x in self.plan.layouts.items() if path.startswith("params.")}
        self._layouts = {**layouts, **self.parameter_layouts}
        self._placements = {path: (*placements(x),) for path, x in self.parameter_layouts.items()}

    @cached_property
    def checksum(self) -> int:
        return int(fingerprint(self.usual.whole), 16) >> 2

    def holds(self, x: Any, name: str, layout: DistAttr) -> bool:
        """Whether the `DTensor` has this layout."""
        is_ours = x.device_mesh is self.ranks.device_mesh and x.placements == self._placements.get(name)
        return is_ours or self.ranks.layout_of(x) == layout

    def halves_for(self, differentiated: tuple[str, ...]) -> _Halves:
        if differentiated not in self._halves:
            self._halves[differentiated] = _Halves(self, differentiated, self._layouts)
        return self._halves[differentiated]

    def __call__(self, model: Any, inputs: Mapping[str, Any], seed: int, device: Any) -> Any:
        sides = {"params": model.named_parameters(), "buffers": model.named_buffers(), "inputs": inputs.items()}
        tensors = {f"{side}.{name}": x for side, pairs in sides.items() for name, x in pairs}
        tensors |= {"seed": torch.full((), seed, device=device)} if self.is_random else {}
        return self.call.returned(dict(zip(self.call.outputs, _Run.apply(self, device, [*tensors], *tensors.values()))))


class _Run(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, passes: Passes, device: Any, names: Sequence[str], *given: Any) -> tuple[Any, ...]:
        halves, call, tensors = passes.usual, passes.call, dict(zip(names, given))
        blocks = halves.run(halves.forward, tensors, {}, device)

        def result(name: str) -> Any:
            """The user may write to it, so it is a copy if the backward pass reads it."""
            return blocks.pop(name) if name in blocks else blocks[str(halves.whole.outputs[name])].clone()

        outputs = {}
        for name in call.outputs:
            block = result(path := f"out.outputs.{name}")
            outputs[name] = passes.ranks.sharded(block, halves.layout_of(path)) if name in halves.sharded else block
        for name in call.written:
            buffer, tensors[f"buffers.{name}"] = tensors[f"buffers.{name}"], tensors[f"buffers.{name}"].clone()
            buffer.copy_(result(f"out.buffers.{name}"))
        ctx.passes, ctx.device, ctx.names, ctx.kept = passes, device, names, [*blocks]
        ctx.save_for_backward(*tensors.values(), *blocks.values())
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for name, x in outputs.items() if name not in call.differentiable))
        return (*outputs.values(),)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *output_grads: Any) -> tuple[Any, ...]:
        passes, held = ctx.passes, ctx.saved_tensors
        given = {name: dy for name, dy in zip(passes.call.outputs, output_grads) if dy is not None}
        tensors = dict(zip(ctx.names, held)) | {f"output_grads.{name}": dy for name, dy in given.items()}
        saved = dict(zip(ctx.kept, held[len(ctx.names) :]))
        del held
        # Unless the graph is retained.
        ctx.maybe_clear_saved_tensors()
        if (halves := passes.halves_for((*given,))) is not passes.usual:
            # Another plan keeps other values, so its forward pass runs first, with the same random numbers.
            saved.clear()
            saved = halves.run(halves.forward, tensors, {}, ctx.device)
        blocks, grads = halves.run(halves.backward, tensors, saved, ctx.device), {}
        for name in halves.sources:
            block = blocks[path := f"out.grads.{name}"]
            grads[name] = passes.ranks.sharded(block, halves.layout_of(path)) if name.startswith("params.") else block
        return None, None, None, *map(grads.get, ctx.names)
