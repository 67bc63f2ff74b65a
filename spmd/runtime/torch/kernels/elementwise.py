"""Ufuncs, activations, chains of them, views and constants."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.nn import functional

from spmd.graph.ir import marked, resharded
from spmd.mesh.block import Block
from spmd.mesh.reductions import DType
from spmd.rules.op import Function, Site
from spmd.rules.ops import activation, elementwise, shape
from spmd.rules.ops.chain import Chain, fused
from spmd.rules.ops.creation import Literal, arange, constant
from spmd.runtime.torch.arrays import DeviceArray, held_as
from spmd.runtime.torch.registry import KERNELS, indices, kernel, wide

aten = torch.ops.aten
RENAMED = {
    "power": "pow", "equal": "eq", "invert": "bitwise_not", "rint": "round", "fabs": "abs", "radians": "deg2rad",
    "degrees": "rad2deg", "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift",
    "conjugate": "conj_physical",
}  # fmt: skip
# These take no `out`, or differ from NumPy's.
OWN: dict[str, Function] = {
    "isnan": lambda x: x.isnan(),
    "isinf": lambda x: x.isinf(),
    "isfinite": lambda x: x.isfinite(),
    "positive": lambda x: x,
    "frexp": lambda x: x.frexp(),
    "sign": lambda x: torch.where(x == x, x.sign(), x),
    "heaviside": lambda x, y: torch.where(x == x, x.heaviside(y), x),
}


def _into(function: Function) -> Function:
    return lambda *operands, out: function(*operands, out=out)


for _op in elementwise.UFUNCS.values():
    if _op.name in OWN or hasattr(torch, _name := RENAMED.get(_op.name, _op.name)):
        kernel(_op)(OWN.get(_op.name) or _into(getattr(torch, _name)))

kernel(elementwise.astype)(lambda x, *, dtype, out: x.to(held_as(dtype)) if out is None else out.copy_(x))
kernel(elementwise.where)(_into(torch.where))
kernel(elementwise.identity, elementwise.detach, elementwise.copy, marked, resharded)(lambda x: x)

kernel(activation.relu)(lambda x, *, out: torch.clamp_min(x, 0, out=out))
kernel(activation.sigmoid)(lambda x: x.sigmoid())
kernel(activation.erf)(lambda x: x.erf())
kernel(activation.silu)(lambda x: functional.silu(x))
kernel(activation.gelu)(lambda x: functional.gelu(x, approximate="tanh"))
kernel(activation.exact_gelu)(lambda x: functional.gelu(x))
kernel(activation.gelu_grad)(lambda dy, x: aten.gelu_backward(dy, x.to(dy.dtype), approximate="tanh"))
kernel(activation.exact_gelu_grad)(lambda dy, x: aten.gelu_backward(dy, x.to(dy.dtype)))
kernel(activation.swiglu)(lambda gate, value, *, out: torch.mul(functional.silu(gate), value, out=out))


@kernel(activation.swiglu_grad)
def _swiglu_grad(dy: Any, gate: Any, value: Any, *, out: Sequence[Any]) -> Sequence[Any]:
    d_gate, d_value = out
    aten.silu_backward(torch.mul(dy, value, out=d_gate), gate.to(d_gate.dtype), grad_input=d_gate)
    aten.silu(gate.to(d_value.dtype), out=d_value).mul_(dy)
    return out


kernel(elementwise.complex_part)(lambda z, *, part: getattr(z, part))
kernel(shape.reshape)(lambda x, *, at: x.reshape(at.outputs[0].shape))
kernel(shape.transpose)(lambda x, *, axes: x.permute(axes))
kernel(shape.broadcast_to)(lambda x, *, at: x.expand(at.outputs[0].shape))
kernel(shape.split)(lambda x, *, parts, axis: x.tensor_split(parts, axis))


@kernel(fused)
def _chain(*operands: Any, chain: Chain, at: Site, device: Any) -> list[Any]:
    """One kernel after another. Only a compiler could keep the values between them in registers."""
    values = dict(enumerate(operands))
    last = {value: number for number, link in enumerate(chain.links) for value in link.reads}
    for number, link in enumerate(chain.links):
        site = chain.landing_site(at) if link.op.lands else None
        run = KERNELS[link.op.kernel].bound({"at": site, "device": device, **dict(link.attrs)})
        given, dtype = [values[value] for value in link.reads], held_as(link.result.dtype)
        (result,) = run([*map(wide, given)] if link.op.reduces else given, [None])
        # A result must not be an operand, whose memory an earlier result may take.
        values[len(operands) + number] = result.to(dtype, copy=any(result is x for x in operands))
        values = {value: x for value, x in values.items() if last.get(value) != number or value in chain.results}
    return [values[value] for value in chain.results]


@lru_cache(maxsize=1 << 10)
def _uploaded(value: Literal, block: Block, device: Any) -> Any:
    return DeviceArray.of(block.take(value.array), device).tensor


@kernel(constant)
def _constant(*, value: Literal, at: Site, device: Any, out: Any) -> Any:
    if value.array.ndim or value.array.dtype.kind == "u":
        return _uploaded(value, at.outputs[0], device)
    return out.fill_(value.array.item())


@kernel(arange)
def _arange(*, start: int, step: int, dtype: DType, at: Site, device: Any) -> Any:
    return start + step * indices(at.outputs[0], 0, device)
