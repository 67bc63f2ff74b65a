"""Reverse-mode gradients, recorded into the same global graph as the forward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.graph.effects import Effects, Outputs
from spmd.graph.handles import Traced
from spmd.graph.ir import Node, Var, evaluate
from spmd.graph.marks import mark_of
from spmd.graph.recomputation import Replay
from spmd.graph.rewrites import rewrite
from spmd.graph.tracer import Tracer, current_tracer
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.reductions import is_float
from spmd.rules.numpy_api.shapes import broadcast
from spmd.rules.op import Function, call
from spmd.rules.ops.elementwise import cast, identity
from spmd.rules.symbols import same
from spmd.rules.value import Tensor, TensorType


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that returns `function`'s one-element result, and its gradient for the chosen arguments.

    Each may be a nested dict, list or tuple of arrays. With `has_aux`, `function` returns `(loss, extra)`.
    """

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if tracer := current_tracer():
            return _record(tracer, functools.partial(function, **kwargs), args, argnums, has_aux)
        return _with_writes(differentiated, args, kwargs)

    return differentiated


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `value_and_grad`, returning only the gradient, or `(gradient, extra)` with `has_aux`."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


def _with_writes(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Outside a plan too, what the function writes to an argument reaches that array."""
    arrays, written = {path: x for path, x in leaves(args).items() if isinstance(x, np.ndarray)}, list[str]()

    @functools.wraps(function)
    def noting_writes(*traced: Any) -> Any:
        handles = {path: (x, x.variable) for path, x in leaves(traced).items() if path in arrays}
        results = function(*traced, **kwargs)
        written[:] = [path for path, (x, before) in handles.items() if x.variable != before]
        return results, [handles[path][0] for path in written]

    results, values = _run_eagerly(noting_writes, args)
    for path, value in zip(written, values):
        arrays[path][...] = value
    return results


def _run_eagerly(function: Function, args: tuple[Any, ...]) -> Any:
    tracer, arrays = Tracer(), {}

    def argument(path: str, leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        arrays[path] = np.asarray(leaf)
        return tracer.input(path, TensorType(leaf.shape, leaf.dtype))

    effects, traced = Effects(function, is_only_call=True), map_leaves(argument, args)
    try:
        with tracer.recording():
            results = effects.call(tracer, traced, {path: x for path, x in leaves(args).items() if path not in arrays})
            outputs = Outputs({path: tracer.lift(x) for path, x in leaves(results).items() if is_numeric(x)})
            effects.add_stored(outputs, {})
            graph = tracer.graph(outputs.values)
        values = evaluate(graph, arrays)
        by_name = {name: values[var] for name, var in graph.outputs.items()}
        effects.commit(by_name, {})
    finally:
        effects.undo()
    return map_leaves(lambda path, x: np.array(by_name[path])[()] if path in by_name else x, results)


def is_numeric(x: Any) -> bool:
    return isinstance(x, int | float | complex) or hasattr(x, "dtype")


def _record(tracer: Tracer, function: Function, args: Sequence[Any], argnums: Any, has_aux: bool) -> Any:
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(0 <= number < len(args) for number in numbers):
        raise Error(f"argnums={argnums} does not fit {len(args)} positional arguments. Count them from 0.")

    def own_variable(path: str, leaf: Any) -> Traced:
        # The function may also reach the same array another way, which must not add to this gradient.
        value = tracer.lift(leaf)
        if not is_float(value.dtype):
            raise Error(f"Argument {path} is {value.dtype}, which has no gradient. Convert it to floats.")
        # Nor may a pattern take it for a constant, and fold it into an op.
        tracer.constants.discard((own := identity(value)).variable)
        return own

    args = [map_leaves(own_variable, x, str(i)) if i in numbers else x for i, x in enumerate(args)]
    chosen = [map_leaves(lambda _, leaf: leaf.variable, args[number]) for number in numbers]
    # A gradient taken inside this one is itself differentiated, which a fused op's gradient may not allow.
    first, patterns, tracer.patterns = len(tracer.nodes), tracer.patterns, ()
    try:
        returned = function(*args)
    finally:
        tracer.patterns = patterns
    if has_aux != isinstance(returned, tuple | list | dict):
        raise Error("A differentiated function returns one loss, or (loss, extra) with has_aux=True.")
    loss = tracer.lift(returned[0] if has_aux else returned)
    if not is_float(loss.dtype) or not same(loss.size, 1):
        raise Error(f"A gradient needs one float as the loss, not {loss.dtype}{list(loss.shape)}. Sum or average it.")
    rewrite(tracer, first, [x.variable for x in (loss, *leaves(returned).values()) if isinstance(x, Traced)])
    totals = backpropagate(
        tracer, {loss.variable: np.ones_like(loss)}, tracer.nodes[first:], {*leaves(chosen).values()}
    )

    def gradient(_: str, var: Var) -> Tensor:
        return totals[var].copy() if var in totals else np.zeros_like(Traced(tracer, var))

    gradients = map_leaves(gradient, chosen)
    return returned, gradients[0] if isinstance(argnums, int) else tuple(gradients)


def backpropagate(tracer: Tracer, seeds: dict[Var, Tensor], nodes: list[Node], sources: set[Var]) -> dict[Var, Tensor]:
    """The gradient of each source that the seeds depend on through `nodes`."""
    active, totals = set(sources), dict(seeds)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            if node.loops != tracer.loops:
                raise Error("A gradient cannot pass through a repeated region. Take it inside.", node.source)
            active.update(var for var in node.outputs if tracer.types[var].dtype.kind not in "biu")
    weights = {node.outputs[0]: node for node in nodes if (mark := mark_of(node)) and mark.weight}
    replay = Replay(tracer, nodes)

    def operand(var: Var) -> Traced:
        if (node := weights.get(var)) and not node.dropped:
            return tracer.record(node.op, node.inputs, dict(node.attrs))[0]
        return Traced(tracer, replay(var))

    outer = tracer.differentiating
    try:
        for node in reversed(nodes):
            incoming = [totals.pop(var, None) for var in node.outputs]
            if all(dy is None for dy in incoming) or active.isdisjoint(node.inputs):
                continue
            tracer.differentiating = node
            operands, results = [*map(operand, node.inputs)], tuple(Traced(tracer, replay(x)) for x in node.outputs)
            for var, dx in zip(node.inputs, _through(node, incoming, operands, results)):
                if dx is not None and var in active:
                    dx = _as_gradient_of(dx, tracer.types[var])
                    totals[var] = totals[var] + dx if var in totals else dx
    finally:
        tracer.differentiating = outer
    return totals


def _through(
    node: Node, incoming: list[Tensor], operands: list[Traced], results: tuple[Traced, ...]
) -> Sequence[Tensor]:
    through_saved = any(dy is not None for dy in incoming[len(incoming) - node.op.saved :])
    if node.op.backward is None or through_saved or any(x.dtype.kind == "c" for x in (*operands, *results)):
        raise Error(
            f"{node.op} has no gradient for these operands. Write it with other NumPy functions of real "
            "numbers, or declare it with spmd.op and give it one.",
            node.source,
        )
    dy, out = (incoming[0], results[0]) if len(results) == 1 else (tuple(incoming), results)
    gradients = call(node.op.backward, [dy, *operands], {"out": out, **dict(node.attrs)})
    gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
    if len(gradients) != len(operands):
        raise Error(f"The gradient of {node.op} must return {len(operands)} values, one per operand.", node.source)
    return gradients


def _as_gradient_of(dx: Tensor, operand: TensorType) -> Tensor:
    """Undoes broadcasting and promotion."""
    if (extra := dx.ndim - len(operand.shape)) > 0:
        dx = dx.sum(tuple(range(extra)))
    sizes = zip(range(-1, -dx.ndim - 1, -1), operand.shape[::-1])
    if stretched := tuple(dim for dim, size in sizes if same(size, 1) and not same(dx.shape[dim], 1)):
        dx = dx.sum(stretched, keepdims=True)
    return broadcast(cast(dx, operand.dtype), operand.shape)
