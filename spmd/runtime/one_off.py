"""Runs programs for lazy arrays, whose arguments lie elsewhere, or have other sizes, from one run to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from spmd.graph.ir import Graph
from spmd.mesh.block import Array, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.reshard import plan_reshard
from spmd.planner.liveness import lifetimes
from spmd.planner.program import Compute, Move, Program, Step
from spmd.rules.op import Site
from spmd.rules.symbols import Symbolic, bound, is_symbolic
from spmd.runtime.backend import Backend
from spmd.runtime.collectives import Blocks, Leg
from spmd.runtime.commands import IMMEDIATE, Action
from spmd.runtime.communicator import Communicator
from spmd.runtime.executor import Executor

# The steps of a run, each with its call. The results are there once all have been made.
Run = tuple[Iterator[tuple[Step, Action]] | Sequence[tuple[Step, Action]], dict[str, dict[int, Array]]]
MOST_RECORDINGS, MOST_SCRATCH = 32, 1 << 20
_PLACE = itemgetter("data", "strides")


class _Address:
    """An array's memory, which it does not keep alive."""

    def __init__(self, x: Array) -> None:
        self.__array_interface__ = x.__array_interface__


class ByAddress(Executor):
    """Keeps the calls that it has bound for each set of addresses, and none of the memory there."""

    def __init__(self, program: Program, backend: Backend, communicator: Communicator) -> None:
        super().__init__(program, backend, communicator, keeps=False)
        self._large = {number: x for number, x in enumerate(self._externals) if not x.is_small}
        self._recordings: dict[object, Any] = {}
        self._is_quiet = False

    def start(self, inputs: Mapping[str, Any]) -> Run:
        """A small argument may be one number for all ranks."""
        large = [inputs[x.name][x.rank] if x.name else x.take() for x in self._large.values()]
        key = tuple([_PLACE(x.__array_interface__) for x in large])
        if (recording := self._recordings.get(key)) is None:
            views = (np.asarray(_Address(x)).view(x.dtype) for x in large)
            recording = self._record(dict(zip(self._large, views)), None)
            self._recordings = {} if len(self._recordings) >= MOST_RECORDINGS else self._recordings
            self._recordings |= {key: recording} if self._scratch_bytes <= MOST_SCRATCH else {}
        results: dict[str, dict[int, Array]] = {name: {} for name in self.program.outputs}
        for (rank, _, _, name, _, _), own in recording.copied:
            if name:
                own[()] = given[rank] if type(given := inputs[name]) is dict else given

        def finish() -> None:
            for external, array in zip(self._large.values(), large):
                if external.result:
                    results[external.result][external.rank] = array
            for (rank, _, _, _, result, _), own in recording.copied:
                if result:
                    results[result][rank] = own.copy()
            for arrays, slot in recording.forgotten:
                arrays[slot] = None

        return [*recording.calls, (self.program.steps[:1], finish)], results


class Resizable:
    """A program that was lowered for one set of its graph's symbolic sizes, and runs step by step for any."""

    def __init__(self, program: Program, graph: Graph, backend: Backend, communicator: Communicator) -> None:
        self.program, self.backend, self.communicator = program, backend, communicator
        self._shapes = [graph.types[slot.var].shape for slot in program.slots if slot.var is not None]
        self._symbolic = [slot for slot, shape in enumerate(self._shapes) if is_symbolic(shape)]
        nodes = {(node.place, node.op): node for node in graph.nodes}
        self._steps: list[Any] = [*program.steps]
        self._attrs = [nodes.get((x.place, x.op), x).attrs if isinstance(x, Compute) else () for x in self._steps]
        self._owners, last = lifetimes(program).owners, {slot: n for n, x in enumerate(self._steps) for slot in x.reads}
        self._spent = [
            {x for x in step.reads if last[x] == n} - {*program.outputs.values()} for n, step in enumerate(self._steps)
        ]

    @staticmethod
    def serves(program: Program, graph: Graph, sizes: Mapping[str, int]) -> bool:
        """Whether its layouts and strategies, which were chosen for these sizes, hold for any."""
        if any(slot.var is None for slot in program.slots):
            return False
        for slot in program.slots:
            for size, dim in zip(graph.types[slot.var or 0].shape, slot.layout.dims):
                if isinstance(size, Symbolic) and (len(dim) > 1 or dim[0].spans):
                    return False
        for node in graph.nodes:
            types = [graph.types[var] for var in node.inputs + node.outputs]
            if any(is_symbolic(x.shape) for x in types) or repr(node.attrs) != repr(bound(node.attrs, sizes)):
                for signature in node.op.signatures(
                    bound(tuple(types[: len(node.inputs)]), sizes), bound(node.attrs, sizes)
                ):
                    is_factored = any(len(dim) > 1 for dims in signature.inputs + signature.outputs for dim in dims)
                    if is_factored or signature.rule.windows or signature.rule.aligned:
                        return False
        return True

    def layouts(self, sizes: Mapping[str, int]) -> list[DistAttr]:
        """Of each slot."""
        found = [slot.layout for slot in self.program.slots]
        for slot in self._symbolic:
            shape = tuple([size if type(size) is int else size.value(sizes) for size in self._shapes[slot]])  # type: ignore[attr-defined]
            found[slot] = resized(found[slot], shape)
        return found

    def start(self, inputs: Mapping[str, Any], sizes: Mapping[str, int], layouts: Sequence[DistAttr]) -> Run:
        program, values, results = self.program, dict[int, Any](), dict[str, dict[int, Array]]()
        for name, slot in program.inputs.items():
            given = inputs[name]
            values[slot] = given if type(given) is dict else dict.fromkeys(self.communicator.ranks, np.asarray(given))

        def calls() -> Iterator[tuple[Step, Action]]:
            for step, attrs, spent in zip(self._steps, self._attrs, self._spent):
                if isinstance(step, Move):
                    yield step, partial(self._move, step, layouts, values)
                else:
                    yield from self._compute(step, bound(attrs, sizes), layouts, values)
                for slot in spent:
                    del values[slot]
            results.update({name: values[slot] for name, slot in program.outputs.items()})

        return calls(), results

    def _new(self, slot: int, layout: DistAttr) -> dict[int, Array]:
        dtype, ranks = self.program.slots[slot].dtype, self.communicator.ranks
        return {rank: np.empty(layout.block(rank).shape, dtype) for rank in ranks if rank in layout.mesh}

    def _move(self, step: Move, layouts: Sequence[DistAttr], values: dict[int, Blocks]) -> None:
        (read,), (written,), cluster = step.reads, step.writes, self.program.cluster
        # An all-reduce takes its sizes from the blocks.
        is_same = step.hop.kind == "all_reduce" or read not in self._symbolic
        itemsize, blocks = self.program.slots[read].itemsize, values[read]
        for hop in [step.hop] if is_same else plan_reshard(layouts[read], layouts[written], itemsize, cluster).hops:
            sources, blocks = blocks, self._new(written, layouts[written] if is_same else hop.target)
            self.communicator.carry_out([Leg(hop, sources, blocks)], cluster)
        values[written] = blocks

    def _compute(self, step: Compute, attrs: Any, layouts: Sequence[DistAttr], values: dict[int, Any]) -> Iterator[Any]:
        owners, operands, sides = self._owners, [values[slot] for slot in step.reads], (step.reads, step.writes)
        for slot in step.writes:
            dying = (x for x in step.reads if owners.get(x, -1) == owners.get(slot) and layouts[x] == layouts[slot])
            values[slot] = {} if step.is_view else next(map(values.get, dying), None) or self._new(slot, layouts[slot])
        dtypes = [tuple([self.program.slots[slot].dtype for slot in side]) for side in sides]
        for rank in (rank for rank in self.communicator.ranks if rank in layouts[step.writes[0]].mesh):
            blocks = [tuple([layouts[slot].block(rank) for slot in side]) for side in sides]
            site, arrays = Site(*blocks, *dtypes), [x[rank] for x in operands]  # type: ignore[call-arg, arg-type]
            if step.is_view:
                for slot, view in zip(step.writes, self.backend.viewer(step.op, attrs, site)(*arrays)):
                    values[slot][rank] = view
            else:
                outs = [values[slot][rank] for slot in step.writes]
                yield step, partial(self.backend.writer(step.op, attrs, site), IMMEDIATE, *arrays, *outs)


@lru_cache(maxsize=1 << 10)
def resized(layout: DistAttr, shape: Shape) -> DistAttr:
    """The dims that change must have one factor."""
    dims = (
        dim if old == new else (dim[0]._replace(size=new),) for dim, old, new in zip(layout.dims, layout.shape, shape)
    )
    return DistAttr(layout.mesh, tuple(dims), layout.partial, layout.reduction)
