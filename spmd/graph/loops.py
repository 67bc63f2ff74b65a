"""A region that runs many times and is traced, planned and stored once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from spmd.errors import Error
from spmd.graph.ir import Carry, Loop
from spmd.graph.observer import refusing_effects
from spmd.graph.tracer import current_tracer
from spmd.graph.tree import leaves, map_leaves
from spmd.rules.ops.elementwise import copy, identity
from spmd.rules.value import Tensor


def repeat(rounds: int, body: Callable[[Tensor, Any], Any], carried: Any) -> Any:
    """`carried = body(index, carried)` for each index below `rounds`. What is carried may stay partial."""
    tracer = current_tracer()
    if tracer is None or rounds < 1:
        for index in range(rounds):
            carried = body(np.int64(index), carried)
        return carried

    state = (np.int64(0), carried)
    starts = {path: copy(tracer.lift(leaf)) for path, leaf in leaves(state).items()}
    number, outer = len(tracer.regions), tracer.loops
    tracer.regions.append(Loop(rounds, ()))
    tracer.loops += (number,)
    try:
        currents = {path: identity(start).variable for path, start in starts.items()}
        tracer.constants -= {*currents.values()}
        index, carried = map_leaves(lambda path, _: tracer.record(identity, (currents[path],), {})[0], state)
        with refusing_effects(body, "The function of a loop is traced once for all its rounds"):
            state = (index + 1, body(index, carried))
        nexts = {path: copy(tracer.lift(leaf)) for path, leaf in leaves(state).items()}
    finally:
        tracer.loops = outer
    before, after = ({path: tracer.types[x.variable] for path, x in side.items()} for side in (starts, nexts))
    if before != after:
        raise Error("A repeated region must return what it carries, with the same structure, shapes and dtypes.")
    finals = {path: tracer.record(identity, (value.variable,), {})[0] for path, value in nexts.items()}
    tracer.constants -= {value.variable for value in finals.values()}
    carries = (
        Carry(starts[path].variable, currents[path], nexts[path].variable, finals[path].variable) for path in starts
    )
    tracer.regions[number] = Loop(rounds, tuple(carries))
    return map_leaves(lambda path, _: finals[path], state)[1]
