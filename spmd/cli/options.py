"""The options that several commands share, and how their text is read."""

from __future__ import annotations

import re
from typing import Annotated, Any

import typer

from spmd.errors import Error

_MESH = typer.Option(metavar="AXES", help="The process mesh, such as dp=2,tp=4.")
Mesh = Annotated[str, _MESH]
OptionalMesh = Annotated[str | None, _MESH]
Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON on stdout, and all else on stderr.")]
Virtual = Annotated[bool, typer.Option("--virtual", help="Run on virtual ranks in this process, without MPI.")]
Strategy = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help="dp, zero, fsdp, hsdp, tp, sp, cp, ep or pp, joined by +; or auto. By default, what the axes' names say.",
    ),
]
Batch = Annotated[int, typer.Option(min=1, max=2**24, help="Sequences per step, over all ranks.")]
Seq = Annotated[int | None, typer.Option(min=1, help="Tokens per sequence. By default 128, or all the model has.")]
Dtype = Annotated[
    str, typer.Option(metavar="NAME", help="float32, float64, or bfloat16 or float16 over float32 master weights.")
]
Dropout = Annotated[float | None, typer.Option(help="One dropout rate, in place of the config's.")]
GradDtype = Annotated[
    str | None, typer.Option(metavar="NAME", help="What micro-batches' gradients are added up in. By default float32.")
]
Freeze = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Parameters to leave as they are.")]
Lora = Annotated[
    int,
    typer.Option(min=0, max=4096, metavar="RANK", show_default=False, help="Train only adapters of this rank (LoRA)."),
]
LoraAlpha = Annotated[
    float | None, typer.Option(help="An adapter's result is scaled by this over its rank. By default, twice the rank.")
]
LoraTargets = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="The modules that get adapters, such as q_proj. By default all linear layers."),
]
Args = Annotated[
    list[str] | None,
    typer.Option("--arg", metavar="NAME=SHAPE[:DTYPE]", help="A function's argument, such as x=batch,16:float64."),
]
Layouts = Annotated[
    list[str] | None,
    typer.Option("--layout", metavar="NAME=LAYOUT", help="An argument's layout, such as x=dp,_."),
]
OutLayouts = Annotated[
    list[str] | None, typer.Option("--out-layout", metavar="[NAME=]LAYOUT", help="A result's layout.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse a NumPy function that has no rule.")]
Fuse = Annotated[bool, typer.Option("--fuse/--no-fuse", help="Apply the pattern rewrites.")]


def pairs(entries: list[str] | None, flag: str, example: str) -> dict[str, str]:
    found = {}
    for entry in entries or ():
        name, equals, value = entry.partition("=")
        if not equals or not name.strip():
            raise Error(f"Cannot read {flag} {entry!r}. Write it like {flag} {example}.")
        found[name.strip()] = value.strip()
    return found


def shape_and_dtype(text: str, default: str = "float32") -> tuple[tuple[int | str, ...], str]:
    """Reads `8,16`, `8x16` or `batch,16:int32`."""
    sizes, _, dtype = text.partition(":")
    sizes = sizes.strip().strip("()[]")
    entries = (
        [entry.strip() for entry in re.split(r",|(?<=[0-9])\s*x\s*(?=[0-9])", sizes.rstrip(", "))] if sizes else []
    )
    if not all(re.fullmatch(r"[0-9]{1,15}|[A-Za-z]\w*", entry, re.ASCII) for entry in entries):
        raise Error(f"Cannot read the shape {text!r}. Write it like 8,16 or 8,16:float64.")
    return tuple(int(entry) if entry.isdigit() else entry for entry in entries), dtype.strip() or default


def fixed_shape(text: str) -> tuple[tuple[int, ...], str]:
    shape, dtype = shape_and_dtype(text)
    if not all(isinstance(size, int) for size in shape):
        raise Error(f"The shape {text!r} has a name in it. Give numbers here, such as 8,16.")
    return tuple(map(int, shape)), dtype


Auto = Annotated[bool, typer.Option("--auto", help="Search for the fastest layouts. Given ones are kept.")]
For = Annotated[
    str | None,
    typer.Option("--for", metavar="FRAMEWORK", help="Search within the layouts that torch, jax or paddle can express."),
]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="The most that a rank may hold, such as 80GB.")]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cpu, a100, h100, h200, b200, gb200, mi300x, or a TOML or JSON profile."),
]
TimeLimit = Annotated[float | None, typer.Option(metavar="SECONDS", help="About how long the search may take.")]
PlanDtype = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="float32, float64, float16, bfloat16 or fp8. By default float32; bfloat16 on GPUs."
    ),
]


def planning(auto: bool, memory: str | None, cluster: str | None, time_limit: float | None) -> dict[str, Any]:
    """The keywords for `spmd.plan`. Bad ones are refused here, before any rank has started."""
    from spmd.api.choosing import goal_of

    goal_of(auto, memory, cluster, time_limit)
    return {"auto": auto, "memory": memory, "cluster": cluster, "time_limit": time_limit}


Accumulate = Annotated[
    int,
    typer.Option(
        "--accumulate",
        "--micro-batches",
        min=0,
        max=2**24,
        metavar="N",
        show_default=False,
        help="Cut each batch into this many micro-batches. By default 1, or up to 4 for each pipeline stage.",
    ),
]
Interleave = Annotated[
    int, typer.Option(min=1, max=4096, metavar="N", help="Chunks of the model on each pipeline stage. 1 is 1F1B.")
]
StageLayers = Annotated[
    str | None,
    typer.Option(metavar="N,N,...", help="The layers of each pipeline chunk. By default, cut by cost and memory."),
]
Recompute = Annotated[
    str, typer.Option(metavar="NAME", help="What the backward pass computes again: none, selective, alternate or full.")
]
