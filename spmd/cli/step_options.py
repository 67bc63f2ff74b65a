"""The options that say how a training step is cut up and what it keeps."""

from __future__ import annotations

from typing import Annotated

import typer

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
