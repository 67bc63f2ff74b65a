"""Neural-network functions. Each runs on arrays as it stands, and is traced inside a planned function."""

from spmd.rules.layers import (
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
from spmd.rules.numpy_api.reductions import logsumexp

__all__ = [
    "Random", "attention", "conv2d", "cross_entropy", "embedding", "gelu", "group_norm", "layer_norm",
    "log_softmax", "logsumexp", "one_hot", "relu", "rms_norm", "rotary", "sigmoid", "silu", "softmax",
    "squared_l2_norm", "swiglu", "top_k",
]  # fmt: skip
