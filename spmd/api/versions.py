"""A trace of a plan's function, with the program that serves it. Traces that differ only in constants share one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from spmd.api.arguments import sizes_of
from spmd.api.lowered import Lowered
from spmd.api.nesting import Nesting, TreeShape
from spmd.errors import Error
from spmd.frontend.numpy.effects import STORED
from spmd.frontend.numpy.fallback import GatheredOp
from spmd.frontend.numpy.function import TracedFunction
from spmd.frontend.numpy.observer import undone
from spmd.graph.ir import OUTSIDE, RESULT, WRITTEN, Graph, Node, Var, evaluate
from spmd.graph.tree import children, leaves, nodes
from spmd.mesh.block import Array
from spmd.rules.ops.creation import Literal, constant

# The last few sizes of a symbolic plan stay lowered, and as many traces and programs stay ready.
KEPT = 8
Sizes = tuple[tuple[str, int], ...]


def literals_of(graph: Graph) -> dict[Var, Literal]:
    return {node.outputs[0]: dict(node.attrs)["value"] for node in graph.nodes if node.op is constant}


def _without_values(node: Node) -> Any:
    op = (
        (node.op.numpy_call.function, repr(node.op.numpy_call.arguments))
        if isinstance(node.op, GatheredOp)
        else node.op
    )
    # Equal numbers may differ in sign or kind, which their text shows.
    return op, *node[1:3], () if node.op is constant else (node.attrs, repr(node.attrs)), *node[5:]


class Programs:
    """Those of one graph, for each set of sizes. Its `varying` constants are inputs, so they need no new plan."""

    def __init__(
        self, graph: Graph, fuses: bool, lower: Callable[[Graph, bool, Sizes], Lowered], varying: Collection[Var] = ()
    ) -> None:
        self.graph, self.fuses = graph, fuses
        lines = {node.outputs[0]: node.source for node in graph.nodes if node.outputs[0] in varying}
        self.inputs = {f"{OUTSIDE}{var}{f' (used at {line})' * bool(line)}": var for var, line in lines.items()}
        if varying:
            kept = tuple(node for node in graph.nodes if node.outputs[0] not in varying)
            graph = replace(graph, inputs={**graph.inputs, **self.inputs}, nodes=kept)
        self.at = lru_cache(KEPT)(lambda sizes: lower(graph, fuses, sizes))

    @cached_property
    def structure(self) -> Any:
        graph = self.graph
        ends = graph.inputs, graph.outputs, graph.labels, graph.likes
        return self.fuses, repr(graph.types), *ends, graph.scans, [*map(_without_values, graph.nodes)]

    def varying_for(self, literals: Mapping[Var, Literal]) -> set[Var]:
        """The constants that must be inputs for it to serve a graph of its structure with these."""
        own, varying = literals_of(self.graph), {*self.inputs.values()}
        return varying | {var for var, new in literals.items() if var in varying or not _are_equal(new, own[var])}


def _are_equal(a: Literal, b: Literal) -> bool:
    return a.is_copy and b.is_copy and a.array.tobytes() == b.array.tobytes()


class Version:
    """`constants` are its programs' other inputs. It has `sizes` if it was traced at those of one call."""

    def __init__(
        self,
        traced: TracedFunction,
        at: Callable[[Sizes], Lowered],
        constants: Mapping[str, Array] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.traced, self.at, self.constants, self.sizes = traced, at, constants or {}, sizes
        self.written = [name.removeprefix(WRITTEN) for name in traced.graph.outputs if name.startswith(WRITTEN)]
        self.nesting = Nesting([traced.results])
        self.cause = traced.effects and traced.effects.cause
        self.tests_identity = bool(traced.guards and traced.guards.arrays and traced.guards.outside.identity_test)
        # The last structure of arguments that was found to fit.
        self.accepted: TreeShape | None = None

    def refuse_shared(self, arguments: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """The trace takes each argument for an object of its own, which a change that shows in two places belies."""
        guards, effects, edits = self.traced.guards, self.traced.effects, self.traced.edits
        if not (guards and effects):
            return
        changed = [getattr(place, "array", None) for place in effects.changes]
        for name, x in given.items():
            if isinstance(x, np.ndarray) and (test := guards.outside.identity_test) and guards.outside.has(x):
                raise Error(
                    f"The function can reach {name} in two ways, such as an argument and a global, and compares "
                    "objects by identity. Pass a copy, or use only the argument.",
                    test.source,
                )
            others = guards.arrays if name in self.written else [y for y in changed if y is not None]
            if isinstance(x, np.ndarray) and any(np.may_share_memory(x, y) and np.shares_memory(x, y) for y in others):
                raise _shared(name)
        found = [(path, x) for path, x in nodes(dict(arguments)) if (edits or changed) and children(x) is not None]
        holders = {
            id(getattr(place, name, None)) for place in effects.changes for name in ("container", "owner", "holder")
        }
        for path, x in found:
            is_edited = edits is not None and path in edits.contents
            if id(x) in holders or (is_edited and (guards.outside.has(x) or sum(x is y for _, y in found) > 1)):
                raise _shared(path)

    def reference(self, function: Callable[..., Any], names: Collection[str]) -> Callable[[dict[str, Any]], Any]:
        """Gives what one process computes for each output, from the arguments by name and the constants."""
        graph, effects = self.traced.graph, self.traced.effects

        def by_ops(arguments: dict[str, Any]) -> dict[str, Any]:
            given = leaves(arguments)
            inputs = {name: np.asarray(given[name], graph.types[var].dtype) for name, var in graph.inputs.items()}
            values = evaluate(graph.with_sizes(sizes_of(graph, inputs)), inputs)
            return {name: values[var] for name, var in graph.outputs.items()}

        def by_function(arguments: dict[str, Any]) -> dict[str, Any]:
            stored = by_ops(arguments) if any(name.startswith(STORED) for name in graph.outputs) else {}
            own = {name: arguments[name] for name in names}
            arrays = leaves(own)
            if self.cause:
                with undone(function, self.traced.fixed):
                    results = {name: np.array(x) for name, x in leaves(function(*own.values()), RESULT).items()}
            else:
                results = leaves(function(*own.values()), RESULT)
            edited = {STORED + name: x for name, x in leaves(own).items()}
            return stored | edited | results | {WRITTEN + name: x for name, x in arrays.items()}

        # A second call would read another time, or write its files again.
        return by_ops if effects and effects.observer.irreproducible else by_function


def _shared(name: str) -> Error:
    return Error(
        f"The function can reach {name} in two ways, such as an argument and a global, and changes it. "
        "Pass a copy, or use only the argument."
    )
