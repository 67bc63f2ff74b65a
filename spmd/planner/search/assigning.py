"""Turns a search's picks into an `Assignment`. Each link is one reshard, so the program costs what the picks do."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spmd.graph.ir import Node, Var, resharded
from spmd.mesh.dist_attr import DistAttr
from spmd.planner.problem import Assignment, Problem, keeping
from spmd.planner.search.model import Model, Picks
from spmd.planner.search.network import AGAIN, FROM_KEPT, FROM_MAKER, Link, Port
from spmd.rules.ops.elementwise import copy
from spmd.rules.strategies import Call, Strategy


def assignment_of(model: Model, picks: Picks) -> Assignment:
    """`picks` are by decision. The graph gets a node for each reshard, and for each op that runs again."""
    return _Rewrite(model, picks).run()


class _Rewrite:
    def __init__(self, model: Model, picks: Picks) -> None:
        self.model, self.network, self.picks, self.graph = model, model.network, picks, model.problem.graph
        # A new variable's number follows from its port, so that it is the same whatever the picks.
        ports = np.array([len(variable.ports) for variable in model.variables])[model.classes]
        self.firsts = (len(self.graph.types) + np.cumsum([0, *ports])).tolist()
        self.types = [*self.graph.types, *self.graph.types[:1] * (self.firsts[-1] - self.firsts[0])]
        self.layered, self.originals = dict(self.graph.layered), dict[Var, Var]()
        self.nodes, self.calls, self.strategies = list[Node](), list[Call](), list[Strategy]()
        self.filled: dict[Port, Var] = {}
        # What the nodes that are added now have in common.
        self.like = Node(resharded, (), ())

    def run(self) -> Assignment:
        problem, outputs = self.model.problem, {}
        for index, choice in enumerate(problem.choices):
            node = choice.node or Node(resharded, (), ())
            # What a layer's argument is resharded to before a loop, it is in a scan over the layers.
            layers = None if choice.node or choice.reads else self.graph.layered.get(choice.writes[0])
            loops = (problem.last_scans[layers],) if layers else choice.loops
            self.like = Node(resharded, (), (), (), node.source, node.backward, loops, place=node.place)
            if not choice.writes:
                outputs[choice.name] = self._result(index, choice.reads[0])
                continue
            if choice.node:
                reads = tuple([self._at((index, operand)) for operand in range(len(choice.reads))])
                self._add(node._replace(inputs=reads), choice.call, self._strategy(index))
            for port, var in enumerate(choice.writes, len(choice.call.types)):
                self.filled[index, port] = var
                self._reduce_at_once((index, port), var)
            for decision in sorted(self.network.after.get(index, ())):
                if self.model.layout(self.picks, (decision, 0)):
                    self._at((decision, 0))
        added = {"types": tuple(self.types), "layered": self.layered, "originals": self.originals}
        graph = replace(self.graph, outputs=outputs, nodes=tuple(self.nodes), **added)  # type: ignore[arg-type]
        inputs, results = range(len(graph.inputs)), range(len(problem.choices) - len(outputs), len(problem.choices))
        strategies = [*map(self._strategy, inputs), *self.strategies, *map(self._strategy, results)]
        return Assignment(Problem(graph, problem.mesh, problem.given, self.calls), strategies)

    def _strategy(self, decision: int) -> Strategy:
        return self.model.variables[self.model.folding.classes[decision]].options[self.picks[decision]]

    def _layout(self, port: Port) -> DistAttr:
        layout = self.model.layout(self.picks, port)
        assert layout is not None
        return layout

    def _add(self, node: Node, call: Call, strategy: Strategy) -> None:
        self.nodes.append(node)
        self.calls.append(call)
        self.strategies.append(strategy)

    def _new(self, port: Port, original: Var) -> Var:
        var = self.filled[port] = self.firsts[port[0]] + port[1]
        self.types[var], self.originals[var] = self.graph.types[original], original
        if self.like.loops and (layers := self.graph.scans[self.like.loops[-1]].layers):
            self.layered[var] = layers
        return var

    def _result(self, index: int, original: Var) -> Var:
        var = self._at((index, 0))
        if index not in self.model.copied:
            return var
        node = self.like._replace(op=copy, inputs=(var,), outputs=(self._new((index, 1), original),))
        self._add(node, Call(copy, (self.types[var],)), keeping(self._layout((index, 0))))
        return node.outputs[0]

    def _reduce_at_once(self, made: Port, var: Var) -> None:
        layout, readers = self._layout(made), self.model.problem.readers[var]
        is_direct = layout.partial and len(readers) == 1 and self.network.feeds[port := readers[0]].source == made
        if is_direct and var not in self.network.carried and self._layout(port).largest_block <= layout.largest_block:
            self._at(port)

    def _at(self, port: Port) -> Var:
        """The variable that holds a port's value, which is made now if it is not yet there."""
        if port in self.filled:
            return self.filled[port]
        decision, feeds = self.network.decisions[port[0]], self.network.feeds
        if port in feeds:
            self._carry(feeds[port], port)
        elif decision.kind == AGAIN:
            choice = self.model.problem.choices[decision.choice]
            assert choice.node
            reads = tuple([self._at((port[0], operand)) for operand in range(len(choice.reads))])
            writes = tuple([self._new((port[0], n), var) for n, var in enumerate(choice.writes, len(reads))])
            node = choice.node._replace(inputs=reads, outputs=writes, backward=True, loops=self.like.loops)
            self._add(node, choice.call, self._strategy(port[0]))
        else:
            is_kept = self.model.layout(self.picks, (port[0], FROM_KEPT)) is not None
            self._carry(feeds[port[0], FROM_KEPT if is_kept else FROM_MAKER], port)
        return self.filled[port]

    def _carry(self, link: Link, port: Port) -> None:
        var, source, target = self._at(link.source), self._layout(link.source), self._layout(link.target)
        self.filled[port] = var
        if source != target:
            table = self.model.table_for(link)
            attrs = (("via", tuple(table.stops(table.index[source], table.index[target])[1:-1])),)
            node = self.like._replace(inputs=(var,), outputs=(self._new(port, link.var),), attrs=attrs)
            self._add(node, Call(resharded, (self.types[var],), attrs), Strategy((source,), (target,)))
