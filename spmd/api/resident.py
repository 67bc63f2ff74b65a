"""Calls a plan over and over on a state that stays in place, without checking and wrapping all its arrays each time."""

from __future__ import annotations

from itertools import compress
from operator import attrgetter, is_, is_not
from typing import Any

from spmd.api.arguments import sizes_of
from spmd.api.lazy.array import ShardedArray
from spmd.api.lazy.tape import WAITING, run_waiting
from spmd.api.nesting import Nesting
from spmd.api.planning import Plan
from spmd.graph.tree import leaves
from spmd.runtime.arrays import give_up, is_lent, own_blocks
from spmd.runtime.communicator import Turn

_HELD, _LOANS = attrgetter("_held"), attrgetter("_loans")


class Resident:
    """For a plan of `function(state, batch)` that returns a dict, with the donated state's successor in it.

    `state` is such a successor, and a call gives its very `ShardedArray`s the new values. The batch is a dict of
    arrays that share no memory with them.
    """

    def __init__(self, plan: Plan, state: Any) -> None:
        self.plan, self.state = plan, state
        self._state_name, self._batch_name = plan._origin.names
        results = dict(plan._origin.traced.results)
        arrays, successors = leaves(state, self._state_name), leaves(results.pop(self._state_name), self._state_name)
        self._arrays: dict[str, ShardedArray] = {name: arrays[name] for name in successors}
        self._blocks = {name: own_blocks(x) for name, x in self._arrays.items()}
        self._successors = [*successors.values()]
        self._batch_names = plan._lowered.program.inputs.keys() - arrays.keys()
        self._compared = sorted(self._batch_names)
        _, ready, _ = plan._lowered.ports.ready(arrays | dict.fromkeys(self._batch_names))
        self._stays = {*ready} == arrays.keys()
        self._other_results, self._nesting = [*leaves(results).values()], Nesting(results)

    def __call__(self, batch: Any) -> dict[str, Any]:
        with Turn(self.plan._communicator):
            return self._run(batch)

    def _run(self, batch: Any) -> dict[str, Any]:
        if WAITING:
            run_waiting(self.plan._communicator)
        plan, lowered, blocks = self.plan, self.plan._lowered, self._blocks
        given = {f"{self._batch_name}.{key}": x for key, x in batch.items()}
        is_untouched = all(map(is_, map(_HELD, self._arrays.values()), blocks.values()))
        if not (self._stays and is_untouched and given.keys() == self._batch_names):
            # An ordinary call moves what lies elsewhere, or says what is wrong.
            return plan(self.state, batch)
        sizes_of(plan._origin.traced.graph, given, given)
        lowered.agreement.require(given, self._compared)
        if any(map(_LOANS, self._arrays.values())):
            for name, x in self._arrays.items():
                if is_lent(x):
                    x._held, x._loans = {rank: block.copy() for rank, block in blocks[name].items()}, ()
                    blocks[name] = x._held
        inputs = blocks | lowered.ports.fitted(given, given)
        try:
            run = plan._perform(lowered.executor, inputs)
        except BaseException:
            # Some of them may hold their next values already.
            give_up(self._arrays.values())
            raise
        new = [*map(run.__getitem__, self._successors)]
        for name, held in compress(zip(self._arrays, new), [*map(is_not, new, blocks.values())]):
            blocks[name] = self._arrays[name]._held = held
        results = self._nesting.filled(lowered.ports.results(run, self._other_results))
        return results | {self._state_name: self.state}
