"""Spreads the given layouts through a graph, forwards and backwards, choosing by bytes moved.

A forward sweep lets each op follow its operands, and leaves partial values unreduced for as long as the
ops are linear. A backward sweep then re-decides each op knowing its readers: it splits what was computed
whole only to be cut, and moves each reduction back to the earliest place where it costs no more. That can
make new partial values, so a second pair of sweeps keeps the splits and only merges their reductions.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from spmd.frontend.numpy.tracer import Tracer
from spmd.graph.ir import Var
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import accumulator
from spmd.planner.problem import Assignment, Given, Problem
from spmd.planner.reshard_tree import MANY_HALOS, PER_LOCAL_BYTE, hulls, reshard_cost, reshard_tree
from spmd.rules.inference import Clue, suggested_strategies
from spmd.rules.op import call
from spmd.rules.ops.elementwise import cast
from spmd.rules.strategies import Call, Strategy

ROUNDS = 2
FLOPS_PER_BYTE_MOVED = 100
# A reduction that is put off may yet be shared with another.
DEFERRED = 0.5
MOVING_A_WEIGHT = 1e6
MANY = 16


def propagate(problem: Problem) -> Assignment:
    return _propagated(problem)[0]


def _propagated(problem: Problem) -> tuple[Assignment, float]:
    """And its cost."""
    state, found = _State(problem), []
    for keep_splits in (False, True) * ROUNDS:
        state.sweep(forward=True, keep_splits=keep_splits)
        state.sweep(forward=False, keep_splits=keep_splits)
        found.append(state.assignment())
        if len(found) > 2 and found[-1] == found[-3]:
            break
    return min(found, key=lambda pair: pair[1])


@lru_cache(maxsize=1 << 10)
def _staged(node: Call, strategy: Strategy) -> tuple[Assignment, float]:
    return _propagated(decomposed(node, strategy))


def stages_of(node: Call, strategy: Strategy) -> Assignment:
    return _staged(node, strategy)[0]


def _work(node: Call, strategy: Strategy) -> float:
    if strategy.staged:
        return _staged(node, strategy)[1]
    return strategy.flops / FLOPS_PER_BYTE_MOVED + strategy.bytes * PER_LOCAL_BYTE * (1e-3 if node.op.view else 1)


def _splits(strategy: Strategy) -> list[DistAttr]:
    return [layout.reduced for layout in strategy.inputs + strategy.outputs]


class _Link(NamedTuple):
    """A value as the choice that is being decided sees it.

    It is made in the layout `made`, or as that result of the choice. `operands` are those that the choice reads it
    as, and `needs` the layouts in which others do.
    """

    made: DistAttr | int
    operands: tuple[int, ...]
    needs: frozenset[DistAttr]
    itemsize: float
    rounds: int
    is_weight: bool
    is_read: bool

    def cost(self, strategy: Strategy) -> float:
        """Of bringing the value to its readers, or a guess of that if they are not yet decided."""
        made = strategy.outputs[self.made] if isinstance(self.made, int) else self.made
        if needs := self.needs.union([strategy.inputs[operand] for operand in self.operands]):
            _, cost, communicates = reshard_tree(made, needs, self.itemsize)
            return self.rounds * cost * (MOVING_A_WEIGHT if communicates and self.is_weight else 1)
        is_pending = made.partial and self.is_read
        return self.rounds * DEFERRED * reshard_cost(made, made.reduced, self.itemsize) if is_pending else 0.0

    def bound(self, strategy: Strategy) -> float:
        """A bound on `cost` that plans no reshard: a rank must receive what it cannot have, or has only parts of."""
        made, least = strategy.outputs[self.made] if isinstance(self.made, int) else self.made, 0
        for need in (*self.needs, *(strategy.inputs[operand] for operand in self.operands)):
            if not need.partial and need.mesh == made.mesh:
                least = max(least, need.largest_block - made.largest_block * (not made.partial))
        return self.rounds * least * self.itemsize * (MOVING_A_WEIGHT if self.is_weight else 1)


@lru_cache(maxsize=1 << 14)
def _best(
    members: tuple[tuple[Call, int], ...],
    mesh: ProcessMesh,
    clues: tuple[tuple[Clue, ...], tuple[Clue, ...]],
    may_be_partial: bool,
    kept: Strategy | None,
    links: tuple[_Link, ...],
) -> Strategy:
    """It sees only layouts, so a repeated layer is decided once. The splits of a `kept` strategy stay."""
    meshes = dict.fromkeys(layout.mesh for side in clues for _, layout in side) or [mesh]
    options = [x for each in meshes for x in suggested_strategies(members[0][0], each, *clues)]
    if not may_be_partial:
        options = [x for x in options if not x.outputs[0].partial]
    if kept:
        options = [x for x in options if _splits(x) == _splits(kept)] or [kept]
    if len(options) == 1:
        return options[0]
    works = [sum(rounds * _work(call, x) for call, rounds in members) for x in options]
    bounds = [sum((link.bound(x) for link in links), work) for x, work in zip(options, works)]
    best = math.inf, 0
    for number in sorted(range(len(options)), key=bounds.__getitem__):
        if bounds[number] > best[0]:
            break
        cost = works[number]
        for link in links:
            if (cost := cost + link.cost(options[number])) > best[0]:
                break
        best = min(best, (cost, number))
    return options[best[1]]


class _State:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.choices = problem, problem.choices
        self.chosen: dict[int, Strategy] = {}
        # For a value that many read, such as a seed, how many need it in each layout.
        self.tallies = {var: Counter[DistAttr]() for var, readers in problem.readers.items() if len(readers) > MANY}
        self.covered = set[Var]()
        for index, choice in enumerate(self.choices):
            if choice.fixed:
                self._choose(problem.aliases[index], choice.fixed)
        self.fixed = frozenset(self.chosen)
        # The choices whose needs are binding. In a forward sweep, those of later ops are only hints.
        self.settled = set(self.fixed)

    def assignment(self) -> tuple[Assignment, float]:
        strategies = [self.chosen[index] for index in range(len(self.choices))]
        work = sum(choice.rounds * _work(choice.call, s) for choice, s in zip(self.choices, strategies))
        links = (
            self._link(var, result, (), self._needs(var, ())).cost(strategies[index])
            for var, (index, result) in self.problem.makers.items()
        )
        return Assignment(self.problem, strategies), work + sum(links)

    def sweep(self, forward: bool, keep_splits: bool) -> None:
        order = range(len(self.choices))
        if forward:
            self.settled = set(self.fixed)
        for index in order if forward else reversed(order):
            if index in self.fixed:
                continue
            if not (forward and not self.choices[index].reads and index in self.chosen):
                aliases = self.problem.aliases[index]
                self._choose(aliases, self._decide(aliases, self.chosen[index] if keep_splits else None))
            self.settled.add(index)

    def _choose(self, aliases: tuple[int, ...], strategy: Strategy) -> None:
        for index in aliases:
            old, self.chosen[index] = self.chosen.get(index), strategy
            for operand, var in enumerate(self.choices[index].reads if old is not strategy else ()):
                if var in self.tallies:
                    self._tally(var, old.inputs[operand] if old else None, strategy.inputs[operand])

    def _tally(self, var: Var, old: DistAttr | None, new: DistAttr) -> None:
        """Many halos count as their hulls from then on, so that a decision need not look at each."""
        tally = self.tallies[var]
        if old is not None and old in tally:
            tally -= Counter([old])
        tally[new] += 1
        halos = [need for need in tally if need.has_halo]
        if (len(halos) > MANY_HALOS or var in self.covered) and (covers := hulls(halos)):
            self.covered.add(var)
            self.tallies[var] = Counter(
                {x: n for x, n in tally.items() if not x.has_halo} | dict.fromkeys(covers, MANY)
            )

    def _made(self, var: Var) -> DistAttr | None:
        index, slot = self.problem.makers[var]
        return self.chosen[index].outputs[slot] if index in self.chosen else None

    def _needs(self, var: Var, aliases: tuple[int, ...]) -> list[DistAttr]:
        """The layouts in which all but these choices read a value."""
        chosen = self.chosen
        if var not in self.tallies:
            return [chosen[i].inputs[slot] for i, slot in self.problem.readers[var] if i in chosen and i not in aliases]
        own = [
            x for i in aliases if i in chosen for x, read in zip(chosen[i].inputs, self.choices[i].reads) if read == var
        ]
        return [need for need, count in self.tallies[var].items() if count > own.count(need)]

    def _link(self, var: Var, made: DistAttr | int, operands: tuple[int, ...], needs: Iterable[DistAttr]) -> _Link:
        problem = self.problem
        itemsize, rounds = problem.graph.types[var].itemsize, self.choices[problem.makers[var][0]].rounds
        facts = itemsize, rounds, var in problem.weights, bool(problem.readers[var])
        return _Link(made, operands, frozenset(needs), *facts)

    def _decide(self, aliases: tuple[int, ...], kept: Strategy | None) -> Strategy:
        problem, members = self.problem, [self.choices[index] for index in aliases]
        arriving: dict[Clue, None] = {}
        wanted: dict[Clue, None] = {}
        operands: dict[Var, tuple[int, ...]] = {}
        needs = {var: self._needs(var, aliases) for choice in members for var in choice.reads + choice.writes}
        for choice in members:
            for slot, var in enumerate(choice.reads):
                operands[var] = (*operands.get(var, ()), slot)
                if made := self._made(var):
                    arriving[slot, made] = None
                for need in needs[var]:
                    wanted[slot, need] = None
            for slot, var in enumerate(choice.writes, len(choice.call.types)):
                for need in needs[var]:
                    wanted[slot, need] = None
                if (model := problem.graph.likes.get(var)) in problem.makers and (like := self._made(model)):
                    wanted[slot, like.reduced] = None
        links = []
        for var, slots in operands.items():
            maker, result = problem.makers[var]
            if maker in aliases or maker in self.chosen:
                made_as = result if maker in aliases else self.chosen[maker].outputs[result]
                links.append(self._link(var, made_as, slots, needs[var]))
        for result, var in (pair for choice in members for pair in enumerate(choice.writes)):
            if var not in operands:
                binding = (self.chosen[i].inputs[slot] for i, slot in problem.readers[var] if i in self.settled)
                links.append(self._link(var, result, (), binding))
        first, calls = members[0], tuple([(choice.call, choice.rounds) for choice in members])
        may_be_partial = first.node is not None or bool(first.reads and problem.given.allow_partial_results)
        return _best(calls, problem.mesh, (tuple(arriving), tuple(wanted)), may_be_partial, kept, tuple(links))


def decomposed(node: Call, strategy: Strategy) -> Problem:
    tracer = Tracer(strict=True)
    with tracer.recording():
        operands = [tracer.input(str(index), kind) for index, kind in enumerate(node.types)]
        if node.op.precise:
            operands = [cast(x, accumulator(x.dtype)) for x in operands]
        results = call(node.op.stages or node.op.kernel, operands, {"layouts": strategy.inputs, **dict(node.attrs)})
        results = results if isinstance(results, tuple) else (results,)
        graph = tracer.graph({str(i): cast(x, kind.dtype) for i, (x, kind) in enumerate(zip(results, node.results))})
    given = Given(dict(zip(graph.inputs, strategy.inputs)), dict(zip(graph.outputs, strategy.outputs)))
    return Problem(graph, strategy.inputs[0].mesh, given)
