"""Neural-network functions. Each runs on arrays as it stands, and is traced inside a planned function."""

from spmd.frontend.numpy.api.reductions import logsumexp
from spmd.frontend.numpy.experts import balancing_loss, mixture_of_experts
from spmd.frontend.numpy.layers import (
    Random,
    attention,
    conv2d,
    cross_entropy,
    embedding,
    gelu,
    group_norm,
    layer_norm,
    log_softmax,
    one_hot,
    relu,
    rms_norm,
    rotary,
    sigmoid,
    silu,
    softmax,
    squared_l2_norm,
    swiglu,
    top_k,
)
from spmd.train.parallel_layers import (
    column_parallel_linear,
    row_parallel_linear,
    vocab_parallel_cross_entropy,
    vocab_parallel_embedding,
)

__all__ = [
    "Random", "attention", "balancing_loss", "column_parallel_linear", "conv2d", "cross_entropy", "embedding", "gelu",
    "group_norm", "layer_norm", "log_softmax", "logsumexp", "mixture_of_experts", "one_hot", "relu", "rms_norm",
    "rotary", "row_parallel_linear", "sigmoid", "silu", "softmax", "squared_l2_norm", "swiglu", "top_k",
    "vocab_parallel_cross_entropy", "vocab_parallel_embedding",
]  # fmt: skip
