"""The strategies among which the search picks for each op, argument and result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable
from functools import lru_cache

import numpy as np

from spmd.graph.ir import Var
from spmd.mesh.cluster import Cluster
from spmd.mesh.dialects import Dialect
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, canonical, is_whole, size_of
from spmd.mesh.process_mesh import Axes, ProcessMesh
from spmd.planner.problem import Choice, Problem
from spmd.planner.search.network import LARGE
from spmd.rules.ops.elementwise import identity
from spmd.rules.strategies import Call, Strategy, axis_orders, completions, disjoint_choices
from spmd.rules.value import TensorType

# A dim seen as (outer)(split)(inner).
Grain = tuple[int, int, int]
# Neighbouring mesh axes that the search keeps together, as if each group were one axis.
Groups = tuple[Axes, ...]
MOST_LAYOUTS, MOST_GROUPINGS = 1000, 6


def groupings(problem: Problem, cluster: Cluster) -> list[Groups]:
    """Each axis alone, if a tensor then has few enough layouts. Else ways to join axes, first of like links."""
    mesh = problem.mesh
    axes = tuple(axis for axis in mesh.names if mesh[axis] > 1)
    dims = max((len(problem.graph.types[var].shape) for var in problem.makers), default=0)
    # A group is replicated, is partial, or takes a place in the order of some dim's groups.
    count = max(n for n in range(len(axes) + 1) if n < 2 or math.prod(range(dims + 2, dims + 2 + n)) <= MOST_LAYOUTS)
    if count == len(axes):
        return [tuple((axis,) for axis in axes)]
    cuts = itertools.combinations(range(1, len(axes)), count - 1)
    found = [tuple(axes[a:b] for a, b in itertools.pairwise((0, *each, len(axes)))) for each in cuts]
    found.sort(key=lambda groups: sum(1 < cluster.neighbours(mesh, x) < mesh.count(x) for x in groups if x[1:]))
    return found[:MOST_GROUPINGS]


class Options:
    """Every legal strategy, and also those whose splits line up with the factors of a dim elsewhere in the graph.

    `choices` need hold only one of each set of choices that are alike. A `dialect` leaves only what it can express.
    """

    def __init__(
        self, problem: Problem, choices: Iterable[Choice], groups: Groups, dialect: Dialect | None = None
    ) -> None:
        self.problem, self.dialect, mesh = problem, dialect, problem.mesh
        choices = list(choices)
        given = [choice.fixed.outputs[0] for choice in choices if choice.fixed]
        others: dict[ProcessMesh, Groups] = {x.mesh: tuple((a,) for a in x.mesh.names if x.mesh[a] > 1) for x in given}
        self.meshes = {mesh: groups} | {other: own for other, own in others.items() if other != mesh}
        self.is_small = len(problem.graph.nodes) < LARGE
        self.grains = _grains(dict.fromkeys(choice.call for choice in choices), self.is_small)
        self.given_dims = [(x.mesh, dim) for x in given for dim in x.dims if not is_whole(dim)]
        self.kinds = _partial_kinds(problem)

    def of(self, choice: Choice) -> tuple[Strategy, ...]:
        if choice.fixed:
            return (choice.fixed,)
        kinds = frozenset(kind for var in choice.reads + choice.writes for kind in self.kinds.get(var, ())) | {"sum"}
        if choice.node is None and not (choice.reads and self.problem.given.allow_partial_results):
            kinds = frozenset()
        sizes = sorted({signature.sizes[name] for signature in choice.call.signatures for name in signature.splittable})
        found = tuple(
            strategy
            for mesh, groups in self.meshes.items()
            for strategy in _strategies(
                choice.call, mesh, groups, tuple((n, self._splits(n, mesh)) for n in sizes), kinds
            )
        )
        return tuple(x for x in found if _is_expressed(x, choice, self.dialect)) if self.dialect else found

    def waypoints(self, layouts: Collection[DistAttr]) -> list[DistAttr]:
        """These layouts of one tensor, and those that a reshard between them may pass through."""
        shape, kinds = next(iter(layouts)).shape, frozenset(x.reduction for x in layouts if x.partial)
        call = Call(identity, (TensorType(shape, np.dtype(np.float32)),))
        found = dict.fromkeys([*layouts, *(layout.reduced for layout in layouts)])
        for mesh, groups in self.meshes.items():
            splits = tuple(
                (size, tuple(_grained(((1, size, 1),), mesh, groups, self.is_small))) for size in sorted({*shape})
            )
            found |= dict.fromkeys(strategy.outputs[0] for strategy in _strategies(call, mesh, groups, splits, kinds))
        return list(found)

    def _splits(self, size: int, mesh: ProcessMesh) -> tuple[DimLayout, ...]:
        given = (dim for on, dim in self.given_dims if on == mesh and size_of(dim) == size)
        return tuple(
            dict.fromkeys(
                (*_grained(((1, size, 1), *self.grains.get(size, ())), mesh, self.meshes[mesh], self.is_small), *given)
            )
        )


def _is_expressed(strategy: Strategy, choice: Choice, dialect: Dialect) -> bool:
    """The frameworks let no one ask for a partial, though in the backward pass they add up partials by themselves."""
    if choice.node and dialect.only_ends:
        return True
    if choice.node and not choice.node.backward and any(layout.partial for layout in strategy.inputs):
        return False
    # A halo is how an op reads a slice, and no value's own layout.
    return not any(dialect.objection(x) for x in strategy.inputs + strategy.outputs if not x.has_halo)


@lru_cache(maxsize=1 << 10)
def _grained(grains: tuple[Grain, ...], mesh: ProcessMesh, groups: Groups, thorough: bool) -> list[DimLayout]:
    orders = [(sum(order[:-1], ()), sum(order, ())) for order in axis_orders(groups)]
    return [
        canonical((Factor(outer), Factor(count, order), Factor(inner)), mesh)
        for number, (outer, count, inner) in enumerate(grains)
        for earlier, order in orders
        # A grain must keep most ranks busy. In a large graph, each axis must also have something left to cut.
        if (mesh.count(order) < 2 * count if number else thorough or mesh.count(earlier) < count)
    ]


def _grains(calls: Iterable[Call], thorough: bool) -> dict[int, list[Grain]]:
    """By a dim's size, how ops see it: a fused QKV dim of 2304 is (3)(768), and 768 is 12 heads of 64."""
    found: dict[int, dict[Grain, None]] = {}
    for signature in (signature for call in calls for signature in call.signatures):
        for dim in (dim for dims in signature.inputs + signature.outputs for dim in dims if len(dim) > 1):
            sizes = [signature.sizes[name] for name in dim]
            places = [i for i, name in enumerate(dim) if name in signature.splittable and sizes[i] > 1]
            for at in (at for at in places[: None if thorough else 1] if 0 < sizes[at] < math.prod(sizes)):
                grain = math.prod(sizes[:at]), sizes[at], math.prod(sizes[at + 1 :])
                found.setdefault(math.prod(sizes), {})[grain] = None
    for size in sorted(found):
        for outer, count, inner in list(found[size]):
            found[size].update({(outer * o, c, i * inner): None for o, c, i in found.get(count, ())})
    return {size: list(grains) for size, grains in found.items()}


def _partial_kinds(problem: Problem) -> dict[Var, set[str]]:
    """The kinds of partial, other than sums, that each value may usefully be.

    To ops that only move elements all kinds are alike, so among them a sum does as well as a kind that no
    neighbour makes or takes.
    """
    kinds: dict[Var, set[str]] = {}
    neighbours: dict[Var, list[Var]] = {}
    for choice in problem.choices:
        own, variables = _own_kinds(choice.call), choice.reads + choice.writes
        if choice.fixed:
            own = own | {choice.fixed.outputs[0].reduction} - {"sum"}
        for var in variables if own else ():
            kinds.setdefault(var, set()).update(own)
        for var in variables if choice.call.only_moves else ():
            neighbours.setdefault(var, []).extend(variables)
    pending = list(kinds)
    while pending:
        for other in neighbours.get(var := pending.pop(), ()):
            if not kinds[var] <= kinds.setdefault(other, set()):
                kinds[other] |= kinds[var]
                pending.append(other)
    return kinds


@lru_cache(maxsize=1 << 12)
def _own_kinds(call: Call) -> frozenset[str]:
    passed = () if call.only_moves else (linear.reduction for linear in call.passing)
    return frozenset((*passed, *(x.rule.reduction for x in call.signatures if x.reduced))) - {"sum"}


@lru_cache(maxsize=1 << 10)
def _strategies(
    call: Call,
    mesh: ProcessMesh,
    groups: Groups,
    splits: tuple[tuple[int, tuple[DimLayout, ...]], ...],
    kinds: frozenset[str],
) -> tuple[Strategy, ...]:
    passing = [linear for linear in call.passing if linear.reduction in kinds]
    may_pass, by_size = dict.fromkeys(groups, passing), dict(splits)
    found: dict[Strategy, None] = {}
    for signature in call.signatures:
        for chosen in disjoint_choices({name: by_size[signature.sizes[name]] for name in signature.splittable}):
            found |= dict.fromkeys(completions(call, signature, mesh, chosen, may_pass))
    return tuple(found)
