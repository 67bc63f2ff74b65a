"""The built-in ops, by family. Importing this package declares them all."""

from spmd.rules.ops import (
    activation,
    attention,
    chain,
    contraction,
    creation,
    elementwise,
    experts,
    gemm,
    indexing,
    loss,
    masked_attention,
    normalization,
    optimizer,
    random,
    reduction,
    shape,
    stencil,
    window,
)  # fmt: skip

__all__ = [
    "activation", "attention", "chain", "contraction", "creation", "elementwise", "experts", "gemm", "indexing",
    "loss", "masked_attention", "normalization", "optimizer", "random", "reduction", "shape", "stencil",
    "window",
]  # fmt: skip
