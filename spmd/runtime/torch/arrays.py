"""A tensor on any device, with as much of an `ndarray`'s interface as the executor uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from spmd.frontend.torch.tensors import as_array, as_tensor, numpy_dtype, torch_dtype
from spmd.mesh.block import Array, Shape
from spmd.mesh.pieces import strided
from spmd.mesh.reductions import DType
from spmd.runtime.torch import memory


def held_as(dtype: DType) -> Any:
    """PyTorch has next to no kernels for uint64. Seeds, which are only added and multiplied, need none."""
    return torch.int64 if dtype == np.uint64 else torch_dtype(dtype)


class DeviceArray:
    __slots__ = ("__weakref__", "dtype", "tensor")

    def __init__(self, tensor: Any, dtype: DType | None = None) -> None:
        self.tensor, self.dtype = tensor, numpy_dtype(tensor.dtype) if dtype is None else dtype

    @staticmethod
    def empty(shape: Sequence[int], dtype: DType, device: Any) -> DeviceArray:
        return DeviceArray(memory.empty(shape, held_as(dtype), device), dtype)

    @staticmethod
    def of(x: Array, device: Any) -> DeviceArray:
        """On the CPU it shares the array's memory, if it can."""
        tensor = as_tensor(np.require(x, requirements=["C", "W", "A"]))
        return DeviceArray(tensor.view(held_as(x.dtype)).to(device), x.dtype)

    def on_host(self) -> Array:
        return as_array(self.tensor.cpu()).view(self.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return self.tensor.stride()

    def __getitem__(self, index: Any) -> DeviceArray:
        return DeviceArray(self.tensor[index], self.dtype)

    def __setitem__(self, index: Any, value: DeviceArray) -> None:
        self.tensor[index] = value.tensor

    def __add__(self, other: DeviceArray) -> DeviceArray:
        return DeviceArray(self.tensor + other.tensor, self.dtype)

    def astype(self, dtype: DType, copy: bool = True) -> DeviceArray:
        return DeviceArray(self.tensor.to(held_as(dtype), copy=copy), dtype)

    def view(self, dtype: DType) -> DeviceArray:
        return DeviceArray(self.tensor.view(held_as(dtype)), dtype)

    def reshape(self, shape: Sequence[int]) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(shape), self.dtype)

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone(memory_format=torch.contiguous_format), self.dtype)

    def fill(self, value: np.generic) -> None:
        self.tensor.fill_(value.item())


@strided.register
def _(x: DeviceArray, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
    return DeviceArray(x.tensor.as_strided(shape, strides), x.dtype)


class DeviceBlocks(Mapping[int, Array]):
    """Blocks that stay on their device between runs. Whoever reads one gets it in the host's memory."""

    def __init__(self, arrays: Mapping[int, Any]) -> None:
        self.arrays = arrays

    def __getitem__(self, rank: int) -> Array:
        return self.arrays[rank].on_host()

    def __contains__(self, rank: object) -> bool:
        return rank in self.arrays

    def __iter__(self) -> Iterator[int]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)
