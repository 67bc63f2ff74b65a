"""The one executor of plans. It runs whichever ranks its communicator has in this process, in lockstep."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import getitem, is_
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array
from spmd.planner.overlap import prefetched
from spmd.planner.program import Program
from spmd.rules.recorder import RECORDER
from spmd.runtime.backend import Backend, Calls
from spmd.runtime.binding import SMALL, Binder, Watch, perform
from spmd.runtime.buffers import assign_buffers
from spmd.runtime.collectives import Blocks
from spmd.runtime.commands import Action
from spmd.runtime.communicator import Communicator


class _External(NamedTuple):
    """One rank's memory that enters as the argument `name`, or leaves as a `result`, or both, or is a part's own.

    The first of its `slots` is the first to use it.
    """

    rank: int
    slots: list[int]
    take: Callable[[], Any]
    name: str
    result: str
    is_small: bool


def _place(external: _External, arrays: Mapping[int, list[Any]], inputs: Mapping[str, Blocks]) -> None:
    array = inputs[external.name][external.rank] if external.name else external.take()
    for slot in external.slots:
        arrays[external.rank][slot] = array


class _Recording(NamedTuple):
    """`pinned` are the donated arrays that its calls are bound to, by their externals' numbers.

    Of the other externals, the small are `copied` through memory of its own, and the `loose` are bound in each run
    and `forgotten` after it.
    """

    calls: Calls
    arrays: dict[int, list[Any]]
    pinned: dict[int, Array]
    copied: list[tuple[_External, Array]]
    loose: list[_External]
    forgotten: list[tuple[list[Any], int]]
    watch: Watch | None


class Executor:
    """A plan bound to a communicator: kernels chosen, routes worked out, memory laid out.

    If it `keeps` memory between runs, it holds on to donated arrays that come back, and to one buffer for each result.
    One that `is_part` of a pipeline has no arena, which would lie idle while the others run. It holds each array
    only from its first step to its last, and empties the dict of arguments that it is given.
    """

    def __init__(
        self, program: Program, backend: Backend, communicator: Communicator, keeps: bool = True, is_part: bool = False
    ) -> None:
        program = replace(program, steps=prefetched(program.steps)) if communicator.overlaps else program
        self.program, self.backend, self.communicator = program, backend, communicator
        self._keeps, self._is_part = keeps, is_part
        self.ranks = [rank for rank in communicator.ranks if rank in program.mesh]
        buffers = assign_buffers(program, SMALL if is_part else math.inf)
        self._arena: dict[int, list[Any]] = {rank: [None] * len(program.slots) for rank in self.ranks}
        for rank, arrays in self._arena.items():
            arena, places = backend.allocate(buffers.arena_bytes), {}
            for owner, start in buffers.offsets.items():
                if rank in (slot := program.slots[owner]).layout.mesh:
                    shape = slot.layout.block(rank).shape
                    size = math.prod(shape) * slot.dtype.itemsize
                    places[owner] = arena[start : start + size].view(slot.dtype).reshape(shape)
            for index, owner in buffers.owners.items():
                arrays[index] = places.get(owner)
        self._externals = self._find_externals({x: y for x, y in buffers.owners.items() if y not in buffers.offsets})
        # The results that leave in a donated argument's memory.
        self._donors = {x.result: x.name for x in self._externals if x.name and x.result}
        self._fresh = [name for name in program.outputs if name not in self._donors]
        self._pinnable = {n: x for n, x in enumerate(self._externals) if x.name and x.result and keeps}
        self._pinnable_names = [x.name for x in self._pinnable.values()]
        self._pinnable_ranks = [x.rank for x in self._pinnable.values()]
        self._last_given: list[weakref.ref[Array]] = []
        self._recording: _Recording | None = None
        self._scratch_bytes = 0
        # Whether the plan is fused, and all its calls so far have had NumPy's floating-point warnings off.
        self._is_quiet = bool(program.fused)

    def _find_externals(self, owners: Mapping[int, int]) -> list[_External]:
        sharers: dict[int, list[int]] = {}
        for index, owner in owners.items():
            sharers.setdefault(owner, [owner]).extend([index] * (index != owner))
        names = {index: name for name, index in self.program.inputs.items()}
        results = {owners[index]: name for name, index in self.program.outputs.items()}
        found = []
        for owner, slots in sharers.items():
            slot, ends = self.program.slots[owner], (names.get(owner, ""), results.get(owner, ""))
            for rank in (rank for rank in self.ranks if rank in slot.layout.mesh):
                pool = self.backend.pool(slot.layout.block(rank).shape, slot.dtype, self._keeps and bool(ends[1]))
                # The step that makes a routed value gives it its memory.
                take = type(None) if slot.is_routed else pool
                found.append(_External(rank, slots, take, *ends, slot.nbytes <= SMALL and not slot.is_routed))
        return found

    def run(self, inputs: Mapping[str, Blocks], watch: Watch | None = None) -> dict[str, dict[int, Array]]:
        """Donated inputs must be writable and in C order."""
        results: dict[str, Any] = dict(zip(self._donors, map(inputs.__getitem__, self._donors.values())))
        results |= {name: {} for name in self._fresh}
        token, recording = RECORDER.set(None), None
        try:
            recording = self._recorded(inputs, watch)
            for (rank, _, _, name, _, _), own in recording.copied:
                if name:
                    own[...] = inputs[name][rank]
            for external in recording.loose:
                if external.name or not self._is_part:
                    _place(external, recording.arrays, inputs)
            if self._is_part and isinstance(inputs, dict):
                inputs.clear()
            perform(recording.calls)
            for rank, _, _, name, result, _ in recording.loose:
                if result and not name:
                    results[result][rank] = recording.arrays[rank][self.program.outputs[result]]
            for (rank, _, _, name, result, _), own in recording.copied:
                if result and name:
                    results[result][rank][...] = own
                elif result:
                    results[result][rank] = own.copy()
            return results
        finally:
            RECORDER.reset(token)
            for arrays, slot in recording.forgotten if recording else ():
                arrays[slot] = None

    def _recorded(self, inputs: Mapping[str, Any], watch: Watch | None) -> _Recording:
        """A donated array that comes back for the next run, as a model's state does, is bound for good."""
        given = [*map(getitem, map(inputs.__getitem__, self._pinnable_names), self._pinnable_ranks)]
        if self._is_quiet and {*np.geterr().values()} != {"ignore"}:
            self._is_quiet, self._recording = False, None
        recording = self._recording
        if recording and recording.watch != watch:
            recording = None
        if recording and len(given) == len(recording.pinned) and all(map(is_, given, recording.pinned.values())):
            return recording
        pairs = zip(self._pinnable, given, self._last_given)
        steady: dict[int, Any] = {number: x for number, x, last in pairs if last() is x}
        self._last_given = [*map(weakref.ref, given)]
        if not recording or recording.pinned.keys() != steady.keys():
            self._recording = recording = None
            self._recording = recording = self._record(steady, watch)
        return recording

    def _record(self, pinned: dict[int, Array], watch: Watch | None) -> _Recording:
        arrays, commands = (
            {rank: list(own) for rank, own in self._arena.items()},
            self.backend.commands(self._scratch_bytes),
        )
        copied, loose = [], []
        for number, external in enumerate(self._externals):
            array = pinned.get(number)
            if array is None and external.is_small:
                copied.append((external, array := external.take()))
            elif array is None:
                loose.append(external)
            for slot in external.slots:
                arrays[external.rank][slot] = array
        loose_slots = {slot for external in loose for slot in external.slots}
        binder = Binder(
            self.program, self.backend, self.communicator, arrays, loose_slots, commands, watch, self._is_quiet
        )
        if self._is_part:
            births = defaultdict[int, list[Action]](list)
            for external in (x for x in loose if not x.name):
                births[external.slots[0]].append(partial(_place, external, arrays, {}))
            calls = binder.record_releasing(self.program.steps, births)
        else:
            calls = binder.record(self.program.steps)
        if commands.scratch_bytes > self._scratch_bytes:
            # Now that the need is known, all the steps can share one piece of scratch memory.
            self._scratch_bytes = commands.scratch_bytes
            del calls, binder, commands
            return self._record(pinned, watch)
        forgotten = [(arrays[external.rank], slot) for external in loose for slot in external.slots]
        forgotten += [(own, slot) for own in arrays.values() for slot in binder.loose - loose_slots]
        return _Recording(calls, arrays, pinned, copied, loose, forgotten, watch)
