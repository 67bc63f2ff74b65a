"""Shards a module's parameters, and makes its forward and backward passes run a plan."""

from __future__ import annotations

import copy
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from spmd.api.arrays import as_mesh
from spmd.api.choosing import goal_of
from spmd.errors import Error
from spmd.frontend.numpy.patterns import patterns_for
from spmd.frontend.torch.exporting import replace_state
from spmd.frontend.torch.guards import kind_of_call
from spmd.frontend.torch.modules import ModuleCall, as_tree, example_tree
from spmd.frontend.torch.tensors import checksum_of, tensors_in
from spmd.mesh.cluster import ONE_HOST, Link
from spmd.mesh.process_mesh import ProcessMesh
from spmd.torch.passes import Passes, Setting, placements

KEPT_PLANS = 16
# As measured between two ranks of one host. gloo goes through sockets, where MPI has shared memory.
GLOO = replace(ONE_HOST, name="cpu over gloo", within_node=Link(1.5e-4, 1.3e9))
REPLACED = "replaced_by_spmd"


def parallelize(
    model: Any,
    example_inputs: Sequence[Any] | Mapping[str, Any],
    *,
    mesh: Any,
    layouts: Mapping[str, Any] | None = None,
    fuse: Any = True,
    memory: int | float | str | None = None,
    cluster: Any = None,
    time_limit: float | None = None,
) -> Any:
    """Searches for the fastest way to run `model` on the mesh. Changes the module in place, and returns it.

    example_inputs: a tuple of arguments or a dict of keywords, for the whole batch.
    mesh: a `ProcessMesh`, its text, or a `DeviceMesh` with named dims. It must have all the job's ranks.
    layouts: layouts to keep, by a parameter's name or a glob. The other options are those of `spmd.plan`.
    """
    if not isinstance(model, torch.nn.Module):
        raise Error(f"parallelize needs a torch.nn.Module first, not a {type(model).__name__}.")
    tree = example_tree(example_inputs)
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(x, DTensor):
            raise Error(f"{name} is already a DTensor. Give parallelize the module as it was before it was sharded.")
        if x.device.type != "cpu":
            raise Error(f"{name} is on the device {x.device}, but parallelize runs on CPUs only. Load it on the CPU.")
    setting = Setting(*_meshes(mesh), patterns_for(fuse), goal_of("torch", memory, cluster or GLOO, time_limit))
    forward = _Forward(model, model.forward, setting, {f"params.{glob}": x for glob, x in (layouts or {}).items()})
    with torch.enable_grad():
        passes = forward.passes_for(tree)
    forward.layouts = passes.parameter_layouts
    _shard(model, setting.device_mesh, forward.layouts)
    for buffer in passes.call.buffers.values():
        dist.broadcast(shared := buffer.contiguous(), 0)
        buffer.copy_(shared)
    model.forward, model.spmd_plan = forward, passes.plan
    return model


def _shard(model: Any, mesh: Any, layouts: Mapping[str, Any]) -> None:
    sharded = {}
    for name, x in sorted(model.named_parameters()):
        own = distribute_tensor(x.detach(), mesh, placements(layouts[f"params.{name}"]))
        sharded[id(x)] = torch.nn.Parameter(own, x.requires_grad)
    for old in replace_state(model, sharded).values():
        setattr(old, REPLACED, True)


@register_optimizer_step_pre_hook  # type: ignore[untyped-decorator]
def _refuse_replaced(optimizer: Any, args: Any, kwargs: Any) -> None:
    """Such an optimizer would train nothing, without a word."""
    if any(REPLACED in vars(x) for group in optimizer.param_groups for x in group["params"]):
        raise Error("The optimizer holds parameters that parallelize has replaced. Make it after parallelize.")


def _meshes(mesh: Any) -> tuple[ProcessMesh, Any]:
    if not dist.is_initialized():
        try:
            dist.init_process_group("gloo")
        except ValueError:
            raise Error("parallelize needs a process group. Start the script with torchrun.") from None
    if isinstance(given := mesh, DeviceMesh):
        if not mesh.mesh_dim_names:
            raise Error("The DeviceMesh has no names for its dims. Give it mesh_dim_names.")
        mesh = ProcessMesh(mesh.mesh.flatten().tolist(), **dict(zip(mesh.mesh_dim_names, mesh.shape)))
    if sorted((mesh := as_mesh(mesh)).ranks) != [*range(dist.get_world_size())]:
        raise Error(f"The mesh {mesh} has {mesh.size} ranks, and the job {dist.get_world_size()}. Make them equal.")
    return mesh, given if isinstance(given, DeviceMesh) else DeviceMesh("cpu", mesh.grid, mesh_dim_names=mesh.names)


class _Forward:
    """Plans anew for each kind of call. The parameters keep the `layouts` of the first plan."""

    def __init__(self, model: Any, own: Any, setting: Setting, layouts: Mapping[str, Any]) -> None:
        self.model, self.own, self.setting, self.layouts = model, own, setting, layouts
        self._passes: dict[object, Passes] = {}
        functools.update_wrapper(self, self.own, updated=())

    def __deepcopy__(self, memo: dict[int, Any]) -> _Forward:
        """A copy of the module, as for an average of its weights, must run on its own parameters."""
        memo[id(self.model.spmd_plan)] = self.model.spmd_plan
        return _Forward(*copy.deepcopy((self.model, self.own), memo), self.setting, self.layouts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tree = as_tree(args, kwargs)
        inputs = {path: x.full_tensor() if isinstance(x, DTensor) else x for path, x in tensors_in(tree).items()}
        passes = self.passes_for(tree)
        return passes(self.model, inputs, _agreed(passes, inputs))

    def passes_for(self, tree: dict[str, Any]) -> Passes:
        if not (passes := self._passes.pop(key := kind_of_call(self.model, self.own, tree), None)):
            passes = Passes(ModuleCall(self.model, self.own, tree), self.setting, self.layouts)
            key = kind_of_call(self.model, self.own, tree)
        self._passes = dict([*self._passes.items(), (key, passes)][-KEPT_PLANS:])
        return passes


def _agreed(passes: Passes, inputs: Mapping[str, Any]) -> int:
    """Raises on every rank unless all make the same call. Returns a seed from rank 0's generator, if one is needed."""
    program, data = passes.call.checksum, zlib.crc32(np.array([*map(checksum_of, inputs.values())], np.int64).data)
    seed = int(torch.randint(2**62, ())) if passes.is_random else 0
    row = torch.tensor([program, -program, data, -data, seed * (dist.get_rank() == 0)])
    dist.all_reduce(row, dist.ReduceOp.MAX)
    if row[0] != -row[1]:
        raise Error("The ranks call the module with different shapes, options or modes. Make the same call on each.")
    if row[2] != -row[3]:
        raise Error(
            "The ranks call the module with different inputs. Pass the whole batch on each, or with a "
            "DistributedSampler, pass DTensor.from_local(x, device_mesh, [Shard(0)])."
        )
    return int(row[4])
