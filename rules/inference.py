"""Forward and reverse inference: the strategies that follow from layouts already chosen nearby."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache

from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, axes_of, subdivided, without
from spmd.mesh.process_mesh import Axes, ProcessMesh
from spmd.rules.op import Linearity
from spmd.rules.signature import Signature, factors_in
from spmd.rules.strategies import Call, Strategy, completions, disjoint_choices, project

# A layout, and the operand that it belongs to. Results are numbered after the operands.
Clue = tuple[int, DistAttr]


@lru_cache(maxsize=1 << 14)
def suggested_strategies(
    node: Call, mesh: ProcessMesh, arriving: tuple[Clue, ...], wanted: tuple[Clue, ...]
) -> tuple[Strategy, ...]:
    """Every legal way to combine the splits and partials of the clues.

    `arriving` are the layouts that operands have; `wanted` are layouts that others want for operands or
    results. A reduced factor that arrives split stays in use: gathering it would repeat the work on every
    rank. An axis that has no place in the op may move to any factor that is passed through.
    """
    arriving, wanted = (tuple(clue for clue in clues if clue[1].mesh == mesh) for clues in (arriving, wanted))
    may_pass = _may_pass(node, arriving + wanted)
    found: dict[Strategy, None] = {}
    for signature in node.signatures:
        for splits in _splits(signature, mesh, arriving, wanted):
            found |= dict.fromkeys(completions(node, signature, mesh, splits, may_pass))
    return tuple(found)


def _may_pass(node: Call, clues: tuple[Clue, ...]) -> dict[Axes, list[Linearity]]:
    options: dict[Axes, list[Linearity]] = {}
    for (index, layout), linear in itertools.product(clues, node.passing):
        if linear.reduction == layout.reduction and (index in linear.operands or index >= len(node.types)):
            for axis in layout.partial:
                if linear not in options.setdefault((axis,), []):
                    options[axis,].append(linear)
    return options


def _splits(
    signature: Signature, mesh: ProcessMesh, arriving: tuple[Clue, ...], wanted: tuple[Clue, ...]
) -> Iterator[dict[str, DimLayout]]:
    tensors = signature.inputs + signature.outputs
    options: dict[str, dict[DimLayout, None]] = {}
    needed, homeless = set(), set()
    for number, (index, layout) in enumerate(arriving + wanted):
        splits = project(signature, tensors[index], layout)
        placed = {axis: name for name, dim in splits.items() for axis in axes_of(dim)}
        homeless |= {axis for axis in layout.split_axes if placed.get(axis) in (None, *signature.staged)}
        if number < len(arriving):
            needed |= {axis for axis, name in placed.items() if name in signature.reduced}
        for name, dim in splits.items():
            options.setdefault(name, {}).update(dict.fromkeys(_thinned(dim, mesh)))
    for dims in options.values():
        for first, second in itertools.permutations(list(dims), 2):
            if set(axes_of(first)).isdisjoint(axes_of(second)):
                dims[subdivided(first, axes_of(second), mesh)] = None
    for axis in mesh.ordered(homeless):
        for name in signature.splittable:
            if name not in signature.reduced | signature.staged and signature.sizes[name] > 1:
                dims = options.setdefault(name, {})
                bases = [(Factor(signature.sizes[name]),), *(dim for dim in dims if axis not in axes_of(dim))]
                dims.update(dict.fromkeys(subdivided(dim, (axis,), mesh) for dim in bases))
    choices = list(disjoint_choices(options))
    busy = [splits for splits in choices if needed <= {a for dim in splits.values() for a in axes_of(dim)}]
    agreed = _agreed_reductions(signature, arriving)
    kept = [s for s in busy if all({*axes_of(dim)} <= {*axes_of(s.get(n, ()))} for n, dim in agreed.items())]
    return iter(kept or busy or choices)


def _agreed_reductions(signature: Signature, arriving: tuple[Clue, ...]) -> dict[str, DimLayout]:
    """The reduced factors that every operand which has them brings in the same split."""
    seen: dict[str, set[DimLayout | None]] = {}
    for index, layout in arriving:
        splits = project(signature, signature.inputs[index], layout)
        for name in signature.reduced.intersection(factors_in(signature.inputs[index])):
            seen.setdefault(name, set()).add(splits.get(name))
    return {name: dim for name, dims in seen.items() if len(dims) == 1 and (dim := dims.pop())}


def _thinned(dim: DimLayout, mesh: ProcessMesh) -> Iterator[DimLayout]:
    """`dim`, and `dim` without each proper subset of its axes."""
    axes = axes_of(dim)
    for count in range(len(axes)):
        for dropped in itertools.combinations(axes, count):
            yield without(dim, dropped, mesh)
