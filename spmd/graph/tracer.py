"""Records what a function does to its arguments, with the line of each op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import spmd.rules.numpy_api  # noqa: F401  (registers NumPy's functions)
from spmd.errors import Error, Source, user_line
from spmd.graph.fallback import call_without_rule
from spmd.graph.handles import Traced
from spmd.graph.ir import Graph, Loop, Node, Var, ancestors, evaluate
from spmd.graph.patterns import Pattern
from spmd.graph.tree import leaves
from spmd.mesh.reductions import is_float
from spmd.rules.op import Op, freeze
from spmd.rules.ops.creation import Literal, arange, constant
from spmd.rules.ops.elementwise import identity
from spmd.rules.symbols import GUARDS, Guard, Symbolic, is_symbolic
from spmd.rules.value import RECORDER, Tensor, TensorType, Value

MAX_NODES = 1_000_000


def check_dtype(dtype: np.dtype[Any], name: str) -> None:
    if not (dtype.kind in "biuc" or is_float(dtype)):
        raise Error(f"{name} has dtype {dtype}, which cannot be sharded. Use numbers or booleans.")


class Tracer:
    def __init__(self, strict: bool = False, patterns: Sequence[Pattern] = ()) -> None:
        self.strict, self.patterns = strict, patterns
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

    @contextmanager
    def recording(self) -> Iterator[None]:
        tokens = RECORDER.set(self), GUARDS.set(self.guards)
        try:
            yield
        finally:
            RECORDER.reset(tokens[0])
            GUARDS.reset(tokens[1])

    def _new(self, kind: TensorType) -> Traced:
        self.types.append(kind)
        self.scopes.append(self.loops)
        return Traced(self, len(self.types) - 1)

    def input(self, name: str, kind: TensorType) -> Traced:
        check_dtype(kind.dtype, name)
        value = self._new(kind)
        self.inputs[name], value.is_scalar = value.variable, False
        return value

    def can_see(self, var: Var) -> bool:
        return self.scopes[var] == self.loops[: len(self.scopes[var])]

    def apply(self, op: Op, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> tuple[Traced, ...]:
        values = [self.lift(operand) for operand in operands]
        inputs = tuple(value.variable for value in values)
        if not all(map(self.can_see, inputs)):
            raise Error("A value from inside a repeated region was used outside it. Carry it out instead.")
        results = self.record(op, inputs, attrs)
        for result in results:
            result.in_c_order = result.ndim < 2 or all(value.in_c_order for value in values)
        return results

    def record(self, op: Op, inputs: tuple[Var, ...], attrs: Mapping[str, Any]) -> tuple[Traced, ...]:
        if len(self.nodes) >= MAX_NODES:
            raise Error(f"The function has more than {MAX_NODES} ops. Replace Python loops with array operations.")
        frozen = freeze(attrs)
        results = tuple(map(self._new, op.result_types(tuple(self.types[var] for var in inputs), frozen)))
        outputs, forward = tuple(result.variable for result in results), self.differentiating
        source: Source | None = forward.source if forward else user_line()
        origin = (forward.rewrite, forward.place) if forward else (None, outputs[0])
        self.nodes.append(Node(op, inputs, outputs, frozen, source, bool(forward), self.loops, *origin, self.dropping))
        if self.constants.issuperset(inputs) and not _has_symbol(frozen):
            self.constants.update(outputs)
        return results

    def lift(self, operand: Any) -> Traced:
        if isinstance(operand, Traced):
            if operand.tracer is self:
                return operand
            operand = operand.concrete("be used after its function was traced")
        if isinstance(operand, Symbolic):
            return self.number(operand)
        if isinstance(operand, list | tuple) and self.holds_traced(operand):
            return np.stack([self.lift(item) for item in operand])  # type: ignore[return-value]
        literal = Literal(operand)
        check_dtype(literal.array.dtype, "A constant")
        return self.record(constant, (), {"value": literal})[0]

    def lay_out_like(self, new: Tensor, model: Tensor) -> None:
        if new.variable != model.variable and not self.differentiating:
            self.likes.setdefault(new.variable, model.variable)

    def holds_traced(self, nested: Any) -> bool:
        return any(isinstance(leaf, Value | Symbolic) for leaf in leaves(nested).values())

    def number(self, size: Any) -> Traced:
        number = arange(count=1, start=size)[0]
        number.weak = True
        return number

    def call_without_rule(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call_without_rule(function, args, kwargs, self.strict)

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


def current_tracer() -> Tracer | None:
    recorder = RECORDER.get()
    return recorder if isinstance(recorder, Tracer) else None
