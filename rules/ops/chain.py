"""Elementwise ops and the reductions of their results, as one op. It is put into a plan after lowering."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array, Shape
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Attrs, Op, Site, call, op
from spmd.rules.ops.elementwise import UFUNCS
from spmd.rules.ops.reduction import REDUCE
from spmd.rules.signature import Rule, names, spell
from spmd.rules.value import TensorType


class Link(NamedTuple):
    """One op of a chain. Values are numbered: first the chain's operands, then each link's result."""

    op: Op
    attrs: Attrs
    reads: tuple[int, ...]
    result: TensorType


class Chain(NamedTuple):
    """Its elementwise links all have results in one layout, which the operand `like` has too, if any does.

    A link whose op `lands` comes last, is the first result, and alone reads the first operand.
    """

    links: tuple[Link, ...]
    results: tuple[int, ...]
    like: int | None = None

    def __repr__(self) -> str:
        return "+".join(link.op.name for link in self.links)

    def landing_site(self, site: Site) -> Site:
        assert self.like is not None
        dtypes = site.output_dtypes[:1]
        return Site((site.inputs[0], site.inputs[self.like]), site.outputs[:1], dtypes * 2, dtypes)


def _result_types(operands: int, chain: Chain) -> list[TensorType]:
    return [chain.links[value - operands].result for value in chain.results]


def _rule(*operands: Shape, chain: Chain) -> Rule:
    shapes = [*operands, *(kind.shape for kind in _result_types(len(operands), chain))]
    dims = [names(len(shape), f"v{number}d") for number, shape in enumerate(shapes)]
    sizes = {name: size for own, shape in zip(dims, shapes) for name, size in zip(own, shape)}
    return Rule(spell(dims[: len(operands)], *dims[len(operands) :]), whole=[*sizes], sizes=sizes)


def _example(d: Draw) -> Example:
    x = d.floats(d.shape())
    kind, total = TensorType(x.shape, x.dtype), (("axis", tuple(range(x.ndim))), ("keepdims", False))
    links = Link(UFUNCS[np.multiply], (), (0, 1), kind), Link(UFUNCS[np.tanh], (), (2,), kind)
    links += (Link(REDUCE["sum"], total, (3,), TensorType((), x.dtype)),)  # type: ignore[assignment]
    return example(x, d.floats(d.broadcastable(x.shape)), chain=Chain(links, (2, 4)))


@op(
    _rule,
    dtypes=lambda *operands, chain: tuple(kind.dtype for kind in _result_types(len(operands), chain)),
    example=_example,
)
def fused(*operands: Array, chain: Chain, at: Site) -> tuple[Array, ...]:
    """A chain of ops in one generated loop, which keeps the values between them in registers."""
    values: list[Any] = [*operands]
    for link in chain.links:
        offered = dict(link.attrs) | ({"at": chain.landing_site(at)} if link.op.lands else {})
        values.append(call(link.op.kernel, [values[value] for value in link.reads], offered))
    return tuple(values[value] for value in chain.results)


@lru_cache(maxsize=256)
def fused_overwriting(operands: tuple[int, ...]) -> Op:
    """`fused`, for a chain whose first result may take the memory of these operands."""
    return replace(fused, overwrites=tuple((0, operand) for operand in operands))
