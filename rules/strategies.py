"""The one engine: from an op's declaration to the layouts in which it may run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, Span, axes_of, canonical, chunk_spans, cut, is_whole, longest
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import REDUCTIONS
from spmd.rules.op import Attrs, Linearity, Op, call
from spmd.rules.signature import Dims, Signature, factors_in
from spmd.rules.value import TensorType

Splits = Mapping[str, DimLayout]
Passed = Mapping[str, Linearity]
# Strategies share few layouts, and making one canonical is slow.
_layout = lru_cache(maxsize=1 << 15)(DistAttr)


@dataclass(frozen=True)
class Call:
    """An op with its attributes and operand types: all that its strategies depend on.

    `barred` are the linearities through which, at its place in a graph, parts would not add up to the same floats.
    """

    op: Op
    types: tuple[TensorType, ...]
    attrs: Attrs = ()
    barred: frozenset[Linearity] = frozenset()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.types, self.attrs, self.barred))

    @cached_property
    def signatures(self) -> tuple[Signature, ...]:
        return self.op.signatures(self.types, self.attrs)

    @cached_property
    def results(self) -> tuple[TensorType, ...]:
        return self.op.result_types(self.types, self.attrs)

    @cached_property
    def linearities(self) -> tuple[Linearity, ...]:
        return self.op.linearities(self.types, self.attrs)

    @cached_property
    def passing(self) -> tuple[Linearity, ...]:
        """The ways in which a partial operand may stay partial."""
        return tuple(linear for linear in self.linearities if linear not in self.barred)

    @cached_property
    def only_moves(self) -> bool:
        return {linear.reduction for linear in self.linearities} == REDUCTIONS.keys()

    @cached_property
    def flops_per_point(self) -> float:
        return self._flops_per_point({}, None)

    def flops(self, local: Mapping[str, int], splits: Splits, mesh: ProcessMesh) -> float:
        """Of the busiest rank, whose blocks have these `local` sizes of the factors."""
        return self._flops_per_point(splits, mesh) * math.prod(local.values())

    def _flops_per_point(self, splits: Splits, mesh: ProcessMesh | None) -> float:
        if not callable(self.op.flops):
            return self.op.flops
        offered = {"sizes": self.signatures[0].sizes, "splits": splits, "mesh": mesh}
        return call(self.op.flops, [], offered | dict(self.attrs))


@dataclass(frozen=True)
class Strategy:
    """Layouts in which an op needs no communication, or, if `staged`, only that of its decomposition.

    `flops` and `bytes` (read and written) are those of the busiest rank.
    """

    inputs: tuple[DistAttr, ...]
    outputs: tuple[DistAttr, ...]
    staged: bool = False
    flops: float = field(default=0, compare=False)
    bytes: int = field(default=0, compare=False)

    def __str__(self) -> str:
        inputs, outputs = ("  ".join(f"[{x}]" for x in side) for side in (self.inputs, self.outputs))
        return f"{inputs} -> {outputs}{'  (staged)' * self.staged}".strip()


def build(node: Call, signature: Signature, mesh: ProcessMesh, splits: Splits, passed: Passed) -> Strategy | None:
    """The strategy that splits each factor so and lets these partial axes pass, if it is legal."""
    rule = signature.rule
    splits = {name: dim for name, dim in splits.items() if not is_whole(dim)}
    reduced = {axis: name for name, dim in splits.items() if name in signature.reduced for axis in axes_of(dim)}
    kinds = {linear.reduction for linear in passed.values()} | ({rule.reduction} if reduced else set())
    staged = not signature.staged.isdisjoint(splits)
    if len(kinds) > 1 or (staged and passed):
        return None
    reduction = next(iter(kinds), "sum")
    layouts = {name: splits.get(name, (Factor(size),)) for name, size in signature.sizes.items()}
    for name, edges in rule.aligned.items():
        if not {*run_edges(layouts[name], mesh)} <= {0, *edges, signature.sizes[name]}:
            return None
    for name, window in rule.windows.items():
        if (spans := _single_runs(layouts[window.of], mesh)) is None:
            return None
        size = signature.sizes[name]
        reach = tuple(window.reach(span, size) for span in spans)
        layouts[name] = (Factor(size, axes_of(layouts[window.of]), reach),)

    def layout(dims: Dims, partial: Iterable[str]) -> DistAttr:
        joined = tuple(tuple(factor for name in dim for factor in layouts[name]) for dim in dims)
        return _layout(mesh, joined, tuple(partial), reduction)

    inputs = []
    for index, dims in enumerate(signature.inputs):
        partial = [axis for axis, linear in passed.items() if index in linear.operands]
        partial += [axis for axis, name in reduced.items() if _is_added(node, signature, index, name)]
        inputs.append(layout(dims, partial))
    outputs = [
        layout(dims, [*passed, *(axis for axis, name in reduced.items() if name not in factors_in(dims))])
        for dims in signature.outputs
    ]
    local = {name: longest(dim, mesh) for name, dim in layouts.items() if name not in rule.windows}
    touched = sum(x.largest_block * t.dtype.itemsize for x, t in zip(inputs + outputs, node.types + node.results))
    return Strategy(tuple(inputs), tuple(outputs), staged, node.flops(local, splits, mesh), touched)


def _is_added(node: Call, signature: Signature, index: int, name: str) -> bool:
    """An operand that is added to a reduction over `name`, such as a bias, must count only once."""
    having = {i for i, dims in enumerate(signature.inputs) if name in factors_in(dims)}
    return index not in having and any(
        linear.reduction == signature.rule.reduction and index in linear.operands and having & {*linear.operands}
        for linear in node.linearities
    )


def _single_runs(dim: DimLayout, mesh: ProcessMesh) -> tuple[Span, ...] | None:
    """Each position's range, if every block of the dim is one run."""
    if not is_whole(dim[1:]):
        return None
    inner = math.prod(factor.size for factor in dim[1:])
    return tuple((start * inner, stop * inner) for start, stop in chunk_spans(dim[0], mesh))


def run_edges(dim: DimLayout, mesh: ProcessMesh) -> tuple[int, ...]:
    """The indices at which a run of some rank's block starts."""
    split = [index for index, factor in enumerate(dim) if factor.axes]
    if not split:
        return (0,)
    last = dim[split[-1]]
    outer, inner = (math.prod(f.size for f in part) for part in (dim[: split[-1]], dim[split[-1] + 1 :]))
    starts = sorted({start for start, stop in chunk_spans(last, mesh) if stop > start})
    return tuple((row * last.size + start) * inner for row in range(outer) for start in starts)


def project(signature: Signature, dims: Dims, layout: DistAttr) -> dict[str, DimLayout]:
    """The splits of the op's factors that an operand's or result's layout stands for."""
    splits = {}
    for dim, dim_layout in zip(dims, layout.dims):
        if is_whole(dim_layout):
            continue
        for name, part in zip(dim, cut(dim_layout, tuple(signature.sizes[n] for n in dim), layout.mesh)):
            if name in signature.rule.windows:
                name = signature.rule.windows[name].of
                part = (Factor(signature.sizes[name], axes_of(part)),)
            elif any(factor.spans for factor in part):
                part = (Factor(signature.sizes[name], axes_of(part)),)
            if axes_of(part) and name in signature.splittable:
                splits[name] = part
    return splits


def disjoint_choices(options: Mapping[str, Iterable[DimLayout]]) -> Iterator[dict[str, DimLayout]]:
    """Every way to pick at most one layout for each factor so that no mesh axis is used twice."""
    choices: list[tuple[dict[str, DimLayout], frozenset[str]]] = [({}, frozenset())]
    for name, dims in options.items():
        choices += [
            (splits | {name: dim}, used.union(axes_of(dim)))
            for dim in dims
            for splits, used in choices
            if used.isdisjoint(axes_of(dim))
        ]
    return (splits for splits, _ in choices)


def completions(
    node: Call,
    signature: Signature,
    mesh: ProcessMesh,
    splits: Splits,
    may_pass: Mapping[str, Sequence[Linearity]],
) -> Iterator[Strategy]:
    """The strategies with these splits, in which each other axis is replicated or passes a partial."""
    used = {axis for dim in splits.values() for axis in axes_of(dim)}
    free = [axis for axis in may_pass if axis not in used]
    for choice in itertools.product(*([None, *may_pass[axis]] for axis in free)):
        passed = {axis: linear for axis, linear in zip(free, choice) if linear}
        if strategy := build(node, signature, mesh, splits, passed):
            yield strategy


def axis_orders(mesh: ProcessMesh) -> list[tuple[str, ...]]:
    """Each way in which some of the axes can split one factor."""
    axes = [axis for axis in mesh.names if mesh[axis] > 1]
    return [order for count in range(len(axes)) for order in itertools.permutations(axes, count + 1)]


@lru_cache(maxsize=1 << 10)
def legal_strategies(node: Call, mesh: ProcessMesh) -> tuple[Strategy, ...]:
    """Every strategy in which each mesh axis splits one factor, passes a partial, or is replicated."""
    axes, orders = [axis for axis in mesh.names if mesh[axis] > 1], axis_orders(mesh)
    may_pass = dict.fromkeys(axes, node.passing)
    found: dict[Strategy, None] = {}
    for signature in node.signatures:
        options = {
            name: [canonical((Factor(signature.sizes[name], order),), mesh) for order in orders]
            for name in signature.splittable
        }
        for splits in disjoint_choices(options):
            found |= dict.fromkeys(completions(node, signature, mesh, splits, may_pass))
    return tuple(found)
