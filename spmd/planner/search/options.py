"""The strategies among which the search picks for each op, argument and result."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from functools import lru_cache

import numpy as np

from spmd.errors import Error
from spmd.graph.ir import Var
from spmd.mesh.dialects import Dialect
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout, Factor, canonical, is_whole, size_of
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.problem import Choice, Problem
from spmd.planner.search.repeats import LARGE
from spmd.rules.ops.elementwise import identity
from spmd.rules.strategies import Call, Strategy, axis_orders, completions, disjoint_choices
from spmd.rules.value import TensorType

# A dim seen as (outer)(split)(inner).
Grain = tuple[int, int, int]
MOST_LAYOUTS = 1000


class Options:
    """Every legal strategy, and also those whose splits line up with the factors of a dim elsewhere in the graph.

    `choices` need hold only one of each set of choices that are alike. A `dialect` leaves only what it can express.
    """

    def __init__(self, problem: Problem, choices: Iterable[Choice], dialect: Dialect | None = None) -> None:
        self.problem, self.dialect, mesh = problem, dialect, problem.mesh
        _refuse_too_many_layouts(problem)
        choices = list(choices)
        given = [choice.fixed.outputs[0] for choice in choices if choice.fixed]
        self.meshes = tuple(dict.fromkeys([mesh, *(layout.mesh for layout in given)]))
        self.grains = _grains(dict.fromkeys(choice.call for choice in choices))
        self.given_dims = [(x.mesh, dim) for x in given for dim in x.dims if not is_whole(dim)]
        self.is_small = len(problem.graph.nodes) < LARGE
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
            for mesh in self.meshes
            for strategy in _strategies(choice.call, mesh, tuple((n, self._splits(n, mesh)) for n in sizes), kinds)
        )
        return tuple(x for x in found if _is_expressed(x, choice, self.dialect)) if self.dialect else found

    def waypoints(self, layouts: Collection[DistAttr]) -> list[DistAttr]:
        """These layouts of one tensor, and those that a reshard between them may pass through."""
        shape, kinds = next(iter(layouts)).shape, frozenset(x.reduction for x in layouts if x.partial)
        call = Call(identity, (TensorType(shape, np.dtype(np.float32)),))
        found = dict.fromkeys([*layouts, *(layout.reduced for layout in layouts)])
        for mesh in self.meshes:
            splits = tuple((size, tuple(_grained(((1, size, 1),), mesh, self.is_small))) for size in sorted({*shape}))
            found |= dict.fromkeys(strategy.outputs[0] for strategy in _strategies(call, mesh, splits, kinds))
        return list(found)

    def _splits(self, size: int, mesh: ProcessMesh) -> tuple[DimLayout, ...]:
        given = (dim for on, dim in self.given_dims if on == mesh and size_of(dim) == size)
        return tuple(
            dict.fromkeys((*_grained(((1, size, 1), *self.grains.get(size, ())), mesh, self.is_small), *given))
        )


def _is_expressed(strategy: Strategy, choice: Choice, dialect: Dialect) -> bool:
    """The frameworks let no one ask for a partial, though in the backward pass they add up partials by themselves."""
    if choice.node and not choice.node.backward and any(layout.partial for layout in strategy.inputs):
        return False
    # A halo is how an op reads a slice, and no value's own layout.
    return not any(dialect.objection(x) for x in strategy.inputs + strategy.outputs if not x.has_halo)


def _refuse_too_many_layouts(problem: Problem) -> None:
    """Each axis is replicated, is partial, or takes a place in the order of some dim's axes."""
    axes = sum(size > 1 for size in problem.mesh.shape)
    dims = max((len(problem.graph.types[var].shape) for var in problem.makers), default=0)
    if math.prod(range(dims + 2, dims + 2 + axes)) > MOST_LAYOUTS:
        raise Error(
            f"A tensor of {dims} dims has too many layouts on {problem.mesh} to search; the limit is about "
            f"{MOST_LAYOUTS}. Merge mesh axes that have the same links, or give layouts in place of searching."
        )


@lru_cache(maxsize=1 << 10)
def _grained(grains: tuple[Grain, ...], mesh: ProcessMesh, thorough: bool) -> list[DimLayout]:
    orders = axis_orders(mesh)
    return [
        canonical((Factor(outer), Factor(count, order), Factor(inner)), mesh)
        for number, (outer, count, inner) in enumerate(grains)
        for order in orders
        # A grain must keep most ranks busy. In a large graph, each axis must also have something left to cut.
        if (mesh.count(order) < 2 * count if number else thorough or mesh.count(order[:-1]) < count)
    ]


def _grains(calls: Iterable[Call]) -> dict[int, list[Grain]]:
    """By a dim's size, how ops see it: a fused QKV dim of 2304 is (3)(768), and 768 is 12 heads of 64."""
    found: dict[int, dict[Grain, None]] = {}
    for signature in (signature for call in calls for signature in call.signatures):
        for dim in (dim for dims in signature.inputs + signature.outputs for dim in dims if len(dim) > 1):
            sizes = [signature.sizes[name] for name in dim]
            at = next((i for i, name in enumerate(dim) if name in signature.splittable and sizes[i] > 1), None)
            if at is not None and 0 < sizes[at] < math.prod(sizes):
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
    call: Call, mesh: ProcessMesh, splits: tuple[tuple[int, tuple[DimLayout, ...]], ...], kinds: frozenset[str]
) -> tuple[Strategy, ...]:
    passing = [linear for linear in call.passing if linear.reduction in kinds]
    may_pass, by_size = {axis: passing for axis in mesh.names if mesh[axis] > 1}, dict(splits)
    found: dict[Strategy, None] = {}
    for signature in call.signatures:
        for chosen in disjoint_choices({name: by_size[signature.sizes[name]] for name in signature.splittable}):
            found |= dict.fromkeys(completions(call, signature, mesh, chosen, may_pass))
    return tuple(found)
