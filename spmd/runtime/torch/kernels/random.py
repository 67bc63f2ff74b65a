"""The bits of `rules/counter.py`, in int64, so that every backend and layout draws the same numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from spmd.mesh.block import Block, Shape
from spmd.rules import counter
from spmd.rules.op import Site
from spmd.rules.ops import random as ops
from spmd.runtime.torch.registry import indices, kernel, wide

SIGN = -(1 << 63)


def _signed(number: Any) -> int:
    return (int(number) - SIGN) % (1 << 64) + SIGN


def _shifted(z: Any, count: int) -> Any:
    return (z >> count).bitwise_and_((1 << (64 - count)) - 1)


def _mix(stream: Any, index: Any) -> Any:
    z = stream + (index + 1) * _signed(counter.GOLDEN)
    for count, factor in ((30, counter.FIRST), (27, counter.SECOND)):
        z.bitwise_xor_(_shifted(z, count)).mul_(_signed(factor))
    return z.bitwise_xor_(_shifted(z, 31))


def _bits(seed: Any, key: int, grid: Sequence[Any], shape: Shape) -> Any:
    flat, stream = seed.new_zeros(()), _mix(_mix(_mix(0, seed[0]), seed[1]), seed.new_full((), key))
    for index, size in zip(grid, shape):
        flat = flat[..., None] * size + index
    return _mix(stream, flat + seed[-1] * counter.micro_batch_size(seed, shape))


def _grid(block: Block, device: Any) -> list[Any]:
    return [indices(block, dim, device) for dim in range(len(block.dims))]


def kept(seed: Any, key: int, grid: Sequence[Any], shape: Shape, rate: float) -> Any:
    return (_bits(seed, key, grid, shape) ^ SIGN) >= int(counter.drop_below(rate)) + SIGN


@kernel(ops.random_uniform)
def _uniform(seed: Any, *, shape: Shape, key: int, at: Site, out: Any) -> Any:
    digits = 1 - round(math.log2(torch.finfo(out.dtype).eps))
    return _shifted(_bits(seed, key, _grid(at.outputs[0], seed.device), shape), 64 - digits).double() * 2.0**-digits


@kernel(ops.random_normal)
def _normal(seed: Any, *, shape: Shape, key: int, at: Site) -> Any:
    drawn = _bits(seed, key, _grid(at.outputs[0], seed.device), shape)
    radius = (-2 * ((_shifted(drawn, 32).double() + 0.5) * 2.0**-32).log()).sqrt()
    return radius * ((drawn & 0xFFFFFFFF).double() * (math.tau * 2.0**-32)).cos()


@kernel(ops.apply_mask)
def _masked(x: Any, mask: Any, *, rate: float) -> Any:
    return torch.where(mask, wide(x) * (1 / (1 - rate)), 0)


@kernel(ops.dropout, ops.dropout_with_mask)
def _dropout(x: Any, seed: Any, *, rate: float, key: int, at: Site) -> tuple[Any, Any]:
    mask = kept(seed, key, _grid(at.inputs[0], seed.device), at.inputs[0].global_shape, rate)
    return _masked(x, mask, rate=rate), mask
