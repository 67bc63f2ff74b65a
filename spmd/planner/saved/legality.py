"""Whether an op may run in given layouts, by the same engine that offers it strategies."""

from __future__ import annotations

from functools import lru_cache

from spmd.mesh.factors import DimLayout
from spmd.rules.strategies import Call, Strategy, completions, disjoint_choices, project


@lru_cache(maxsize=1 << 12)
def is_legal(call: Call, strategy: Strategy) -> bool:
    """The splits that the layouts stand for must give those very layouts back, with no decomposition."""
    layouts = strategy.inputs + strategy.outputs
    mesh = layouts[0].mesh
    if any(layout.mesh != mesh for layout in layouts):
        return False
    may_pass = dict.fromkeys(strategy.outputs[0].partial, call.passing)
    for signature in call.signatures:
        options: dict[str, dict[DimLayout, None]] = {}
        for dims, layout in zip(signature.inputs + signature.outputs, layouts):
            for name, dim in project(signature, dims, layout).items():
                options.setdefault(name, {})[dim] = None
        # A legal strategy most likely has all the splits, and the choices with the most come last.
        for splits in reversed(list(disjoint_choices(options))):
            if strategy in completions(call, signature, mesh, splits, may_pass):
                return True
    return False
