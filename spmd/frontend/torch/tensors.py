"""PyTorch's tensors and dtypes as NumPy's, and back, with no copy."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from spmd.errors import Error
from spmd.graph.tree import leaves
from spmd.mesh.block import Array
from spmd.mesh.reductions import FP8, DType, dtype_named

GOLDEN = 0x61C8864680B583EB
# PyTorch does not know NumPy's extra dtypes.
AS_BITS = {"bfloat16": "int16", FP8: "int8"}


@cache
def numpy_dtype(dtype: Any) -> DType:
    if not (dtype == torch.bool or dtype == torch.bfloat16 or hasattr(np, str(dtype).removeprefix("torch."))):
        raise Error(f"spmd has no {dtype}. Convert the model and its inputs to float32 or bfloat16.")
    return dtype_named(str(dtype).removeprefix("torch."))


@cache
def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def tensors_in(tree: Any, path: str = "") -> dict[str, Any]:
    return {name: x for name, x in leaves(tree, path).items() if isinstance(x, torch.Tensor)}


def as_array(x: Any) -> Array:
    if x.device.type != "cpu":
        raise Error(f"spmd needs the values of a tensor that is on the device {x.device}. Put it on the CPU.")
    if (name := str(x.dtype).removeprefix("torch.")) in AS_BITS:
        return x.detach().view(getattr(torch, AS_BITS[name])).numpy().view(dtype_named(name))
    return x.numpy(force=True)


def as_tensor(x: Array) -> Any:
    if x.dtype.name in AS_BITS:
        return torch.from_numpy(x.view(AS_BITS[x.dtype.name])).view(torch_dtype(x.dtype))
    return torch.from_numpy(x)


def checksum_of(x: Any) -> Any:
    """Of its bits, as an int64 on its device. Each word has an odd weight of its own, so a change in one shows."""
    data = x.detach().contiguous().view(-1).view(torch.uint8)
    words = torch.nn.functional.pad(data, (0, -len(data) % 4)).view(torch.int32)
    weights = torch.arange(1, len(words) + 1, device=x.device).mul_(GOLDEN)
    return weights.bitwise_xor_(weights >> 29).mul_(GOLDEN).bitwise_or_(1).mul_(words).sum()
