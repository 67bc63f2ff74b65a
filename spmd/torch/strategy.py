"""A named strategy for a module, as layouts of its exported graph."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from spmd.errors import Error
from spmd.frontend.numpy.layers import named
from spmd.frontend.torch.calls import Call
from spmd.frontend.torch.modules import ModuleCall
from spmd.frontend.torch.roles import Roles, marked_routed
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.recorder import Tensor
from spmd.torch.ranks import nearest
from spmd.train.model import STREAM, Weight
from spmd.train.strategies import IN_USE, Parallelism, parallelism

WAYS_OUT = {
    "zero": "Your optimizer lays its state out like the parameters, so use fsdp",
    "cp": "Let the search split the sequence, or use spmd train",
    "pp": "Use spmd train for a pipeline",
}


def strategy_named(strategy: str | None, mesh: ProcessMesh) -> Parallelism | None:
    """None stands for the search."""
    if strategy is None or (parallel := parallelism(strategy, mesh)).auto:
        return None
    for name in (name for name in WAYS_OUT if parallel.count(name) > 1):
        raise Error(f"parallelize has no strategy {name}. {WAYS_OUT[name]}.")
    return parallel


def apply_strategy(call: ModuleCall, parallel: Parallelism) -> dict[str, Any]:
    """Makes the call name its weights and its stream, and returns the layouts of those and of its arguments."""
    roles, batch = Roles(call.exported.calls), parallel.batch_axes
    rows = Counter(x.shape[0] for x in call.inputs.values() if x.shape).most_common(1)
    layouts: dict[str, Any] = {
        f"inputs.{path}": f"{batch},..." for path, x in call.inputs.items() if x.shape and x.shape[0] == rows[0][0]
    }
    used, weights = {x.parameter for x in call.exported.calls}, []
    for name, x in call.parameters.items():
        weights.append(weight := Weight(tuple(x.shape), roles.splits.get(name, "...")))
        layouts[f"params.{name}"] = nearest(parallel.stored(weight) if x.ndim else parallel.in_use(weight))
        layouts |= {f"{IN_USE}.{name}": parallel.in_use(weight)} if name in used else {}
    streams = {x: number for number, x in enumerate(roles.streams) if rows and x.shape[0] == rows[0][0]}
    call.in_use = lambda name, x: named(x, f"{IN_USE}.{name}", weight=True)
    tokens = next((x.shape[0] for x in roles.routed), 0)
    routed = {x: number for number, x in enumerate(roles.routed) if x.shape[0] == tokens}
    count = math.gcd(int(rows[0][0]) if rows else 1, tokens)

    def marked(made: Call, x: Tensor) -> Tensor:
        x = marked_routed(x, roles.routed[made], str(routed[made])) if made in routed else x
        return named(x, f"{STREAM}.{streams[made]}") if made in streams else x

    call.marked = marked
    layouts |= parallel.routed_layouts(weights, count, tokens // count)
    return layouts | ({STREAM: f"{batch},{parallel.axes.get('sp', '_')},_"} if streams else {})
