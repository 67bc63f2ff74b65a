"""A two-layer perceptron, with the batch split over `dp` and the hidden units over `tp`.

spmd plan  examples/mlp.py:mlp --mesh dp=2,tp=2
spmd check examples/mlp.py:mlp --mesh dp=2,tp=2
"""

import numpy as np


def mlp(x, w1, w2):
    return np.maximum(x @ w1, 0) @ w2


def mlp_args():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in ((64, 128), (128, 512), (512, 128))]


mlp_layouts = {"x": "dp,_", "w1": "_,tp"}
