"""Reductions, running sums, softmaxes and sorting."""

from __future__ import annotations

from typing import Any

import torch

from spmd.frontend.torch.tensors import numpy_dtype
from spmd.mesh.reductions import identity
from spmd.rules.op import Function, Site
from spmd.rules.ops import activation, indexing
from spmd.rules.ops import reduction as ops
from spmd.runtime.torch.registry import kernel, strips, wide


def _product(x: Any, dims: tuple[int, ...], keepdim: bool) -> Any:
    for dim in sorted(dims, reverse=True):
        x = wide(x).prod(dim, keepdim)
    return x


def _reduction(kind: str, function: Function) -> Function:
    def reduced(x: Any, *, axis: tuple[int, ...], keepdims: bool, out: Any) -> Any:
        if not axis:
            return x
        if not x.numel():
            return torch.full_like(x.sum(axis, keepdims), identity(kind, numpy_dtype(x.dtype)).item(), dtype=x.dtype)
        return function(x if out is None or out.dtype == x.dtype else wide(x), axis, keepdims)

    return reduced


for _kind, _function in {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "prod": _product}.items():
    kernel(ops.REDUCE[_kind])(_reduction(_kind, _function))


@kernel(ops.squared_l2_norm)
def _squares(x: Any) -> Any:
    total: Any = sum(wide(part).square().sum() for (part,) in strips(torch.atleast_1d(x)))
    return total.reshape(1)


kernel(ops.add_squares)(lambda total, x: total + _squares(x))
kernel(ops.argmax)(lambda x, *, axis: (x.byte() if x.dtype == torch.bool else x).argmax(axis))
kernel(ops.argmin)(lambda x, *, axis: (x.byte() if x.dtype == torch.bool else x).argmin(axis))
kernel(activation.softmax)(lambda x, *, axis: x.softmax(axis))
kernel(activation.log_softmax)(lambda x, *, axis: x.log_softmax(axis))
kernel(indexing.argsort)(lambda x, *, axis, descending: x.argsort(dim=axis, descending=descending, stable=True))
kernel(indexing.sort)(lambda x, *, axis: x.sort(axis).values)


@kernel(ops.cumsum, widens=True)
def _running(x: Any, *, axis: int, reverse: bool) -> Any:
    return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)


@kernel(ops.accumulate)
def _accumulated(x: Any, *, axis: int, kind: str) -> Any:
    return x.cumprod(axis) if kind == "prod" else (x.cummax if kind == "max" else x.cummin)(axis).values


@kernel(ops.segment_totals, widens=True)
def _segment_totals(x: Any, *, axis: int, edges: tuple[int, ...], at: Site, out: Any) -> Any:
    out.fill_(-0.0)
    for number, index in ops.segments(at.inputs[0], axis, edges):
        out.select(axis, number).copy_(x[index].sum(axis))
    return out


@kernel(ops.segment_cumsum, widens=True)
def _segment_cumsum(
    x: Any, totals: Any, *, axis: int, edges: tuple[int, ...], reverse: bool, at: Site, out: Any
) -> Any:
    running = _running(totals, axis=axis, reverse=reverse)
    for number, index in ops.segments(at.inputs[0], axis, edges):
        own, previous = _running(x[index], axis=axis, reverse=reverse), number + (1 if reverse else -1)
        out[index] = own + running.narrow(axis, previous, 1) if 0 <= previous < len(edges) else own
    return out
