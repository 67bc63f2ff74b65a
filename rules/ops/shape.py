"""Ops that rearrange dims. They move no data between ranks when the factors line up."""

from __future__ import annotations

import math

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array, Shape
from spmd.rules.draw import Draw, Example, example
from spmd.rules.op import Site, moves, op
from spmd.rules.recorder import Tensor
from spmd.rules.signature import Rule, names, replaced, spell
from spmd.rules.symbols import is_symbolic, same


def _reshape_rule(x: Shape, *, shape: Shape) -> Rule:
    """Peels common factors off both shapes, from the front and the back. What is left stays whole."""
    rest = [list(x), list(shape)]
    fronts: list[list[list[str]]] = [[[] for _ in side] for side in rest]
    backs: list[list[list[str]]] = [[[] for _ in side] for side in rest]
    sizes: dict[str, int] = {}

    def share(where: list[int], size: int, found: list[list[list[str]]]) -> None:
        name = f"f{len(sizes)}"
        sizes[name] = size
        for side, dim in enumerate(where):
            found[side][dim].append(name)
            rest[side][dim] //= size

    if not is_symbolic(x + shape) and 0 not in x:
        for end, found in ((0, fronts), (-1, backs)):
            while all(long := [[dim for dim, size in enumerate(side) if size > 1] for side in rest]):
                where = [dims[end] for dims in long]
                if (size := math.gcd(rest[0][where[0]], rest[1][where[1]])) == 1:
                    break
                share(where, size, found)
        # A dim of size 1 can be split too (one rank holds it), so those that both shapes have are paired.
        ones = [[(math.prod(s[:dim]), dim) for dim, size in enumerate(s) if size == 1] for s in (x, shape)]
        for place, dim in ones[0]:
            if match := next((pair for pair in ones[1] if pair[0] == place), None):
                ones[1].remove(match)
                share([dim, match[1]], 1, fronts)
    whole = [
        {f"{prefix}{dim}": size for dim, size in enumerate(side) if not same(size, 1)}
        for prefix, side in zip("ab", rest)
    ]
    text = [
        [
            f"({' '.join([*front, *({f'{prefix}{dim}'} & {*left}), *back[::-1]]) or 1})"
            for dim, (front, back) in enumerate(zip(fronts[side], backs[side]))
        ]
        for side, (prefix, left) in enumerate(zip("ab", whole))
    ]
    return Rule(spell(text[:1], text[1]), whole=[*whole[0], *whole[1]], sizes=sizes | whole[0] | whole[1])


def _reshape_example(d: Draw) -> Example:
    factors = d.shape(2, 4)
    regrouped = (factors, factors[::-1])[d.integer(0, 3) == 0]
    a, b = d.integer(0, len(factors)), d.integer(0, len(factors))
    x = d.floats((math.prod(factors[:a]), *factors[a:]))
    return example(x, shape=(*regrouped[:b], math.prod(regrouped[b:])))


@op(_reshape_rule, linear=moves("x"), view=True, example=_reshape_example)
def reshape(x: Array, *, shape: Shape, at: Site) -> Array:
    return x.reshape(at.outputs[0].shape)


reshape.gradient(lambda dy, x: reshape(dy, shape=x.shape))


def _transpose_example(d: Draw) -> Example:
    x = d.floats(d.shape())
    return example(x, axes=tuple(d.rng.permutation(x.ndim).tolist()))


@op(
    lambda x, *, axes: Rule(spell([names(len(x))], [names(len(x))[axis] for axis in axes])),
    linear=moves("x"),
    view=True,
    example=_transpose_example,
)
def transpose(x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes)


transpose.gradient(lambda dy, x, *, axes: transpose(dy, axes=tuple(np.argsort(axes).tolist())))


def _broadcast_rule(x: Shape, *, shape: Shape) -> Rule:
    if len(x) > len(shape):
        raise Error(f"Shape {x} has more dimensions than {shape}.")
    dims, lead = names(len(shape)), len(shape) - len(x)
    kept = ["1" if same(a, 1) and not same(b, 1) else n for n, a, b in zip(dims[lead:], x, shape[lead:])]
    return Rule(spell([kept], dims), sizes=dict(zip(dims, shape)))


def _broadcast_example(d: Draw) -> Example:
    shape = d.shape()
    return example(d.floats(d.broadcastable(shape)), shape=shape)


@op(_broadcast_rule, linear=moves("x"), view=True, example=_broadcast_example)
def broadcast_to(x: Array, *, shape: Shape, at: Site) -> Array:
    return np.broadcast_to(x, at.outputs[0].shape)


broadcast_to.gradient(lambda dy, x: dy)


def _split_rule(x: Shape, *, parts: int, axis: int) -> Rule:
    dims = names(len(x))
    return Rule(spell([replaced(dims, axis, f"({parts} {dims[axis]})")], *[dims] * parts))


def _split_example(d: Draw) -> Example:
    (x,), attrs = d.along_an_axis(parts=d.integer(2, 3))
    return example(np.concatenate([d.floats(x.shape) for _ in range(attrs["parts"])], attrs["axis"]), **attrs)


@op(_split_rule, linear=moves("x"), view=True, example=_split_example)
def split(x: Array, *, parts: int, axis: int) -> tuple[Array, ...]:
    return tuple(np.split(x, parts, axis))


@split.gradient
def _(dy: tuple[Tensor, ...], x: Tensor, *, out: tuple[Tensor, ...], axis: int) -> Tensor:
    return np.concatenate([np.zeros_like(y) if d is None else d for d, y in zip(dy, out)], axis)
