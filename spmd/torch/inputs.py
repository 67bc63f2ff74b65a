"""A call's inputs: each rank's own share of a batch, and the check that all ranks make the same call."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from spmd.errors import Error
from spmd.frontend.torch.tensors import checksum_of
from spmd.graph.tree import map_leaves
from spmd.runtime.torch.registry import require
from spmd.torch.ranks import host_group

DIFFERENT_CALLS = (
    "The ranks call the module with different shapes, options or modes, or their modules differ. Make the same call on "
    "each. If the module computes with a set's order, give all ranks the same PYTHONHASHSEED."
)
DIFFERENT_INPUTS = (
    "The ranks call the module with different inputs. Pass the whole batch on each, or with a DistributedSampler, "
    "pass spmd.torch.local_batch(batch)."
)


def local_batch(batch: Any) -> Any:
    """The batch of which each rank has its own rows, as from a `DistributedSampler`. No rows are moved.

    It takes a tensor, or tensors in dicts, lists or tuples. They must have the same shapes on all ranks.
    """
    if not dist.is_initialized():
        raise Error("local_batch needs a process group. Call torch.distributed.init_process_group first.")

    def joined(path: str, x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not x.ndim:
            return x
        return DTensor.from_local(x, _all_ranks(dist.group.WORLD, "cpu" if x.is_meta else x.device.type), [Shard(0)])

    return map_leaves(joined, dict(batch) if isinstance(batch, Mapping) else batch)


@cache
def _all_ranks(world: Any, kind: str) -> Any:
    return DeviceMesh.from_group(world, kind)


def agree(checksum: int, seed: int = 0) -> int:
    """Raises on every rank unless all have this checksum. Returns rank 0's seed. It waits for no GPU."""
    row = torch.tensor([checksum, -checksum, seed * (dist.get_rank() == 0)], device="cpu")
    dist.all_reduce(row, dist.ReduceOp.MAX, host_group(dist.group.WORLD))
    if row[0] != -row[1]:
        raise Error(DIFFERENT_CALLS)
    return int(row[2])


def require_equal(inputs: Mapping[str, Any]) -> None:
    """Each rank reads only its block of a plain tensor, so of batches that differ most would be dropped."""
    if sums := [checksum_of(x) for _, x in sorted(inputs.items()) if not isinstance(x, DTensor)]:
        dist.all_reduce(ends := torch.stack([own := torch.stack(sums), ~own]), dist.ReduceOp.MAX)
        require(ends[0] == ~ends[1], DIFFERENT_INPUTS)
