"""Loops that are traced, planned and stored once: over time steps, micro-batches and layers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.handles import Traced
from spmd.frontend.numpy.layers import Random, Rounds
from spmd.frontend.numpy.observer import refusing_effects
from spmd.frontend.numpy.tracer import Tracer, check_class, check_dtype, current_tracer
from spmd.graph.ir import Layers, Scan
from spmd.graph.scans import record_scan, stacked
from spmd.graph.tree import leaves, map_leaves
from spmd.rules.ops.indexing import take_row
from spmd.rules.recorder import Tensor
from spmd.rules.symbols import Symbolic, same, same_shape
from spmd.rules.value import TensorType, is_number

# From the round's number and the carry, to the next carry and the round's result.
Step = Callable[[Tensor, Any], tuple[Any, Any]]


def scan(f: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any = None, length: int | None = None) -> Any:
    """Runs `carry, y = f(carry, x)` for each row `x` of `xs`, or `length` times. Returns `carry` and the stacked `y`s.

    Each of them may be arrays nested in dicts, lists, tuples or dataclasses, or None. A plan traces `f` once.
    """
    if not callable(f):
        raise Error(f"spmd.scan needs a function first, not a {type(f).__name__}.")
    tracer, xs = current_tracer(), map_leaves(_array, xs, "xs")
    count = _length(xs, length)
    rounds = Rounds(count)

    def row(x: Tensor, index: Tensor) -> Tensor:
        if same(count, 0):
            return _zeros(x.shape[1:], x.dtype)[()]
        return take_row(x, index) if tracer else x[index].copy()

    def step(index: Tensor, carry: Any) -> tuple[Any, Any]:
        with rounds.round(index):
            returned = f(carry, map_leaves(lambda _, x: row(x, index), xs))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise Error("The function of a scan must return a pair, (carry, y). Give None for a y that you lack.")
        return returned[0], returned[1]

    if same(count, 0) or any(map(is_number, leaves(carry).values())):
        # As in JAX, a Python number takes the dtype that the first round gives it. A plan drops this round's ops.
        with refusing_effects(f, "The function of a scan is traced once for all its rounds"):
            after, y = step(np.int64(0), map_leaves(lambda p, x: x if is_number(x) else _array(p, x).copy(), carry))
        dtypes = {path: _array(path, x).dtype for path, x in leaves(after, "carry").items()}

        def typed(path: str, x: Any) -> Tensor:
            kept = _array(path, x)
            fits = is_number(x) and path in dtypes and np.can_cast(kept.dtype, dtypes[path], "same_kind")
            return kept.astype(dtypes[path])[()] if fits else kept.copy()

        carry = map_leaves(typed, carry, "carry")
        if same(count, 0):
            return carry, map_leaves(lambda path, x: _zeros((0, *np.shape(x)), _array(path, x).dtype), y, "y")
    return loop(count, step, carry, f)


def loop(count: int, step: Step, carry: Any, function: Any = None) -> tuple[Any, Any]:
    """What is carried may stay partial. `function` is the user's, which `step` calls."""
    carry = map_leaves(_array, carry, "carry")
    if tracer := current_tracer():
        return _traced(tracer, count, step, carry, function or step)
    stacks: dict[str, Tensor] = {}
    for index in range(count):
        # With copies, a write in one round reaches neither the caller's arrays nor an earlier result, as in a plan.
        following, y = step(np.int64(index), map_leaves(lambda _, x: x.copy()[()], carry))
        carry, rows = _like(carry, following), leaves(y := map_leaves(_array, y, "y"), "y")
        stacks = stacks if index else {path: np.empty((count, *x.shape), x.dtype) for path, x in rows.items()}
        if {path: (x.shape, x.dtype) for path, x in rows.items()} != {
            path: (x.shape[1:], x.dtype) for path, x in stacks.items()
        }:
            raise Error(f"Round {index} of a scan gives a y of other shapes or dtypes than the first. Keep them alike.")
        for path, x in rows.items():
            stacks[path][index] = x
    return map_leaves(lambda _, x: x.copy()[()], carry), map_leaves(lambda path, _: stacks[path], y, "y")


def _traced(tracer: Tracer, count: int, step: Step, carry: Any, function: Any) -> tuple[Any, Any]:
    paths, ys = [*leaves(carry)], list[Any]()

    def nested(values: list[Tensor]) -> Any:
        by_path = dict(zip(paths, values))
        return map_leaves(lambda path, _: by_path[path], carry)

    def body(index: Tensor, values: list[Tensor]) -> list[Tensor]:
        with refusing_effects(function, "The function of a scan is traced once for all its rounds"):
            following, y = step(index, nested(values))
        ys.append(map_leaves(lambda path, x: _array(path, x).variable, y, "y"))
        return [*leaves(_like(carry, following)).values()]

    number, finals = record_scan(tracer, Scan(count), body, [*leaves(carry).values()])
    return nested(finals), map_leaves(lambda _, var: tracer.value(stacked(tracer, number, var)), ys[0])


def through_layers(count: int, layer: Callable[[Tensor, Any], Tensor], x: Tensor, random: Random | None = None) -> Any:
    """`x = layer(x, number)` for each number. If the trace has arguments that stand for all layers, it is a scan."""
    tracer = current_tracer()
    if not (tracer and tracer.layered):
        for number in range(count):
            x = layer(x, number)
        return x
    layers, before = Layers(0, count), random.calls if random else 0
    number, (x,) = record_scan(tracer, Scan(count, layers=layers), lambda _, xs: [layer(xs[0], layers)], [x])
    if random:
        tracer.scans[number] = tracer.scans[number]._replace(key_stride=random.calls - before)
        random.calls += (random.calls - before) * (count - 1)
    return x


def zeros_like(x: Tensor) -> Tensor:
    """If `x` stands for an array in each of some layers, so does the result."""
    if not (isinstance(x, Traced) and (tracer := current_tracer()) and (layers := tracer.layered.get(x.variable))):
        return np.zeros_like(x)
    with tracer.inserting(len(tracer.nodes), tracer.over(layers)):
        return np.zeros_like(x)


def sum_over_layers(function: Callable[[Tensor], Tensor], values: Sequence[Tensor]) -> Tensor:
    """The sum of `function(x)`. A value that stands for one array in each of some layers adds a term for each."""
    tracer, groups = current_tracer(), dict[Layers | None, list[Tensor]]()
    for x in values:
        layers = tracer.layered.get(x.variable) if tracer and isinstance(x, Traced) else None
        groups.setdefault(layers, []).append(x)
    total, *terms = map(function, groups.pop(None, [np.zeros(1, values[0].dtype)]))
    total = sum(terms, total)
    for layers, own in groups.items():
        assert tracer and layers
        # A layer's terms are added up first, which lets the total stay partial from layer to layer.
        added = partial(lambda own, _, totals: [totals[0] + reduce(operator.add, map(function, own))], own)
        _, (total,) = record_scan(tracer, Scan(layers.rounds, layers=layers), added, [total])
    return total


def _array(path: str, x: Any) -> Tensor:
    if not (hasattr(x, "dtype") or is_number(x)):
        raise Error(
            f"{path} of a scan is a {type(x).__name__}. Give arrays or numbers, and reach the rest by a closure."
        )
    if tracer := current_tracer():
        return tracer.lift(x)
    check_class(x)
    check_dtype((array := np.asarray(x)).dtype, path)
    return array


def _zeros(shape: Any, dtype: Any) -> Tensor:
    return np.broadcast_to(_array("", np.zeros((), dtype)), shape).copy()


def _length(xs: Any, length: Any) -> Any:
    lengths = {path: x.shape[0] if x.ndim else None for path, x in leaves(xs, "xs").items()}
    if length is not None:
        if not isinstance(length, int | np.integer | Symbolic) or isinstance(length, bool) or length < 0:
            raise Error("The length of a scan must be a whole number that is known while planning, and not negative.")
        lengths["length"] = length if isinstance(length, Symbolic) else operator.index(length)
    if not lengths:
        raise Error("spmd.scan needs xs or a length. Give one, as in spmd.scan(step, state, length=100).")
    first, count = next(iter(lengths.items()))
    for path, own in lengths.items():
        if own is None:
            raise Error(f"{path} of a scan has no dims, so no rows. Stack it, or reach it by a closure.")
        if own != count:
            raise Error(f"A scan's {first} gives {count} rounds, but its {path} {own}. Make them equal.")
    return count


def _like(carry: Any, following: Any) -> Any:
    """`following` with the structure of `carry`. A Python number takes the dtype that it replaces."""
    old, new = leaves(carry, "carry"), leaves(following, "carry")
    if odd := old.keys() ^ new.keys():
        raise Error(f"A scan's function must return its carry as it got it, but only one of them has {min(odd)}.")

    def fitted(path: str, before: Tensor) -> Tensor:
        after = _array(path, new[path])
        if is_number(new[path]) and np.can_cast(after.dtype, before.dtype, "same_kind"):
            after = after.astype(before.dtype)
        if after.dtype != before.dtype or not same_shape(after.shape, before.shape):
            kinds = [TensorType(x.shape, x.dtype) for x in (before, after)]
            raise Error(f"{path} enters a round of a scan as {kinds[0]}, but leaves it as {kinds[1]}. Keep it alike.")
        return after

    return map_leaves(fitted, carry, "carry")
