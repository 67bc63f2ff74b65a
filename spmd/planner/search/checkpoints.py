"""Which values of a forward pass may be dropped, and made again when the backward pass needs them."""

from __future__ import annotations

import math

from spmd.graph.ir import Var
from spmd.planner.problem import Problem

LONGEST_CHAIN = 24


def recomputable(problem: Problem, roles: list[int]) -> set[Var]:
    """All but the checkpoints, which bound how much is made again at once.

    A checkpoint is a fork that is most of what the forward pass still has to read, as a residual stream is
    between sub-blocks. Where there is no such fork, one ends each long chain. What is a checkpoint in one
    layer is one in the layers after it.
    """
    choices, types = problem.choices, problem.graph.types
    last = max((index for index, choice in enumerate(choices) if choice.node and choice.node.backward), default=0)
    found: set[Var] = set()
    checkpoints: set[int] = set()
    chains: dict[Var, int] = {}
    waiting: dict[Var, tuple[int, int]] = {}
    for index, choice in enumerate(choices[:last]):
        if (node := choice.node) is None or node.backward:
            continue
        for var in choice.reads:
            if var in waiting and waiting[var][0] == index:
                del waiting[var]
        forks = set()
        for var in choice.writes:
            ahead = [i for i, _ in problem.readers[var] if i < last and not choices[i].node.backward]  # type: ignore[union-attr]
            if ahead:
                waiting[var] = max(ahead), math.prod(types[var].shape) * types[var].dtype.itemsize
            if len(set(ahead)) > 1 and not node.op.view:
                forks.add(var)
        chain = max((chains.get(var, 0) for var in choice.reads), default=0) + (not node.op.view)
        for var in choice.writes:
            is_checkpoint = var in forks and 2 * waiting[var][1] > sum(size for _, size in waiting.values())
            if is_checkpoint or chain > LONGEST_CHAIN or roles[index] in checkpoints:
                checkpoints.add(roles[index])
            elif len(problem.aliases[index]) == 1:
                found.add(var)
                chains[var] = chain
    return found
