"""The one engine: from an op's declaration to the layouts in which it may run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, Span, axes_of, canonical, chunk_spans, cut, is_whole, longest
from spmd.mesh.process_mesh import Axes, ProcessMesh
from spmd.mesh.reductions import REDUCTIONS
from spmd.rules.op import Attrs, Linearity, Op, call
from spmd.rules.signature import Dims, Signature, factors_in
from spmd.rules.value import TensorType

Splits = Mapping[str, DimLayout]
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

    @cached_property
    def density(self) -> float:
        """The share of its grid that it works on."""
        return min(kind.density for kind in self.types + self.results)

    def flops(self, local: Mapping[str, int], splits: Splits, mesh: ProcessMesh) -> float:
        """Of the busiest rank, whose blocks have these `local` sizes of the factors."""
        return self._flops_per_point(splits, mesh) * math.prod(local.values()) * self.density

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
    bytes: float = field(default=0, compare=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __hash__(self) -> int:
        return self._hash

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.inputs, self.outputs)))

    def __str__(self) -> str:
        inputs, outputs = ("  ".join(f"[{x}]" for x in side) for side in (self.inputs, self.outputs))
        return f"{inputs} -> {outputs}{'  (staged)' * self.staged}".strip()


def _plain(node: Call, signature: Signature, mesh: ProcessMesh, splits: Splits) -> Strategy | None:
    """The strategy that splits each factor so and lets no partial pass, if it is legal."""
    rule = signature.rule
    splits = {name: dim for name, dim in splits.items() if not is_whole(dim)}
    reduced = [(axis, name) for name, dim in splits.items() if name in signature.reduced for axis in axes_of(dim)]
    layouts = {name: splits.get(name) or (Factor(size),) for name, size in signature.sizes.items()}
    for name, edges in rule.aligned.items():
        if not {*run_edges(layouts[name], mesh)} <= {0, *edges, signature.sizes[name]}:
            return None
    for name, window in rule.windows.items():
        if (spans := _single_runs(layouts[window.of], mesh)) is None:
            return None
        size = signature.sizes[name]
        reach = tuple(window.reach(span, size) for span in spans)
        layouts[name] = (Factor(size, axes_of(layouts[window.of]), reach),)

    def layout(dims: Dims, partial: list[str]) -> DistAttr:
        joined = tuple([layouts[dim[0]] if len(dim) == 1 else sum(map(layouts.__getitem__, dim), ()) for dim in dims])
        return _layout(mesh, joined, tuple(partial), rule.reduction if partial else "sum")

    inputs = [
        layout(dims, [axis for axis, name in reduced if _is_added(node, signature, index, name)])
        for index, dims in enumerate(signature.inputs)
    ]
    outputs = [layout(x, [axis for axis, name in reduced if name not in factors_in(x)]) for x in signature.outputs]
    touched = sum([x.largest_block * t.itemsize for x, t in zip(inputs + outputs, node.types + node.results)])
    local = {name: longest(dim, mesh) for name, dim in layouts.items() if node.op.flops and name not in rule.windows}
    staged = not signature.staged.isdisjoint(splits)
    return Strategy(tuple(inputs), tuple(outputs), staged, node.flops(local, splits, mesh), touched)


@lru_cache(maxsize=1 << 15)
def _also_partial(layout: DistAttr, axes: Axes, reduction: str) -> DistAttr:
    return layout.with_partial(layout.partial + axes, reduction) if axes else layout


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
    may_pass: Mapping[Axes, Sequence[Linearity]],
) -> Iterator[Strategy]:
    """The strategies with these splits, in which each other group of axes is replicated or passes a partial."""
    if (plain := _plain(node, signature, mesh, splits)) is None:
        return
    yield plain
    used = {axis for dim in splits.values() for axis in axes_of(dim)}
    free = [axes for axes in may_pass if used.isdisjoint(axes) and not plain.staged]
    is_reduced = any(axes_of(dim) for name, dim in splits.items() if name in signature.reduced)
    for choice in itertools.product(*([None, *may_pass[axes]] for axes in free)):
        passed = [(axis, linear) for axes, linear in zip(free, choice) if linear for axis in axes]
        if (
            passed
            and len(kinds := {x.reduction for _, x in passed}.union([signature.rule.reduction] * is_reduced)) == 1
        ):
            kind, axes = kinds.pop(), tuple([axis for axis, _ in passed])
            own = (tuple([axis for axis, x in passed if index in x.operands]) for index in range(len(plain.inputs)))
            inputs = tuple([_also_partial(x, its, kind) for x, its in zip(plain.inputs, own)])
            outputs = tuple([_also_partial(x, axes, kind) for x in plain.outputs])
            yield Strategy(inputs, outputs, False, plain.flops, plain.bytes)


def axis_orders(groups: Sequence[Axes]) -> list[tuple[Axes, ...]]:
    """Each way in which some of these groups of axes can split one factor."""
    return [order for count in range(len(groups)) for order in itertools.permutations(groups, count + 1)]


@lru_cache(maxsize=1 << 10)
def legal_strategies(node: Call, mesh: ProcessMesh) -> tuple[Strategy, ...]:
    """Every strategy in which each mesh axis splits one factor, passes a partial, or is replicated."""
    may_pass: dict[Axes, Sequence[Linearity]] = {(axis,): node.passing for axis in mesh.names if mesh[axis] > 1}
    orders = [sum(order, ()) for order in axis_orders([*may_pass])]
    found: dict[Strategy, None] = {}
    for signature in node.signatures:
        options = {
            name: [canonical((Factor(signature.sizes[name], order),), mesh) for order in orders]
            for name in signature.splittable
        }
        for splits in disjoint_choices(options):
            found |= dict.fromkeys(completions(node, signature, mesh, splits, may_pass))
    return tuple(found)
