"""The built-in ops, by family. Importing this package declares them all."""

from spmd.rules.ops import (
    activation,
    attention,
    chain,
    contraction,
    creation,
    elementwise,
    gemm,
    indexing,
    loss,
    masked_attention,
    normalization,
    optimizer,
    ordering,
    random,
    reduction,
    rotary,
    shape,
    window,
)

__all__ = [
    "activation", "attention", "chain", "contraction", "creation", "elementwise", "gemm", "indexing", "loss",
    "masked_attention", "normalization", "optimizer", "ordering", "random", "reduction", "rotary", "shape", "window",
]  # fmt: skip
