"""Sums over micro-batches, traced once and reduced across ranks once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.layers import Rounds
from spmd.frontend.numpy.scans import loop, zeros_like
from spmd.graph.tree import leaves, map_leaves
from spmd.mesh.reductions import accumulator
from spmd.rules.ops.elementwise import cast
from spmd.rules.ops.indexing import gather
from spmd.rules.recorder import Tensor


def accumulate(function: Callable[[Any], Any], batches: Any) -> Any:
    """The sum of `function(batch)` over the first dim of `batches`. Both may be nested dicts, lists or tuples.

    Half precision is summed in float32. In a plan the sums stay partial until the last micro-batch is done.
    """
    return summed(lambda batch: map_leaves(lambda _, x: cast(x, accumulator(x.dtype)), function(batch)), batches)


def summed(function: Callable[[Any], Any], batches: Any) -> Any:
    """As `accumulate`, but each result is summed in its own dtype."""
    counts = {np.shape(x)[:1] for x in leaves(batches).values()}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise Error("accumulate needs arrays whose first dims are equal: the number of micro-batches. Stack them so.")
    ((rounds,),) = counts
    counter = Rounds(rounds)

    def one(index: Tensor) -> Any:
        with counter.round(index):
            return function(map_leaves(lambda _, x: gather(x, index), batches))

    def add(index: Tensor, totals: Any) -> tuple[Any, None]:
        parts = leaves(one(index))
        return map_leaves(lambda path, total: total + parts[path], totals), None

    # Only the shapes of this first call are used, so a plan drops its ops.
    return loop(rounds, add, map_leaves(lambda _, x: zeros_like(x), one(np.int64(0))))[0]
