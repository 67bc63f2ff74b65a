"""Spreads the given layouts through a graph, forwards and backwards, choosing by bytes moved.

A forward sweep lets each op follow its operands, and leaves partial values unreduced for as long as the
ops are linear. A backward sweep then re-decides each op knowing its readers: it splits what was computed
whole only to be cut, and moves each reduction back to the earliest place where it costs no more. That can
make new partial values, so a second pair of sweeps keeps the splits and only merges their reductions.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from spmd.graph.ir import Var
from spmd.mesh.dist_attr import DistAttr
from spmd.planner.problem import Problem
from spmd.planner.stages import decomposed
from spmd.planner.supply import PER_LOCAL_BYTE, reshard_cost, supply
from spmd.rules.inference import Clue, suggested_strategies
from spmd.rules.strategies import Call, Strategy

ROUNDS = 2
FLOPS_PER_BYTE_MOVED = 100
# A reduction that is put off may yet be shared with another.
DEFERRED = 0.5
MOVING_A_WEIGHT = 1e6


class Solution(NamedTuple):
    """A strategy for each of the problem's choices."""

    problem: Problem
    strategies: Sequence[Strategy]
    cost: float


def propagate(problem: Problem) -> Solution:
    state, solutions = _State(problem), []
    for keep_splits in (False, True) * ROUNDS:
        state.sweep(forward=True, keep_splits=keep_splits)
        state.sweep(forward=False, keep_splits=keep_splits)
        solutions.append(state.solution())
    return min(solutions, key=lambda solution: solution.cost)


@lru_cache(maxsize=1 << 10)
def stages_of(node: Call, strategy: Strategy) -> Solution:
    return propagate(decomposed(node, strategy))


def _work(node: Call, strategy: Strategy) -> float:
    if strategy.staged:
        return stages_of(node, strategy).cost
    return strategy.flops / FLOPS_PER_BYTE_MOVED + strategy.bytes * PER_LOCAL_BYTE * (1e-3 if node.op.view else 1)


def _splits(strategy: Strategy) -> list[DistAttr]:
    return [layout.reduced for layout in strategy.inputs + strategy.outputs]


class _State:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.choices = problem, problem.choices
        self.chosen: dict[int, Strategy] = {
            twin: choice.fixed
            for index, choice in enumerate(self.choices)
            if choice.fixed
            for twin in problem.twins[index]
        }
        self.fixed = frozenset(self.chosen)
        # The choices whose needs are binding. In a forward sweep, those of later ops are only hints.
        self.settled = set(self.fixed)

    def solution(self) -> Solution:
        strategies = [self.chosen[index] for index in range(len(self.choices))]
        work = sum(choice.rounds * _work(choice.call, s) for choice, s in zip(self.choices, strategies))
        return Solution(self.problem, strategies, work + sum(map(self._transfer, self.problem.makers)))

    def sweep(self, forward: bool, keep_splits: bool) -> None:
        order = range(len(self.choices))
        if forward:
            self.settled = set(self.fixed)
        for index in order if forward else reversed(order):
            if index in self.fixed:
                continue
            twins = self.problem.twins[index]
            if not (forward and not self.choices[index].reads and index in self.chosen):
                options = self._options(twins)
                if keep_splits:
                    current = self.chosen[index]
                    options = [x for x in options if _splits(x) == _splits(current)] or [current]
                best = options[0] if len(options) == 1 else min(options, key=lambda x: self._cost(twins, x))
                self.chosen.update(dict.fromkeys(twins, best))
            self.settled.add(index)

    def _made(self, var: Var) -> DistAttr | None:
        index, slot = self.problem.makers[var]
        return self.chosen[index].outputs[slot] if index in self.chosen else None

    def _needs(self, var: Var) -> list[tuple[int, DistAttr]]:
        return [(i, self.chosen[i].inputs[slot]) for i, slot in self.problem.readers[var] if i in self.chosen]

    def _options(self, twins: tuple[int, ...]) -> Sequence[Strategy]:
        arriving: dict[Clue, None] = {}
        wished: dict[Clue, None] = {}
        for index in twins:
            choice = self.choices[index]
            for slot, var in enumerate(choice.reads):
                if made := self._made(var):
                    arriving[slot, made] = None
                wished.update({(slot, need): None for i, need in self._needs(var) if i not in twins})
            for slot, var in enumerate(choice.writes, len(choice.call.types)):
                wished.update({(slot, need): None for i, need in self._needs(var) if i not in twins})
                model = self.problem.graph.likes.get(var)
                if model in self.problem.makers and (like := self._made(model)):
                    wished[slot, like.reduced] = None
        first = self.choices[twins[0]]
        meshes = dict.fromkeys(layout.mesh for _, layout in (*arriving, *wished)) or [self.problem.mesh]
        options = [s for m in meshes for s in suggested_strategies(first.call, m, tuple(arriving), tuple(wished))]
        if first.node is None and not (first.reads and self.problem.given.allow_partial_results):
            options = [strategy for strategy in options if not strategy.outputs[0].partial]
        return options

    def _cost(self, twins: tuple[int, ...], strategy: Strategy) -> float:
        self.chosen.update(dict.fromkeys(twins, strategy))
        members = [self.choices[index] for index in twins]
        reads = dict.fromkeys(var for choice in members for var in choice.reads)
        cost = sum(choice.rounds * _work(choice.call, strategy) for choice in members)
        cost += sum(map(self._transfer, reads))
        for var in (var for choice in members for var in choice.writes if var not in reads):
            cost += self._transfer(var, settled_only=True)
        return cost

    def _transfer(self, var: Var, settled_only: bool = False) -> float:
        """The cost of bringing a value to its readers, or a guess of it if they are not yet decided."""
        if (made := self._made(var)) is None:
            return 0.0
        itemsize = self.problem.graph.types[var].dtype.itemsize
        needs = frozenset(need for i, need in self._needs(var) if not settled_only or i in self.settled)
        rounds = self.choices[self.problem.makers[var][0]].rounds
        if not needs:
            pending = made.partial and self.problem.readers[var]
            return rounds * DEFERRED * reshard_cost(made, made.reduced, itemsize) if pending else 0.0
        _, cost, communicates = supply(made, needs, itemsize)
        return rounds * cost * (MOVING_A_WEIGHT if communicates and var in self.problem.weights else 1)
