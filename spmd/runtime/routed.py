"""Runs the steps that touch routed tensors, on the chosen rows alone. How many there are is known only in a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.block import Array, Block, Shape
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.hops import Hop
from spmd.mesh.pieces import Comb, Selection, shared_pieces, view
from spmd.mesh.reductions import DType, accumulator
from spmd.mesh.reshard import plan_reshard
from spmd.mesh.routes import Route, routes
from spmd.planner.program import Compute, Move, Program
from spmd.rules.op import Site
from spmd.rules.ops.experts import combine, dispatch
from spmd.rules.signature import Dims, factors_in
from spmd.runtime.backend import Backend
from spmd.runtime.collectives import Leg, Message
from spmd.runtime.commands import IMMEDIATE
from spmd.runtime.communicator import Communicator


class Rows(NamedTuple):
    """A block of a routed tensor. `chosen` is `[tokens, experts]`, on the host. `values` are sorted by expert."""

    chosen: Array
    values: Any

    @property
    def places(self) -> tuple[Array, Array]:
        """The token and the expert of each row."""
        experts, tokens = np.nonzero(self.chosen.T)
        return tokens, experts

    def by_expert(self) -> list[slice]:
        counts = self.chosen.sum(0).tolist()
        return [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts).tolist())]

    def numbers(self, selection: Selection) -> Array:
        """Of the rows in this part of the block, token by token."""
        numbers = np.full(self.chosen.shape, -1)
        numbers[self.places] = np.arange(self.values.shape[0])
        return (found := view(numbers, selection[:2]).ravel())[found >= 0]


class RoutedSteps:
    """What has no form on rows, such as a partial maximum, runs on the tensor written out, with zeros filled in."""

    def __init__(self, program: Program, backend: Backend, communicator: Communicator) -> None:
        self.program, self.backend, self.communicator = program, backend.for_any_shape, communicator

    def _zeros(self, shape: Shape, dtype: DType) -> Any:
        (zeros := self.backend.empty(shape, dtype)).fill(dtype.type(0))
        return zeros

    def written_out(self, x: Any) -> Any:
        if not isinstance(x, Rows):
            return x
        whole = self._zeros((*x.chosen.shape, *x.values.shape[1:]), x.values.dtype)
        whole[x.places] = x.values
        return whole

    def compute(self, step: Compute, site: Site, arrays: list[Any]) -> None:
        """`arrays` are one rank's, by slot. A result that is not routed has its memory already, unless it is a view."""
        operands, slots = [arrays[slot] for slot in step.reads], self.program.slots
        if step.op is dispatch:
            places = (rows := Rows(np.array(self.backend.on_host(operands[1])), None)).places
            arrays[step.writes[0]] = rows._replace(
                values=(x := self.written_out(operands[0]))[places[: len(x.shape) - 1]]
            )
        elif step.op is combine and dict(step.attrs)["summed"]:
            self._sum_by_token(operands[0], arrays[step.writes[0]])
        elif not self._on_rows(step, site, arrays):
            chosen = next(x.chosen for x in operands if isinstance(x, Rows))
            results = self._run(step, site, [*map(self.written_out, operands)])
            for slot, x in zip(step.writes, results):
                if slots[slot].is_routed or step.is_view:
                    arrays[slot] = _chosen_rows(x, chosen) if slots[slot].is_routed else x
                else:
                    arrays[slot][...] = x

    def _sum_by_token(self, rows: Rows, out: Any) -> None:
        total, tokens = self._zeros(out.shape, accumulator(out.dtype)), rows.places[0]
        for own in rows.by_expert():
            total[tokens[own]] = total[tokens[own]] + rows.values[own].astype(total.dtype)
        out[...] = total

    def _run(self, step: Compute, site: Site, operands: Sequence[Any]) -> Sequence[Any]:
        if step.is_view:
            return self.backend.viewer(step.op, step.attrs, site)(*operands)
        results = [self.backend.empty(block.shape, dtype) for block, dtype in zip(site.outputs, site.output_dtypes)]
        self.backend.writer(step.op, step.attrs, site)(IMMEDIATE, *operands, *results)
        return results

    def _on_rows(self, step: Compute, site: Site, arrays: list[Any]) -> bool:
        """Runs the op as if there were one expert: once, or for each expert if they have operands of their own."""
        slots, count = [self.program.slots[slot] for slot in step.reads + step.writes], len(step.reads)
        signature = step.op.signatures(tuple(slot.type for slot in slots[:count]), step.attrs)[0]
        tensors, routed = signature.inputs + signature.outputs, [n for n in range(count) if slots[n].is_routed]
        (token, expert, *_), first = tensors[routed[0]], arrays[step.reads[routed[0]]]
        others = [dims for dims, slot in zip(tensors, slots) if not slot.is_routed]
        own = [expert in dims for dims, slot in zip(tensors[count:], slots[count:]) if not slot.is_routed]
        is_grouped = any(expert in dims for dims in others)
        if not (
            token
            and expert
            and all(tensors[n][:2] == (token, expert) for n in routed)
            and all(np.array_equal(arrays[step.reads[n]].chosen, first.chosen) for n in routed[1:])
            and all(_is_apart(dims, token, expert) for dims in others)
            and (not own or (signature.rule.reduction == "sum" and signature.reduced.issuperset(token)))
            and (all(own) or not is_grouped)
        ):
            return False
        total = first.values.shape[0]
        for slot, kind, block in zip(step.writes, slots[count:], site.outputs):
            if kind.is_routed:
                arrays[slot] = Rows(first.chosen, self.backend.empty((total, *block.shape[2:]), kind.dtype))
        for number, rows in enumerate(first.by_expert() if is_grouped else [slice(0, total)]):
            parts, blocks = [], []
            for slot, dims, block in zip(step.reads + step.writes, tensors, site.inputs + site.outputs):
                if isinstance(x := arrays[slot], Rows):
                    x = x.values[rows, None]
                    block = Block((*Block.whole(x.shape[:2]).dims, *block.dims[2:]))
                elif expert in dims:
                    x = x[(*[slice(None)] * (at := dims.index(expert)), slice(number, number + 1))]
                    block = Block((*block.dims[:at], *Block.whole((1,)).dims, *block.dims[at + 1 :]))
                parts.append(x)
                blocks.append(block)
            local = replace(site, inputs=tuple(blocks[:count]), outputs=tuple(blocks[count:]))
            for place, result in zip(parts[count:], self._run(step, local, parts[:count])):
                place[...] = result
        return True

    def move(self, step: Move, sources: Mapping[int, Rows], ranks: Sequence[int]) -> dict[int, Rows]:
        """The ranks first learn which rows are chosen in their new blocks, and so how many each other rank sends."""
        hop, dtype = step.hop, self.program.slots[step.reads[0]].dtype
        chosen = self._moved_choices(hop, sources)
        if hop.kind == "to_partial" or hop.source.reduction != "sum":
            wholes = self._carried(hop, {rank: self.written_out(x) for rank, x in sources.items()}, dtype)
            return {rank: _chosen_rows(x, chosen[rank]) for rank, x in wholes.items()}
        wide = accumulator(dtype) if hop.source.partial != hop.target.partial else dtype
        targets = {
            rank: Rows(own, self._zeros((int(own.sum()), *hop.target.block(rank).shape[2:]), wide))
            for rank, own in chosen.items()
        }
        sends, receives, arrivals = list[Message](), list[Message](), []
        for sender, receiver, piece in self._routes(hop, ranks):
            if sender in sources and len(numbers := sources[sender].numbers(piece.source)):
                sent = _features(sources[sender].values[numbers], piece.source)
                sends += [Message(sender, receiver, sent)] * (sender != receiver)
            if receiver in targets and len(numbers := targets[receiver].numbers(piece.target)):
                values = targets[receiver].values
                arrivals.append((values, numbers, rows := self._zeros((len(numbers), *values.shape[1:]), dtype)))
                if sender == receiver:
                    _features(rows, piece.target)[...] = sent
                else:
                    receives.append(Message(sender, receiver, _features(rows, piece.target)))
        if sends or receives:
            self.communicator.exchange(sends, receives)
        for values, numbers, rows in arrivals:
            values[numbers] = values[numbers] + rows.astype(wide, copy=False)
        return {rank: x._replace(values=x.values.astype(dtype, copy=False)) for rank, x in targets.items()}

    def _routes(self, hop: Hop, ranks: Sequence[int]) -> Iterator[Route]:
        """In a reduction, each rank gets a part from all in its group."""
        if not hop.is_local and hop.source.partial == hop.target.partial:
            yield from routes(hop, ranks, self.program.cluster)
            return
        for group in sorted({hop.source.mesh.group(rank, hop.axes) for rank in ranks}):
            for sender, receiver in ((a, b) for b in group for a in group if a in ranks or b in ranks):
                pieces = shared_pieces(hop.source.block(sender), hop.target.block(receiver))
                yield from (Route(sender, receiver, piece) for piece in pieces)

    def _moved_choices(self, hop: Hop, sources: Mapping[int, Rows]) -> dict[int, Array]:
        ends = (DistAttr(x.mesh, x.dims[:2]) for x in (hop.source, hop.target))
        chosen = {rank: x.chosen for rank, x in sources.items()}
        for leg in plan_reshard(next(ends), next(ends), 1, self.program.cluster).hops:
            given = {rank: self.backend.from_host(x.view(np.uint8)) for rank, x in chosen.items()}
            moved = self._carried(leg, given, np.dtype(np.uint8))
            chosen = {rank: self.backend.on_host(x).view(bool) for rank, x in moved.items()}
        return chosen

    def _carried(self, hop: Hop, sources: Mapping[int, Any], dtype: DType) -> dict[int, Any]:
        here = (rank for rank in self.communicator.ranks if rank in hop.target.mesh)
        targets = {rank: self.backend.empty(hop.target.block(rank).shape, dtype) for rank in here}
        self.communicator.carry_out([Leg(hop, sources, targets)], self.program.cluster)
        return targets


def _is_apart(dims: Dims, token: tuple[str, ...], expert: tuple[str, ...]) -> bool:
    """Whether a tensor has no tokens, and its experts, if any, in a dim of their own."""
    return {*token, *expert}.isdisjoint(factors_in(tuple(dim for dim in dims if dim != expert)))


def _chosen_rows(whole: Any, chosen: Array) -> Rows:
    return Rows(chosen, whole[Rows(chosen, None).places])


def _features(rows: Any, selection: Selection) -> Any:
    return view(rows, (Comb(0, rows.shape[0]), *selection[2:]))
