"""Fits the arguments of a call to the plan that was made for them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from spmd.api.lazy.array import ShardedArray
from spmd.errors import Error, suggest
from spmd.frontend.numpy.function import TracedFunction, type_of
from spmd.graph.ir import Graph
from spmd.mesh.dist_attr import DistAttr
from spmd.rules.symbols import Symbolic, is_symbolic
from spmd.runtime.arrays import blocks_of, moved
from spmd.runtime.binding import SMALL
from spmd.runtime.collectives import Blocks
from spmd.runtime.communicator import Communicator


def refuse_other_names(traced: TracedFunction, given: Mapping[str, Any]) -> None:
    known = [*traced.graph.inputs, *traced.fixed]
    if odd := given.keys() ^ known:
        name = min(odd)
        problem = f"has no argument {name!r}. {suggest(name, known)}" if name in given else f"needs {name!r} too."
        raise Error(f"The plan {problem} Call it with the structure that it was planned with.")


def refuse_other_fixed(fixed: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in fixed.items():
        if given[name] is not value and (type(given[name]) is not type(value) or given[name] != value):
            raise Error(
                f"{name} was {value!r} when the function was traced, and is part of the plan; now it is "
                f"{given[name]!r}. Plan again, or plan with a NumPy number such as np.int64(3) to let it vary."
            )


def sizes_of(graph: Graph, given: Mapping[str, Any], names: Iterable[str] | None = None) -> dict[str, int]:
    """Checks these arguments, by default all, against the trace. Returns each symbol's size."""
    sizes: dict[str, int] = {}
    for name in graph.inputs if names is None else names:
        planned, value = graph.types[graph.inputs[name]], given[name]
        is_plain = type(value) is np.ndarray and not is_symbolic(planned.shape)
        if is_plain and (value.shape, value.dtype) == (planned.shape, planned.dtype):
            continue
        kind = type_of(float(value) if type(value) is int and planned.dtype == np.float64 else value)
        if kind and len(kind.shape) == len(planned.shape) and kind.dtype == planned.dtype:
            expected = [
                sizes.setdefault(str(old), new) if isinstance(old, Symbolic) else old
                for old, new in zip(planned.shape, kind.shape)
            ]
            if tuple(expected) == kind.shape:
                continue
        bound = "".join(f" with {symbol}={size}" for symbol, size in sizes.items())
        raise Error(
            f"{name} is {kind or type(value).__name__}, but the plan was made for {planned}{bound}. "
            "Plan again, or plan with named sizes such as ArraySpec(('batch', 4)) to let a size vary."
        )
    return sizes


def blocks_for(name: str, value: Any, layout: DistAttr, dtype: Any, communicator: Communicator, owned: bool) -> Blocks:
    """An argument's blocks. If `owned`, the plan may write to them."""
    if isinstance(value, ShardedArray):
        if value._communicator.ranks != communicator.ranks:
            raise Error(f"{name} lives on other ranks than this plan. Gather it with np.asarray first.")
        blocks = value.blocks if value.layout == layout else moved(value, layout)
        if owned:
            is_own = not value._is_borrowed
            return {rank: x if is_own and x.flags.carray else x.copy() for rank, x in blocks.items()}
        return blocks
    if not hasattr(value, "__array__") and not isinstance(value, int | float):
        raise Error(f"{name} has a shape but no data. Call the plan with arrays.")
    # NumPy's inner loops, which generated ones call, need aligned elements.
    whole = np.asarray(value, dtype)
    blocks = blocks_of(whole if whole.flags.aligned else whole.copy(), layout, communicator)
    return {rank: block.copy() for rank, block in blocks.items()} if owned else blocks


def refuse_aliases(given: Mapping[str, Any], changed: Collection[str], others: Iterable[str]) -> None:
    """The trace treats arguments as separate arrays, which a write to shared memory would belie.

    All arrays but the `others` are results of plans.
    """
    for name in changed if len({*map(id, given.values())}) < len(given) else ():
        if isinstance(given[name], ShardedArray):
            _refuse(name, [other for other, x in given.items() if x is given[name] and other != name])
    for name in (name for name in others if isinstance(given[name], ShardedArray) and given[name]._base is not None):
        related = [
            x for x in given if x != name and isinstance(given[x], ShardedArray) and (name in changed or x in changed)
        ]
        _refuse(name, [x for x in related if np.may_share_memory(given[name], given[x])])
    # A plan's results share no memory with each other, so only the user's own arrays can.
    own = {name: _arrays(given[name]) for name in others if getattr(given[name], "_is_borrowed", True)}
    for name, arrays in own.items():
        if name in changed and isinstance(given[name], np.ndarray):
            overlapping: Collection[str] = given
        elif any(x.nbytes > SMALL for x in arrays):
            overlapping = [x for x in changed if x not in own]
        else:
            # A small array is copied before the plan writes to what was donated.
            continue
        _refuse(name, [x for x in overlapping if x != name and _overlap(arrays, _arrays(given[x]))])


def _arrays(value: Any) -> list[Any]:
    return [*value.blocks.values()] if isinstance(value, ShardedArray) else [value] * isinstance(value, np.ndarray)


def _overlap(some: list[Any], others: list[Any]) -> bool:
    return any(np.may_share_memory(x, y) and np.shares_memory(x, y) for x in some for y in others)


def _refuse(name: str, clashes: list[str]) -> None:
    if clashes:
        raise Error(f"{name} and {clashes[0]} share memory, and the plan writes to it. Pass a copy as one.")
