"""The built-in ops, by family. Importing this package declares them all.

To add one:

1. Declare it in the file of its family under `rules/ops/`, with `@op` from `rules/op.py`. That `Op` class lists what a
  declaration can say, such as FLOPs, the `gain` by which it scales a part, and an `example` that draws test operands.
  `Rule` in `rules/signature.py` adds windowed and staged factors. `sigmoid` in `rules/ops/activation.py` is a short
  model.
2. Offer it: map a NumPy function to it under `spmd/frontend/numpy/api/`, or name it in `spmd/nn.py`.
3. Look at its strategies with `spmd rule NAME`, and write the table of ops again with `python -m spmd.report.ops_page >
  docs/ops.md`.
4. Run `pytest tests/rules/test_declarations.py -k NAME`. Being declared gives it the tests of its strategies and its
  gradient.

No other file names the op. Propagation, the search and the cost model all read the declaration. It runs by its NumPy
kernel, unless a backend registers a faster one, as the files of `spmd/runtime/cpu/kernels/` do with `@kernel_for(op)`.
"""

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
