"""The options that say what a plan is chosen for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer

Auto = Annotated[bool, typer.Option("--auto", help="Search for the fastest layouts. Given ones are kept.")]
For = Annotated[
    str | None,
    typer.Option("--for", metavar="FRAMEWORK", help="Search within the layouts that torch, jax or paddle can express."),
]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="The most that a rank may hold, such as 80GB.")]
Cluster = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, a100, h100, or a TOML or JSON profile from spmd calibrate.")
]
TimeLimit = Annotated[float | None, typer.Option(metavar="SECONDS", help="About how long the search may take.")]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="float32, float64, float16 or bfloat16. By default float32; bfloat16 on GPUs."),
]


def profile_files(cluster: str | None) -> list[Path]:
    return [Path(cluster)] if cluster and os.path.isfile(cluster) else []


def planning(auto: bool, memory: str | None, cluster: str | None, time_limit: float | None) -> dict[str, Any]:
    """The keywords for `spmd.plan`. Bad ones are refused here, before any rank has started."""
    from spmd.api.choosing import goal_of

    goal_of(auto, memory, cluster, time_limit)
    return {"auto": auto, "memory": memory, "cluster": cluster, "time_limit": time_limit}
