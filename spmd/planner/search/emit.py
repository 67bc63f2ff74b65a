"""Lowers the labels that a search has chosen. Each link is one reshard, so the plan costs what the labels do."""

from __future__ import annotations

from collections.abc import Sequence

from spmd.planner.lower import Builder, Lowering, assemble
from spmd.planner.program import Program
from spmd.planner.propagate import Solution
from spmd.planner.search.model import Labels, Model
from spmd.planner.search.network import AGAIN, FROM_KEPT, FROM_MAKER, Link, Port
from spmd.rules.strategies import Strategy


def emit(model: Model, labels: Labels) -> Program:
    """`labels` are by station."""
    return assemble(_Emitter(model, labels), model.donated)


class _Emitter(Lowering):
    def __init__(self, model: Model, labels: Labels) -> None:
        self.model, self.network, self.labels = model, model.network, labels
        strategies = [self._strategy(index) for index in range(len(model.problem.choices))]
        super().__init__(Solution(model.problem, strategies, 0.0), Builder(model.cluster))
        self.filled: dict[Port, int] = {}
        self.backward = False

    def _strategy(self, station: int) -> Strategy:
        return self.model.variables[self.model.folding.classes[station]].options[self.labels[station]]

    def run(self, inputs: Sequence[int]) -> list[int]:
        outputs = []
        for index, choice in enumerate(self.problem.choices):
            self.enter(choice.node.loops if choice.node else ())
            self.backward = bool(choice.node and choice.node.backward)
            if not choice.writes:
                slot = self._at((index, 0))
                outputs.append(self.builder.copy_of(slot) if index in self.model.copied else slot)
                continue
            writes = self._perform(index, index) if choice.node else [inputs[index]]
            for port, (var, slot) in enumerate(zip(choice.writes, writes), len(choice.call.types)):
                self.filled[index, port] = slot
                self.define(var, slot)
                self._reduce_at_once(index, var)
            for station in sorted(self.network.after.get(index, ())):
                if self.model.layout(self.labels, (station, 0)):
                    self._at((station, 0))
        return outputs

    def _reduce_at_once(self, maker: int, var: int) -> None:
        made, readers = self.made(var), self.problem.readers[var]
        if made.partial and len(readers) == 1 and self.network.feeds[port := readers[0]].source[0] == maker:
            is_smaller = self.strategies[port[0]].inputs[port[1]].largest_block <= made.largest_block
            if is_smaller and var not in self.network.carried:
                self._at(port)

    def _perform(self, station: int, index: int) -> list[int]:
        node = self.problem.choices[index].node
        assert node is not None
        reads = [self._at((station, operand)) for operand in range(len(node.inputs))]
        node = node if station == index else node._replace(backward=True)
        writes = self.apply(index, node, strategy := self._strategy(station), reads)
        if not strategy.staged:
            return writes
        # A decomposition is priced as a plan of its own, whose results own their memory.
        return [self.builder.copy_of(slot) if slot in self.builder.views or slot in reads else slot for slot in writes]

    def _at(self, port: Port) -> int:
        """The slot that holds a port's value, which is made now if it is not yet there."""
        if port in self.filled:
            return self.filled[port]
        station, feeds = self.network.stations[port[0]], self.network.feeds
        if port in feeds:
            self.filled[port] = self._carry(feeds[port])
        elif station.kind == AGAIN:
            first = len(self.problem.choices[station.choice].reads)
            writes = self._perform(port[0], station.choice)
            self.filled.update({(port[0], number): slot for number, slot in enumerate(writes, first)})
        else:
            is_kept = self.model.layout(self.labels, (port[0], FROM_KEPT)) is not None
            self.filled[port] = self._carry(feeds[port[0], FROM_KEPT if is_kept else FROM_MAKER])
        return self.filled[port]

    def _carry(self, link: Link) -> int:
        source, layout = link.source, self.model.layout(self.labels, link.target)
        assert layout is not None
        # After a loop, what it carried is found where it started.
        slot = self.own(link.var) if link.var in self.network.carried else self._at(source)
        if self.builder.slots[slot].layout == layout:
            return slot
        table = self.model.table_for(link)
        hops = table.hops(table.index[self.builder.slots[slot].layout], table.index[layout])
        return self.move(slot, hops, link.var, link.reader, backward=self.backward)
