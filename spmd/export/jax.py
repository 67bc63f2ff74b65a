"""Applies an export in JAX."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from spmd.errors import Error
from spmd.export.reading import Export, Source

__all__ = ["Layouts"]


class Layouts:
    """What `spmd export --to jax` wrote, on `devices`, by default all of them."""

    def __init__(self, source: Source, devices: Any = None) -> None:
        self._export = export = Export(source, "jax")
        devices = list(jax.devices() if devices is None else devices)
        if len(devices) <= max(export.ranks):
            raise Error(
                f"The plan needs {max(export.ranks) + 1} devices, and there are {len(devices)}. Plan for that many, "
                f"or try it on the CPU with JAX_NUM_CPU_DEVICES={max(export.ranks) + 1}."
            )
        self.mesh = Mesh(np.reshape([devices[rank] for rank in export.ranks], export.shape), export.names)

    def __contains__(self, name: str) -> bool:
        return any(name in tensors for tensors in self._export.sections.values())

    def sharding(self, name: str) -> Any:
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in self._export.find(name).splits)))

    def shard(self, arrays: Any, prefix: str = "") -> Any:
        """Puts a pytree on the devices. A leaf's name is `prefix` and its path, joined by dots."""

        def placed(path: Any, array: Any) -> Any:
            name = ".".join(filter(None, (prefix, jax.tree_util.keystr(path, simple=True, separator="."))))
            if np.ndim(array) != len(shape := self._export.find(name).shape):
                raise Error(f"{name} has shape {np.shape(array)}, and {shape} in the plan. Plan for these arrays.")
            return jax.device_put(array, self.sharding(name))

        return jax.tree_util.tree_map_with_path(placed, arrays)

    def constrain(self, array: Any, name: str) -> Any:
        """For use under `jax.jit`, with names such as `lm_head:input`."""
        return jax.lax.with_sharding_constraint(array, self.sharding(name))
