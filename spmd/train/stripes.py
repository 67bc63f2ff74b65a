"""Context parallelism: the sequence is dealt out in stripes, so that causal attention is equal work for all ranks."""

from __future__ import annotations

from spmd.mesh.factors import DimLayout, Factor, canonical
from spmd.mesh.process_mesh import ProcessMesh

# With stripes of w tokens, the last of n ranks has 2 w (n - 1) / seq more work than the first.
IMBALANCE = 0.01


def striped(seq: int, axis: str, mesh: ProcessMesh) -> DimLayout:
    """The widest stripes within `IMBALANCE`, or else single tokens. A length that does not divide is cut plainly."""
    share, rest = divmod(seq, mesh[axis])
    if rest:
        return canonical((Factor(seq, (axis,)),), mesh)
    widest = max(int(IMBALANCE * seq / 2 / max(mesh[axis] - 1, 1)), 1)
    width = next(width for width in range(widest, 0, -1) if share % width == 0)
    return canonical((Factor(share // width), Factor(mesh[axis], (axis,)), Factor(width)), mesh)
