"""Makes a graph op by op. A frontend adds the values that its functions compute with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from spmd.errors import Error, Source, user_line
from spmd.graph.ir import Graph, Loop, Node, Var, ancestors, evaluate
from spmd.graph.patterns import Pattern
from spmd.rules.op import Op, freeze
from spmd.rules.ops.elementwise import identity
from spmd.rules.recorder import RECORDER, Tensor
from spmd.rules.symbols import GUARDS, Guard, is_symbolic
from spmd.rules.value import TensorType

MAX_NODES = 1_000_000


class Builder(ABC):
    def __init__(self, patterns: Sequence[Pattern] = ()) -> None:
        self.patterns = patterns
        self.types: list[TensorType] = []
        self.nodes: list[Node] = []
        self.inputs: dict[str, Var] = {}
        self.labels: dict[Var, str] = {}
        self.likes: dict[Var, Var] = {}
        self.guards: list[Guard] = []
        self.constants: set[Var] = set()
        self.regions: list[Loop] = []
        # The loops that are open now, and those that were open when each variable was made.
        self.loops: tuple[int, ...] = ()
        self.scopes: list[tuple[int, ...]] = []
        # While a gradient is recorded, the forward node that it belongs to.
        self.differentiating: Node | None = None
        self.dropping = False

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

    def _new(self, kind: TensorType) -> Tensor:
        self.types.append(kind)
        self.scopes.append(self.loops)
        return self.value(len(self.types) - 1)

    def can_see(self, var: Var) -> bool:
        return self.scopes[var] == self.loops[: len(self.scopes[var])]

    def record(self, op: Op, inputs: tuple[Var, ...], attrs: Mapping[str, Any]) -> tuple[Tensor, ...]:
        if len(self.nodes) >= MAX_NODES:
            raise Error(f"The function has more than {MAX_NODES} ops. Replace Python loops with array operations.")
        frozen = freeze(attrs)
        results = tuple(map(self._new, op.result_types(tuple(self.types[var] for var in inputs), frozen)))
        outputs, forward = tuple(result.variable for result in results), self.differentiating
        source: Source | None = forward.source if forward else user_line()
        rewrite, place = (forward.rewrite, forward.place) if forward else (None, outputs[0])
        self.nodes.append(
            Node(op, inputs, outputs, frozen, source, bool(forward), self.loops, rewrite, place, self.dropping)
        )
        if self.constants.issuperset(inputs) and not _has_symbol(frozen):
            self.constants.update(outputs)
        return results

    def fold(self, var: Var) -> Any:
        # A constant is the same in every round of a loop.
        nodes = tuple(node._replace(loops=()) for node in ancestors(self.nodes, [var]))
        return evaluate(Graph(tuple(self.types), {}, {"": var}, nodes), {})[var]

    def graph(self, outputs: Mapping[str, Any]) -> Graph:
        """What the outputs need of the trace."""
        results = {name: self.lift(value).variable for name, value in outputs.items()}
        return self.whole_graph(results).without(lambda node: node.op is identity)

    def whole_graph(self, outputs: Mapping[str, Var]) -> Graph:
        parts = tuple(self.nodes), tuple(self.regions), self.labels, tuple(self.guards), self.likes
        return Graph(tuple(self.types), self.inputs, outputs, *parts)


def _has_symbol(attrs: tuple[Any, ...]) -> bool:
    return is_symbolic(attrs) or any(isinstance(item, tuple) and _has_symbol(item) for item in attrs)
