"""Makes a graph op by op. A frontend adds the values that its functions compute with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from spmd.errors import Error, Source, user_line
from spmd.graph.ir import Graph, Layers, Node, Scan, Var, ancestors, evaluate
from spmd.graph.patterns import Pattern
from spmd.rules.op import Op, freeze
from spmd.rules.ops.elementwise import identity
from spmd.rules.recorder import RECORDER, Tensor
from spmd.rules.symbols import GUARDS, Guard, has_symbol
from spmd.rules.value import TensorType

MAX_NODES = 1_000_000


class Builder(ABC):
    def __init__(self, patterns: Sequence[Pattern] = ()) -> None:
        self.patterns = patterns
        self.types: list[TensorType] = []
        self.nodes: list[Node] = []
        self.inputs: dict[str, Var] = {}
        self.labels: dict[Var, str] = {}
        self.gradients: dict[Var, Var] = {}
        self.likes: dict[Var, Var] = {}
        self.guards: list[Guard] = []
        self.constants: set[Var] = set()
        self.scans: list[Scan] = []
        # The scans that are open now, and those that were open when each variable was made, but for those over layers.
        self.loops: tuple[int, ...] = ()
        self.scopes: list[tuple[int, ...]] = []
        # While a gradient is recorded, the forward node that it belongs to.
        self.differentiating: Node | None = None
        self.dropping = 0
        self.layered: dict[Var, Layers] = {}

    @abstractmethod
    def value(self, var: Var) -> Tensor:
        """A handle whose `variable` this is, and which NumPy's functions record on."""

    @abstractmethod
    def lift(self, operand: Any) -> Tensor:
        """Any array or number as such a handle."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        tokens = RECORDER.set(self), GUARDS.set(self.guards)  # type: ignore[arg-type]
        try:
            yield
        finally:
            RECORDER.reset(tokens[0])
            GUARDS.reset(tokens[1])

    def new(self, kind: TensorType, layers: Layers | None = None) -> Tensor:
        if layers:
            self.layered[len(self.types)] = layers
        self.types.append(kind)
        self.scopes.append(() if layers else self.loops)
        return self.value(len(self.types) - 1)

    def can_see(self, var: Var) -> bool:
        return self.scopes[var] == self.loops[: len(self.scopes[var])]

    def is_made_each_round(self, var: Var) -> bool:
        """Of the innermost scan that is open, if there is one."""
        is_over_layers = self.loops and self.scans[self.loops[-1]].layers
        return var in self.layered if is_over_layers else self.scopes[var] == self.loops

    def record(self, op: Op, inputs: tuple[Var, ...], attrs: Mapping[str, Any]) -> tuple[Tensor, ...]:
        if len(self.nodes) >= MAX_NODES:
            raise Error(f"The function has more than {MAX_NODES} ops. Replace Python loops with array operations.")
        frozen = freeze(attrs)
        loops = self._around(inputs)
        kinds = op.result_types(tuple([self.types[var] for var in inputs]), frozen)
        results = tuple([self.new(kind, self.scans[loops[-1]].layers if loops else None) for kind in kinds])
        outputs, forward = tuple(result.variable for result in results), self.differentiating
        source: Source | None = forward.source if forward else user_line()
        rewrite, place = (forward.rewrite, forward.place) if forward else (None, outputs[0])
        self.nodes.append(
            Node(op, inputs, outputs, frozen, source, bool(forward), loops, rewrite, place, self.dropping)
        )
        if self.constants.issuperset(inputs) and not has_symbol(frozen):
            self.constants.update(outputs)
        return results

    def _around(self, inputs: Sequence[Var]) -> tuple[int, ...]:
        """An op on a value that each layer has lies in a scan over those layers, with its like before it."""
        layers = next(filter(None, map(self.layered.get, inputs)), None) if self.layered else None
        if not layers or (self.loops and self.scans[self.loops[-1]].layers):
            return self.loops
        return self.over(layers)

    def over(self, layers: Layers) -> tuple[int, ...]:
        """The scans of an op that comes next, and runs for each of these layers."""
        last, loops = self.nodes[-1] if self.nodes else None, (*self.loops, len(self.scans) - 1)
        is_open = last and last.loops == loops and last.backward == bool(self.differentiating)
        if not (is_open and self.scans[-1] == Scan(layers.rounds, layers=layers)):
            self.scans.append(Scan(layers.rounds, layers=layers))
        return (*self.loops, len(self.scans) - 1)

    @contextmanager
    def inserting(self, position: int, loops: tuple[int, ...]) -> Iterator[None]:
        """What is recorded meanwhile goes before the node at `position`, in these scans."""
        end, outer, self.loops = len(self.nodes), self.loops, loops
        try:
            yield
        finally:
            self.loops, new = outer, self.nodes[end:]
            del self.nodes[end:]
            self.nodes[position:position] = new

    def extent(self, scan: int) -> range:
        """The positions of a scan's nodes."""
        stop = next(index for index in reversed(range(len(self.nodes))) if scan in self.nodes[index].loops) + 1
        return range(next((i + 1 for i in reversed(range(stop)) if scan not in self.nodes[i].loops), 0), stop)

    def fold(self, var: Var) -> Any:
        # A constant is the same in every round of a loop.
        nodes = tuple(node._replace(loops=()) for node in ancestors(self.nodes, [var]))
        return evaluate(Graph(tuple(self.types), {}, {"": var}, nodes), {})[var]

    def graph(self, outputs: Mapping[str, Any]) -> Graph:
        """What the outputs need of the trace."""
        results = {name: self.lift(value).variable for name, value in outputs.items()}
        return self.whole_graph(results).without(lambda node: node.op is identity)

    def whole_graph(self, outputs: Mapping[str, Var]) -> Graph:
        # The results that each layer has are made in a last scan.
        scans = (*self.scans, *(Scan(x.rounds, layers=x) for x in dict.fromkeys(self.layered.values())))
        parts = tuple(self.nodes), scans, self.labels, tuple(self.guards), self.likes, self.layered
        return Graph(tuple(self.types), self.inputs, outputs, *parts, gradients=self.gradients)
