"""The transforms that a traced function may call: gradients and recomputation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.effects import Effects, Outputs
from spmd.frontend.numpy.handles import Traced
from spmd.frontend.numpy.tracer import Tracer, current_tracer
from spmd.graph.gradients import backpropagate
from spmd.graph.ir import Var, evaluate
from spmd.graph.rewrites import rewrite
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.reductions import is_float, is_fp8
from spmd.rules.op import Function
from spmd.rules.ops.elementwise import identity
from spmd.rules.recorder import Tensor
from spmd.rules.symbols import same
from spmd.rules.value import TensorType


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that returns `function`'s one-element result, and its gradient for the chosen arguments.

    Each may be a nested dict, list or tuple of arrays. With `has_aux`, `function` returns `(loss, extra)`.
    Ties in a max share the gradient equally.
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
        if not is_float(value.dtype) and not is_fp8(value.dtype):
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


def dropping(function: Function) -> Function:
    """Nothing that `function` computes is kept for the backward pass, not even its results."""

    @functools.wraps(function)
    def dropped(*args: Any, **kwargs: Any) -> Any:
        if (tracer := current_tracer()) is None:
            return function(*args, **kwargs)
        tracer.dropping += 1
        try:
            return function(*args, **kwargs)
        finally:
            tracer.dropping -= 1

    return dropped


def recompute(function: Function) -> Function:
    """Only the arguments and results of `function` are kept. The backward pass computes its inner values again."""

    @functools.wraps(function)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        results = dropping(function)(*args, **kwargs)
        return map_leaves(lambda _, x: identity(x) if isinstance(x, Traced) else x, results)

    return recomputed
