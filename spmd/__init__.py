"""Plans the sharding of a NumPy function over a process mesh, runs it, and checks it against one process."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from spmd.errors import CheckError, Error, NoRuleWarning, RetraceWarning, SlowLoopWarning
from spmd.launch.environment import launched_rank

if TYPE_CHECKING:
    from spmd import nn, optim
    from spmd.api.arrays import from_local, rank
    from spmd.api.creation import arange, asarray, empty, eye, fromfunction, full, linspace, load_npy, ones, zeros
    from spmd.api.custom_ops import op, verify
    from spmd.api.lazy.array import ShardedArray
    from spmd.api.lazy.explain import explain
    from spmd.api.planning import Plan, load_plan, plan
    from spmd.frontend.numpy.function import ArraySpec
    from spmd.frontend.numpy.layers import constrain
    from spmd.frontend.numpy.scans import scan
    from spmd.frontend.numpy.transforms import grad, recompute, value_and_grad
    from spmd.graph.patterns import pattern
    from spmd.mesh.dist_attr import DistAttr
    from spmd.mesh.process_mesh import ProcessMesh
    from spmd.planner.pipeline.stages import Pipeline
    from spmd.train.checkpoints.state import load, save

__all__ = [
    "ArraySpec", "CheckError", "DistAttr", "Error", "NoRuleWarning", "Pipeline", "Plan", "ProcessMesh",
    "RetraceWarning", "ShardedArray", "SlowLoopWarning", "arange", "asarray", "constrain", "empty", "explain", "eye",
    "from_local", "fromfunction", "full", "grad", "linspace", "load", "load_npy", "load_plan", "nn", "ones", "op",
    "optim", "pattern", "plan", "rank", "recompute", "save", "scan", "value_and_grad", "verify", "zeros",
]  # fmt: skip

# Imported on first use, so that the command line answers before NumPy has loaded.
_HOMES = {
    "api.arrays": ("from_local", "rank"),
    "api.custom_ops": ("op", "verify"),
    "api.lazy.array": ("ShardedArray",),
    "api.lazy.explain": ("explain",),
    "api.creation": (
        "arange",
        "asarray",
        "empty",
        "eye",
        "fromfunction",
        "full",
        "linspace",
        "load_npy",
        "ones",
        "zeros",
    ),
    "api.planning": ("Plan", "load_plan", "plan"),
    "frontend.numpy.function": ("ArraySpec",),
    "frontend.numpy.layers": ("constrain",),
    "frontend.numpy.scans": ("scan",),
    "frontend.numpy.transforms": ("grad", "recompute", "value_and_grad"),
    "graph.patterns": ("pattern",),
    "mesh.dist_attr": ("DistAttr",),
    "mesh.process_mesh": ("ProcessMesh",),
    "planner.pipeline.stages": ("Pipeline",),
    "train.checkpoints.state": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "optim", "torch"):
        return importlib.import_module(f"spmd.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"spmd.{module}"), name))
    raise AttributeError(f"module 'spmd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


if launched_rank() is not None:
    from spmd.launch.exits import guard as _guard

    _guard()
