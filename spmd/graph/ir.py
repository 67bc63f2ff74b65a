"""A traced program: ops in order, on numbered variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from spmd.errors import Error, Source
from spmd.mesh.block import Array
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.draw import example
from spmd.rules.op import Attrs, Op, moves, op
from spmd.rules.recorder import RECORDER
from spmd.rules.strategies import Call
from spmd.rules.symbols import Guard, bound
from spmd.rules.value import TensorType

Var = int


class Node(NamedTuple):
    """`loops` numbers the repeated regions that the node is in, outermost first.

    `rewrite` is the pattern that it comes from, and the variable that this replaced. `place` grows along the
    forward pass, and a backward node has that of the node which it serves. The results of a `dropped` node are
    computed again for the backward pass.
    """

    op: Op
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    attrs: Attrs = ()
    source: Source | None = None
    backward: bool = False
    loops: tuple[int, ...] = ()
    rewrite: tuple[str, Var] | None = None
    place: int = 0
    dropped: bool = False


class Carry(NamedTuple):
    """A value that a loop hands from round to round: before it, in a round, after a round, after it."""

    start: Var
    current: Var
    next: Var
    final: Var


class Loop(NamedTuple):
    rounds: int
    carries: tuple[Carry, ...]


@dataclass(frozen=True)
class Graph:
    types: tuple[TensorType, ...]
    inputs: Mapping[str, Var]
    outputs: Mapping[str, Var]
    nodes: tuple[Node, ...]
    loops: tuple[Loop, ...] = ()
    labels: Mapping[Var, str] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()
    # A value made in the shape of another, as by `zeros_like`, takes that one's layout unless its readers object.
    likes: Mapping[Var, Var] = field(default_factory=dict)

    def call(self, node: Node) -> Call:
        return Call(node.op, tuple(self.types[var] for var in node.inputs), node.attrs)

    def rounds(self, node: Node) -> int:
        """How often the node runs."""
        return math.prod(self.loops[loop].rounds for loop in node.loops)

    def with_sizes(self, sizes: Mapping[str, int]) -> Graph:
        """This graph with numbers in place of its symbols."""
        nodes = tuple(node._replace(attrs=bound(node.attrs, sizes)) for node in self.nodes)
        return replace(self, types=bound(self.types, sizes), nodes=nodes, loops=bound(self.loops, sizes), guards=())

    def without(self, is_identity: Callable[[Node], bool]) -> Graph:
        """This graph without the identities that `is_identity` picks, and without what no result needs."""
        carried = {var for loop in self.loops for carry in loop.carries for var in carry}
        same: dict[Var, Var] = {}
        nodes = []
        for node in self.nodes:
            inputs = tuple(same.get(var, var) for var in node.inputs)
            if is_identity(node) and node.outputs[0] not in carried:
                same[node.outputs[0]] = inputs[0]
            else:
                nodes.append(node._replace(inputs=inputs))
        outputs = {name: same.get(var, var) for name, var in self.outputs.items()}
        labels = {same.get(var, var): label for var, label in self.labels.items()}
        likes = {same.get(var, var): same.get(model, model) for var, model in self.likes.items()}
        kept = ancestors(nodes, outputs.values(), self.loops)
        live = {var for node in kept for var in node.outputs}
        loops = tuple(Loop(x.rounds, tuple(c for c in x.carries if c.next in live)) for x in self.loops)
        return replace(self, outputs=outputs, nodes=kept, labels=labels, loops=loops, likes=likes)


def ancestors(nodes: Sequence[Node], wanted: Iterable[Var], loops: Sequence[Loop] = ()) -> tuple[Node, ...]:
    """The nodes that the wanted variables depend on, in order."""
    makers = {var: index for index, node in enumerate(nodes) for var in node.outputs}
    also = {c.current: (c.next,) for loop in loops for c in loop.carries}
    also |= {c.next: (c.current,) for loop in loops for c in loop.carries}
    pending, kept = list(wanted), set()
    while pending:
        if (index := makers.get(var := pending.pop())) is not None and index not in kept:
            kept.add(index)
            pending += nodes[index].inputs + also.get(var, ())
    return tuple(nodes[index] for index in sorted(kept))


def evaluate(graph: Graph, inputs: Mapping[str, Array], keep: bool = False) -> dict[Var, Array]:
    """The single-process run of the plain kernels. It holds the results, and with `keep` all the rest."""
    values = {var: inputs[name] for name, var in graph.inputs.items()}
    nodes, wanted = graph.nodes, set(graph.outputs.values())
    last_use = {var: index for index, node in enumerate(nodes) for var in node.inputs}
    looped = {var for node in nodes if node.loops for var in node.inputs}

    def run(index: int, depth: int) -> int:
        """Runs the nodes of the loop that starts at `index`, once. Returns the index after them."""
        within = nodes[index].loops[:depth]
        while index < len(nodes) and (node := nodes[index]).loops[:depth] == within:
            if len(node.loops) > depth:
                loop, first = graph.loops[node.loops[depth]], index
                for _ in range(loop.rounds):
                    index = run(first, depth + 1)
                    values.update({carry.start: values[carry.next] for carry in loop.carries})
                continue
            try:
                values.update(zip(node.outputs, node.op.evaluate([values[v] for v in node.inputs], node.attrs)))
            except Error as error:
                error.source = node.source or error.source
                raise
            for var in () if keep else {*node.inputs} - wanted - looped:
                if last_use[var] == index:
                    del values[var]
            index += 1
        return index

    token = RECORDER.set(None)
    try:
        if nodes:
            run(0, 0)
    finally:
        RECORDER.reset(token)
    return values


# How results are named, the new values of arguments that were written to, and inputs that are no arguments.
RESULT, WRITTEN, OUTSIDE = "out", "written:", "outside:"


class Mark(NamedTuple):
    """A layout, or a name that `layouts` may give one for. It holds for the value's gradient too.

    A `weight` is a parameter as ops use it. It stays in its layout while activations come to it, it is
    made again for the backward pass instead of being kept, and its gradient is left free.
    """

    layout: Any = None
    mesh: ProcessMesh | None = None
    name: str = ""
    weight: bool = False


@op("... -> ...", linear=moves("x"), view=True, example=lambda d: example(d.floats(d.shape()), mark=Mark()))
def marked(x: Array, *, mark: Mark) -> Array:
    return x


marked.gradient(lambda dy, x, *, mark: dy if mark.weight else marked(dy, mark=mark))


def mark_of(node: Node) -> Mark | None:
    return dict(node.attrs)["mark"] if node.op is marked else None
