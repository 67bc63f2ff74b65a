"""Runs programs for lazy arrays, whose arguments lie elsewhere, or have other sizes, from one run to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from spmd.graph.ir import Graph
from spmd.mesh.block import Array, Block, Range, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.reductions import accumulator
from spmd.mesh.reshard import plan_reshard
from spmd.planner.liveness import lifetimes
from spmd.planner.program import Compute, Move, Program, Step, walk
from spmd.rules.op import Attrs, Site, parameters_of
from spmd.rules.symbols import Symbolic, binder, bound, has_symbol, is_symbolic
from spmd.runtime.backend import Backend
from spmd.runtime.collectives import Blocks, Leg
from spmd.runtime.commands import IMMEDIATE, Action
from spmd.runtime.communicator import Communicator
from spmd.runtime.cpu.backend import CPU
from spmd.runtime.executor import Executor

# The steps of a run, each with its call. The results are there once all have been made.
Run = tuple[Iterable[tuple[Step | None, Action]], dict[str, dict[int, Array]]]
Sizes = Mapping[str, int]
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

        return [*recording.calls, (None, finish)], results


class Resized:
    """The shape and the layout of each slot of a program, for some sizes. Few layouts are asked for."""

    def __init__(self, program: Program, shapes: Mapping[int, Callable[[Sizes], Shape]], sizes: Sizes) -> None:
        self._slots, self.sizes = program.slots, sizes
        self._shapes = {slot: shape(sizes) for slot, shape in shapes.items()}

    def shape(self, slot: int) -> Shape:
        return self._shapes.get(slot) or self._slots[slot].layout.shape

    def __getitem__(self, slot: int) -> DistAttr:
        layout = self._slots[slot].layout
        return _resized(layout, self._shapes[slot]) if slot in self._shapes else layout

    def block(self, slot: int, rank: int) -> Block:
        layout, dims = self._slots[slot].layout, []
        if (shape := self._shapes.get(slot)) is None:
            return layout.block(rank)
        for dim, ranges, old, new in zip(layout.dims, layout.block(rank).dims, layout.shape, shape):
            if old != new and dim[0].axes:
                return self[slot].block(rank)
            dims.append(ranges if old == new else (Range(new, 0, new),))
        return Block(tuple(dims))


class Resizable:
    """A program that was lowered for one set of its graph's symbolic sizes, and runs step by step for any."""

    def __init__(self, program: Program, graph: Graph, communicator: Communicator) -> None:
        self.program, self.communicator = program, communicator
        shapes = (graph.types[slot.var or 0].shape for slot in program.slots)
        self._shapes = {slot: binder(shape) for slot, shape in enumerate(shapes) if is_symbolic(shape)}
        nodes, self._owners = {(node.place, node.op): node for node in graph.nodes}, lifetimes(program).owners
        steps = [step for step, _ in walk(program.steps)]
        last = {slot: n for n, x in enumerate(steps) for slot in x.reads} | dict.fromkeys(program.outputs.values(), -1)
        self._steps = [
            (
                step,
                self._computer(step, nodes.get((step.place, step.op), step).attrs)
                if isinstance(step, Compute)
                else partial(self._move, step),
                {slot for slot in step.reads if last[slot] == number},
            )
            for number, step in enumerate(steps)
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
            if any(is_symbolic(x.shape) for x in types) or has_symbol(node.attrs):
                for signature in node.op.signatures(
                    bound(tuple(types[: len(node.inputs)]), sizes), bound(node.attrs, sizes)
                ):
                    is_factored = any(len(dim) > 1 for dims in signature.inputs + signature.outputs for dim in dims)
                    if is_factored or signature.rule.windows or signature.rule.aligned:
                        return False
        return True

    def resized(self, sizes: Sizes) -> Resized:
        return Resized(self.program, self._shapes, sizes)

    def start(self, resized: Resized, inputs: Mapping[str, Any]) -> Run:
        values, results = dict[int, Any](), dict[str, dict[int, Array]]()
        for name, slot in self.program.inputs.items():
            given = inputs[name]
            values[slot] = given if type(given) is dict else dict.fromkeys(self.communicator.ranks, np.asarray(given))

        def calls() -> Iterator[tuple[Step, Action]]:
            for step, run, spent in self._steps:
                yield step, partial(run, resized, values)
                for slot in step.writes:
                    if slot not in values:
                        # The step has failed. The others still run, since other ranks may wait for them.
                        values[slot] = self._new(slot, resized)
                for slot in spent:
                    del values[slot]
            results.update({name: values[slot] for name, slot in self.program.outputs.items()})

        return calls(), results

    def _ranks(self, slot: int) -> list[int]:
        return [rank for rank in self.communicator.ranks if rank in self.program.slots[slot].layout.mesh]

    def _new(self, slot: int, resized: Resized) -> dict[int, Array]:
        dtype = self.program.slots[slot].dtype
        return {rank: np.empty(resized.block(slot, rank).shape, dtype) for rank in self._ranks(slot)}

    def _move(self, step: Move, resized: Resized, values: dict[int, Blocks]) -> None:
        (read,), (written,), cluster, hop = step.reads, step.writes, self.program.cluster, step.hop
        if hop.kind == "all_reduce":
            values[written] = totals = {rank: np.empty(x.shape, x.dtype) for rank, x in values[read].items()}
            for group in sorted({hop.source.mesh.group(rank, hop.axes) for rank in totals}):
                self.communicator.combine(group, values[read], totals, hop.source.reduction)
            return
        dtype, blocks = self.program.slots[read].dtype, values[read]
        for hop in (
            plan_reshard(resized[read], resized[written], dtype.itemsize, cluster).hops
            if read in self._shapes
            else [step.hop]
        ):
            sources, blocks = (
                blocks,
                {rank: np.empty(hop.target.block(rank).shape, dtype) for rank in self._ranks(written)},
            )
            self.communicator.carry_out([Leg(hop, sources, blocks)], cluster)
        values[written] = blocks

    def _computer(self, step: Compute, attrs: Attrs) -> Callable[[Resized, dict[int, Any]], None]:
        """By the reference kernel where it can, which has nothing to prepare for a new shape."""
        op, sides, ranks, bind = step.op, (step.reads, step.writes), self._ranks(step.writes[0]), binder(attrs)
        dtypes: Any = [tuple(self.program.slots[slot].dtype for slot in side) for side in sides]
        is_placed = any(x.name == "at" for x in parameters_of(op.kernel))
        is_in_place = (
            is_placed and self._owners.get(step.reads[0], -1) == self._owners.get(step.writes[0])
            if step.reads
            else False
        )
        is_exact = not op.precise or all(x == accumulator(x) for side in dtypes for x in side)

        def compute(resized: Resized, values: dict[int, Any]) -> None:
            own, found = bind(resized.sizes), list[Any]()
            for rank in ranks:
                arrays, site = [values[slot][rank] for slot in step.reads], None
                if is_placed or op.flops or not is_exact:
                    blocks: Any = [tuple([resized.block(slot, rank) for slot in side]) for side in sides]
                    site = Site(*blocks, *dtypes)
                if site and (is_in_place or op.flops):
                    made: Any = (
                        arrays[:1]
                        if is_in_place
                        else [np.empty(x.shape, dtype) for x, dtype in zip(site.outputs, dtypes[1])]
                    )
                    CPU.writer(op, own, site)(IMMEDIATE, *arrays, *made)
                elif site and not is_exact:
                    made = op.run(arrays, own, site)
                else:
                    made = op.kernel(*arrays, **dict(own), **{"at": site} if is_placed else {})
                    made = made if isinstance(made, tuple) else [made]
                # What is no view must own its memory, since a later step may write there.
                found.append(
                    [
                        np.asarray(x) if op.view else np.require(x, dtype, ("C", "W", "O"))
                        for x, dtype in zip(made, dtypes[1])
                    ]
                    if not is_in_place
                    else made
                )
            for slot, blocks in zip(step.writes, zip(*found) if found else [()] * len(step.writes)):
                values[slot] = dict(zip(ranks, blocks))

        return compute


@lru_cache(maxsize=1 << 10)
def _resized(layout: DistAttr, shape: Shape) -> DistAttr:
    """The dims that change must have one factor."""
    dims = (
        dim if old == new else (dim[0]._replace(size=new),) for dim, old, new in zip(layout.dims, layout.shape, shape)
    )
    return DistAttr(layout.mesh, tuple(dims), layout.partial, layout.reduction)
