"""Applies an export in PaddlePaddle."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle.distributed as dist

from spmd.export.reading import Export, Source

__all__ = ["Layouts"]


class Layouts:
    """What `spmd export --to paddle` wrote."""

    def __init__(self, source: Source) -> None:
        self._export = export = Export(source, "paddle")
        self.mesh = dist.ProcessMesh(np.reshape(export.ranks, export.shape).tolist(), dim_names=list(export.names))

    def placements(self, name: str, transposed: bool = False) -> list[Any]:
        splits, found = self._export.find(name).splits, dict.fromkeys(self._export.names, dist.Replicate())
        for dim, axes in enumerate(splits[::-1] if transposed else splits):
            for order, axis in enumerate(axes):
                found[axis] = dist.Shard(dim, shard_order=order) if len(axes) > 1 else dist.Shard(dim)
        return list(found.values())

    def shard(self, tensor: Any, name: str) -> Any:
        """Lays out a whole tensor, or reshards a distributed one."""
        return (dist.reshard if tensor.is_dist() else dist.shard_tensor)(tensor, self.mesh, self.placements(name))

    def apply(self, model: Any, transposed: bool = False) -> Any:
        """Lays out a layer's parameters in place.

        transposed: its `Linear` weights are the transposes of the plan's, as they are for a Llama.
        """
        from paddle.nn import Linear

        layers = dict(model.named_sublayers(include_self=True))
        flipped = {f"{path}.weight" for path, layer in layers.items() if transposed and isinstance(layer, Linear)}
        named = dict(model.named_parameters())
        self._export.check_parameters({n: x.shape[::-1] if n in flipped else x.shape for n, x in named.items()})
        sharded = {
            id(x): dist.shard_tensor(x, self.mesh, self.placements(name, name in flipped)) for name, x in named.items()
        }
        for layer in layers.values():
            for key, parameter in list(layer.named_parameters(include_sublayers=False)):
                layer.add_parameter(key, sharded[id(parameter)])
        return model
