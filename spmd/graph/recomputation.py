"""Values that the forward pass drops, and that the backward pass computes again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from spmd.graph.handles import Traced
from spmd.graph.ir import Node, Var
from spmd.graph.tracer import Tracer, current_tracer
from spmd.graph.tree import map_leaves
from spmd.rules.op import Function
from spmd.rules.ops.elementwise import identity


def dropping(function: Function) -> Function:
    """Nothing that `function` computes is kept for the backward pass, not even its results."""

    @functools.wraps(function)
    def dropped(*args: Any, **kwargs: Any) -> Any:
        if (tracer := current_tracer()) is None:
            return function(*args, **kwargs)
        outer, tracer.dropping = tracer.dropping, True
        try:
            return function(*args, **kwargs)
        finally:
            tracer.dropping = outer

    return dropped


def recompute(function: Function) -> Function:
    """Only the arguments and results of `function` are kept. The backward pass computes its inner values again."""

    @functools.wraps(function)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        results = dropping(function)(*args, **kwargs)
        return map_leaves(lambda _, x: identity(x) if isinstance(x, Traced) else x, results)

    return recomputed


class Replay:
    """Records the ops of dropped values once more, when the backward pass first reads them."""

    def __init__(self, tracer: Tracer, nodes: Sequence[Node]) -> None:
        self.tracer = tracer
        self.makers = {var: node for node in nodes if node.dropped for var in node.outputs}
        self.copies: dict[Var, Var] = {}

    def __call__(self, wanted: Var) -> Var:
        tracer, copies = self.tracer, self.copies
        pending = [wanted] if wanted in self.makers else []
        while pending:
            if (var := pending.pop()) in copies:
                continue
            node = self.makers[var]
            if missing := [operand for operand in node.inputs if operand in self.makers and operand not in copies]:
                pending += [var, *reversed(missing)]
                continue
            results = tracer.record(node.op, tuple(copies.get(x, x) for x in node.inputs), dict(node.attrs))
            tracer.nodes[-1] = tracer.nodes[-1]._replace(source=node.source, rewrite=node.rewrite)
            copies |= {old: new.variable for old, new in zip(node.outputs, results)}
        return copies.get(wanted, wanted)
