"""A program: ops in order on numbered variables, the scans that they lie in, and the marks that take layouts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from spmd.errors import Error, Source
from spmd.mesh.block import Array
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.draw import example
from spmd.rules.op import Attrs, Op, moves, op
from spmd.rules.ops.elementwise import copy
from spmd.rules.recorder import RECORDER
from spmd.rules.strategies import Call
from spmd.rules.symbols import Guard, bound
from spmd.rules.value import TensorType

Var = int
# How results are named, the new values of arguments that were written to, and inputs that are no arguments.
RESULT, WRITTEN, OUTSIDE = "out", "written:", "outside:"


class Node(NamedTuple):
    """`loops` numbers the scans that the node is in, outermost first.

    `rewrite` is the pattern that it comes from, and the variable that this replaced. `place` grows along the
    forward pass, and a backward node has that of the node which it serves. `dropped` counts the calls of
    `recompute` around it: its results are then computed again for the backward pass.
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
    dropped: int = 0


class Carry(NamedTuple):
    """A value that a scan hands from round to round: before it, in a round, after a round, after it."""

    start: Var
    current: Var
    next: Var
    final: Var


class Layers(NamedTuple):
    """Rounds that each have arrays of their own. One variable stands for them all, and has `.0-79.` in its name."""

    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.start}-{self.stop - 1}" if self.rounds > 1 else str(self.start)

    @property
    def rounds(self) -> int:
        return self.stop - self.start

    def each(self) -> list[Layers]:
        return [Layers(layer, layer + 1) for layer in range(self.start, self.stop)]

    def renamed(self, name: str, part: Layers) -> str:
        return name.replace(f".{self}.", f".{part}.", 1)


def first_layer(name: str) -> str:
    """For one array that is named after some layers, as a group's beta powers are after its first member."""
    return re.sub(r"\.(\d+)-\d+\.", r".\1.", name)


class Scan(NamedTuple):
    """A region that runs `rounds` times, the last first if `reverse`. Its first carry is the round's number.

    A scan over `layers` has no such number, and is written out before it runs. What a round makes can be read in
    that round of any later scan over the same layers. An op's random `key` grows by `key_stride` with each layer.
    """

    rounds: int
    carries: tuple[Carry, ...] = ()
    reverse: bool = False
    layers: Layers | None = None
    key_stride: int = 0


@dataclass(frozen=True)
class Graph:
    types: tuple[TensorType, ...]
    inputs: Mapping[str, Var]
    outputs: Mapping[str, Var]
    nodes: tuple[Node, ...]
    scans: tuple[Scan, ...] = ()
    labels: Mapping[Var, str] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()
    # A value made in the shape of another, as by `zeros_like`, takes that one's layout unless its readers object.
    likes: Mapping[Var, Var] = field(default_factory=dict)
    # The variables that stand for one array in each of some layers.
    layered: Mapping[Var, Layers] = field(default_factory=dict)
    # For a variable that planning added, to reshard or to recompute a value, the one that was traced.
    originals: Mapping[Var, Var] = field(default_factory=dict)
    # For a gradient, or a term of one, the variable that it is the gradient of. Only names depend on it.
    gradients: Mapping[Var, Var] = field(default_factory=dict)
    # Those that were found before its layers were written out.
    names: Mapping[Var, str] = field(default_factory=dict)

    def call(self, node: Node) -> Call:
        return Call(node.op, tuple(self.types[var] for var in node.inputs), node.attrs)

    @property
    def carried(self) -> set[Var]:
        return {var for scan in self.scans for carry in scan.carries for var in carry}

    def with_sizes(self, sizes: Mapping[str, int]) -> Graph:
        """This graph with numbers in place of its symbols."""
        nodes = tuple(node._replace(attrs=bound(node.attrs, sizes)) for node in self.nodes)
        return replace(self, types=bound(self.types, sizes), nodes=nodes, scans=bound(self.scans, sizes), guards=())

    def without(self, is_identity: Callable[[Node], bool]) -> Graph:
        """This graph without the identities that `is_identity` picks, and without what no result needs."""
        carried, same, nodes = self.carried, dict[Var, Var](), []
        for node in self.nodes:
            inputs = tuple(same.get(var, var) for var in node.inputs)
            if is_identity(node) and node.outputs[0] not in carried:
                same[node.outputs[0]] = inputs[0]
            else:
                nodes.append(node._replace(inputs=inputs))
        outputs = {name: same.get(var, var) for name, var in self.outputs.items()}
        labels = {same.get(var, var): label for var, label in self.labels.items()}
        likes = {same.get(var, var): same.get(model, model) for var, model in self.likes.items()}
        gradients = {same.get(var, var): same.get(of, of) for var, of in reversed([*self.gradients.items()])}
        kept = ancestors(nodes, outputs.values(), self.scans)
        live = {var for node in kept for var in node.outputs}
        scans = tuple(x._replace(carries=tuple(c for c in x.carries if c.next in live)) for x in self.scans)
        return replace(self, outputs=outputs, nodes=kept, labels=labels, scans=scans, likes=likes, gradients=gradients)


def ancestors(nodes: Sequence[Node], wanted: Iterable[Var], scans: Sequence[Scan] = ()) -> tuple[Node, ...]:
    """The nodes that the wanted variables depend on, in order."""
    makers = {var: index for index, node in enumerate(nodes) for var in node.outputs}
    also = {c.current: (c.next,) for scan in scans for c in scan.carries}
    also |= {c.next: (c.current,) for scan in scans for c in scan.carries}
    pending, kept = list(wanted), set()
    while pending:
        if (index := makers.get(var := pending.pop())) is not None and index not in kept:
            kept.add(index)
            pending += nodes[index].inputs + also.get(var, ())
    return tuple(nodes[index] for index in sorted(kept))


def evaluate(graph: Graph, inputs: Mapping[str, Array], keep: bool = False) -> dict[Var, Array]:
    """The single-process run of the reference kernels. It holds the results, and with `keep` all the rest."""
    values = {var: inputs[name] for name, var in graph.inputs.items()}
    nodes, wanted, carries = graph.nodes, {*graph.outputs.values()}, [c for x in graph.scans for c in x.carries]
    last_use = {var: index for index, node in enumerate(nodes) for var in node.inputs}
    looped = {var for node in nodes if node.loops for var in node.inputs}
    # A stack of rows is updated where it lies, since a copy in each round would take quadratic time.
    stacks = {c.current for c in carries} - {node.inputs[0] for node in nodes if node.op.view}
    updated = {x.outputs[0] for i, x in enumerate(nodes) if x.op.in_place and x.inputs[0] in stacks
               and last_use[x.inputs[0]] == i}  # fmt: skip
    nexts = {c.next for c in carries}

    def run(index: int, depth: int) -> int:
        """Runs the nodes of the scan that starts at `index`, once. Returns the index after them."""
        within = nodes[index].loops[:depth]
        while index < len(nodes) and (node := nodes[index]).loops[:depth] == within:
            if len(node.loops) > depth:
                scan, first = graph.scans[node.loops[depth]], index
                for _ in range(scan.rounds):
                    index = run(first, depth + 1)
                    values.update({carry.start: values[carry.next] for carry in scan.carries})
                continue
            operands, (result, *_) = [values[var] for var in node.inputs], node.outputs
            try:
                if node.op.in_place and result in updated:
                    values[result] = node.op.in_place(*operands)
                elif result in nexts and node.inputs[0] in updated and node.op is copy:
                    values[result] = operands[0]
                else:
                    values.update(zip(node.outputs, node.op.evaluate(operands, node.attrs)))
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


@op("... -> ...", linear=moves("x"), view=True)
def resharded(x: Array, *, via: tuple[DistAttr, ...] = ()) -> Array:
    """A value in a layout of its own, which it reaches through those of `via`. Only that move is left in a program."""
    return x


resharded.gradient(lambda dy, x: dy)
