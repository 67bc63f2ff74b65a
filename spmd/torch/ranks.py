"""The job's process group and mesh, and our layouts as DTensor's placements."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd.api.arrays import as_mesh
from spmd.errors import Error
from spmd.mesh.block import Shape
from spmd.mesh.dialects import DIALECTS
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import axes_of
from spmd.mesh.notation import parse_layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.runtime.torch.devices import join, own_device


class Ranks(NamedTuple):
    mesh: ProcessMesh
    device_mesh: Any
    device: Any

    def sharded(self, block: Any, layout: DistAttr) -> Any:
        strides, shape = torch.empty(layout.shape, device="meta").stride(), torch.Size(layout.shape)
        return DTensor.from_local(block, self.device_mesh, placements(layout), shape=shape, stride=strides)

    def layout_of(self, x: Any) -> DistAttr | None:
        """Of a `DTensor` that is plainly split over all the ranks."""
        mesh, own = self.mesh, x.device_mesh
        is_plain = all(type(each) in (Shard, Replicate) for each in x.placements)
        if not is_plain or own.mesh.flatten().tolist() != [*mesh.ranks] or (own.ndim > 1 and own.shape != mesh.shape):
            return None
        splits = zip(mesh.names, x.placements * (len(mesh.names) // own.ndim))
        layout = _split(mesh, tuple(x.shape), {axis: each.dim for axis, each in splits if each.is_shard()})
        # Over one long axis DTensor may cut an uneven dim otherwise than over several.
        is_even = all(size % mesh.count(axes_of(dim)) == 0 for size, dim in zip(x.shape, layout.dims))
        return layout if is_even or own.ndim == len(mesh.names) else None


def ranks_of(mesh: Any, device: Any) -> Ranks:
    """A `DeviceMesh` says which kind of device it is for. It starts the process group if there is none."""
    given = mesh if isinstance(mesh, DeviceMesh) else None
    kind = given.device_type if given and not str(device).startswith(given.device_type) else device
    device = own_device(kind, dist.get_rank() if dist.is_initialized() else 0)
    if not dist.is_initialized():
        try:
            join(device)
        except ValueError:
            raise Error("parallelize needs a process group. Start the script with torchrun.") from None
    if given:
        if not given.mesh_dim_names:
            raise Error("The DeviceMesh has no names for its dims. Give it mesh_dim_names.")
        mesh = ProcessMesh(given.mesh.flatten().tolist(), **dict(zip(given.mesh_dim_names, given.shape)))
    if sorted((mesh := as_mesh(mesh)).ranks) != [*range(dist.get_world_size())]:
        raise Error(f"The mesh {mesh} has {mesh.size} ranks, and the job {dist.get_world_size()}. Make them equal.")
    return Ranks(mesh, given or _device_mesh(dist.group.WORLD, device.type, mesh), device)


@cache
def _device_mesh(world: Any, kind: str, mesh: ProcessMesh) -> Any:
    return DeviceMesh(kind, mesh.grid.tolist(), mesh_dim_names=mesh.names)


@cache
def host_group(world: Any) -> Any:
    """For tensors on the CPU, which NCCL does not take."""
    return dist.new_group(backend="gloo") if dist.get_backend() == "nccl" else world


def _split(mesh: ProcessMesh, shape: Shape, dims: dict[str, int]) -> DistAttr:
    texts = ("+".join(axis for axis in mesh.names if dims.get(axis) == dim) or "_" for dim in range(len(shape)))
    return parse_layout(",".join(texts) or "...", mesh, shape)


def _dims(layout: DistAttr) -> dict[str, int]:
    return {axis: number for number, dim in enumerate(layout.dims) for axis in axes_of(dim)}


def nearest(layout: DistAttr) -> DistAttr:
    """The layout that DTensor has, in which each axis splits the same dim."""
    return _split(layout.mesh, layout.shape, _dims(layout))


def objection(layout: DistAttr) -> str:
    return "cannot hold a partial here" if layout.partial else DIALECTS["torch"].objection(layout)


def placements(layout: DistAttr) -> list[Any]:
    if cause := objection(layout):
        raise Error(f"The layout [{layout}] is of no use for a parameter: DTensor {cause}. Split it plainly.")
    dims = _dims(layout)
    return [Shard(dims[axis]) if axis in dims else Replicate() for axis in layout.mesh.names]
