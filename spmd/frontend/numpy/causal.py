"""Tells whether a constant mask is the causal one, a strip of rows at a time, so that planning never holds it."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spmd.frontend.numpy.handles import Traced
from spmd.graph.ir import Var, ancestors
from spmd.mesh.block import Array, Block, Range
from spmd.rules.op import Site
from spmd.rules.signature import Dims, factors_in
from spmd.rules.strategies import Call

STRIP, MAX_ELEMENTS, MAX_OPS = 1 << 18, 1 << 28, 16


class _Constant(NamedTuple):
    """A result of an op on constants. Equal ones, such as the masks of two layers, are looked at once."""

    call: Call
    operands: tuple[_Constant, ...]
    result: int


def above_the_diagonal(mask: Traced) -> bool | float | None:
    """The one value that a mask has for the keys after each query. It must have the opposite, or zeros, elsewhere."""
    if not mask.is_constant or mask.ndim < 2 or not mask.shape[-1] ** 2 == mask.size <= MAX_ELEMENTS:
        return None
    nodes = ancestors(mask.tracer.nodes, [mask.variable])
    if len(nodes) > 4 * MAX_OPS or sum(len(node.inputs) > 1 for node in nodes) > MAX_OPS:
        return None
    made: dict[Var, _Constant] = {}
    for node in nodes:
        call = Call(node.op, tuple(mask.tracer.types[var] for var in node.inputs), node.attrs)
        made |= {var: _Constant(call, tuple(made[x] for x in node.inputs), i) for i, var in enumerate(node.outputs)}
    return _above_the_diagonal(made[mask.variable]) if mask.shape[-2] == mask.shape[-1] > 1 else None


@lru_cache(maxsize=4)
def _above_the_diagonal(mask: _Constant) -> bool | float | None:
    shape = mask.call.results[mask.result].shape
    size, rows = shape[-1], max(STRIP // max(shape[-1], 1), 1)
    above = _rows(mask, len(shape) - 2, Range(size, 0, 1)).item(-1)
    elsewhere = not above if isinstance(above, bool) else 0
    for start in range(0, size, rows):
        strip = Range(size, start, min(start + rows, size))
        values = _rows(mask, len(shape) - 2, strip)
        seen = np.arange(size) <= np.arange(strip.start, strip.stop)[:, None]
        if not np.where(seen, values == elsewhere, values == above).all():
            return None
    return above


def _rows(x: _Constant, axis: int | None, strip: Range) -> Array:
    """That range of `axis`, or with no axis all of `x`. The op's signature tells what it needs of its operands."""
    call, signature = x.call, x.call.signatures[0]
    dim = () if axis is None else signature.outputs[x.result][axis]
    simple = all(dim == own for dims in signature.inputs + signature.outputs for own in dims if {*own} & {*dim})
    passed = len(dim) == 1 and dim[0] in {*signature.splittable} - signature.reduced - signature.staged
    if axis is not None and not (passed and simple and not signature.rule.windows and not signature.rule.aligned):
        return _rows(x, None, strip).take(range(strip.start, strip.stop), axis)

    def block(dims: Dims) -> Block:
        whole = Block.whole(signature.shape(dims)).dims
        return Block(tuple((strip,) if dim and own == dim else ranges for own, ranges in zip(dims, whole)))

    axes = (dims.index(dim) if dim and dim[0] in factors_in(dims) else None for dims in signature.inputs)
    operands = [_rows(operand, at, strip) for operand, at in zip(x.operands, axes)]
    blocks = (tuple(map(block, side)) for side in (signature.inputs, signature.outputs))
    dtypes = (tuple(kind.dtype for kind in side) for side in (call.types, call.results))
    with np.errstate(all="ignore"):
        return call.op.run(operands, call.attrs, Site(*blocks, *dtypes))[x.result]  # type: ignore[arg-type]
