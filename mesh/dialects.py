"""Which layouts other frameworks can express."""

from __future__ import annotations

from typing import NamedTuple

from spmd.errors import Error, suggest
from spmd.mesh.dist_attr import DistAttr


class Dialect(NamedTuple):
    """All of them cut a dim into consecutive chunks.

    uneven: the last chunks may be smaller.
    reordered: the axes that split one dim may come in another order than the mesh's.
    only_ends: it holds only arguments and results, and the values between them are ours.
    """

    title: str
    uneven: bool
    reordered: bool
    only_ends: bool = False

    def objection(self, layout: DistAttr) -> str:
        """Why it cannot express the layout's splits, or nothing if it can."""
        for number, (factor, *others) in enumerate(layout.dims):
            count = layout.mesh.count(factor.axes)
            if others or factor.spans:
                return f"cannot split dim {number} by groups or ranges"
            if factor.size % count and not self.uneven:
                return f"cannot split dim {number}, of size {factor.size}, into {count} unequal blocks"
            if factor.axes != layout.mesh.ordered(factor.axes) and not self.reordered:
                return f"splits dim {number} over several axes only in the mesh's order"
        return ""


DIALECTS = {
    "torch": Dialect("DTensor", uneven=True, reordered=False),
    "jax": Dialect("JAX", uneven=False, reordered=True),
    "paddle": Dialect("PaddlePaddle", uneven=False, reordered=True),
}


def dialect_named(name: str) -> Dialect:
    if name not in DIALECTS:
        raise Error(f"{name!r} is no framework that spmd exports to. {suggest(name, DIALECTS)}")
    return DIALECTS[name]
