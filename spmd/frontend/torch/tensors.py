"""PyTorch's tensors and dtypes as NumPy's, and back, with no copy."""

from __future__ import annotations

import zlib
from functools import cache
from typing import Any

import numpy as np
import torch

from spmd.errors import Error
from spmd.graph.tree import leaves
from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, dtype_named


@cache
def numpy_dtype(dtype: Any) -> DType:
    if not (dtype == torch.bool or dtype == torch.bfloat16 or hasattr(np, str(dtype).removeprefix("torch."))):
        raise Error(f"spmd has no {dtype}. Convert the model and its inputs to float32 or bfloat16.")
    return dtype_named(str(dtype).removeprefix("torch."))


def tensors_in(tree: Any) -> dict[str, Any]:
    return {path: x for path, x in leaves(tree).items() if isinstance(x, torch.Tensor)}


def as_array(x: Any) -> Array:
    if x.device.type != "cpu":
        raise Error(f"spmd needs the values of a tensor that is on the device {x.device}. Put it on the CPU.")
    if x.dtype == torch.bfloat16:
        return x.detach().view(torch.int16).numpy().view(numpy_dtype(x.dtype))
    return x.numpy(force=True)


def as_tensor(x: Array) -> Any:
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def checksum_of(x: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(as_array(x)).reshape(-1).view(np.uint8).data)
