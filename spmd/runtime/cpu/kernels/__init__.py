"""Tuned kernels, each tested against its op's reference kernel. Importing this package registers them all."""

from spmd.runtime.cpu.kernels import (  # noqa: F401
    activation,
    attention,
    chain,
    copies,
    gemm,
    indexing,
    loss,
    normalization,
    optimizer,
    products,
    random,
    reduction,
    stencil,
)
