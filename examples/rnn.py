"""The gradient of a recurrent network, whose time steps are a scan.

spmd check examples/rnn.py:gradient --mesh dp=2
"""

import numpy as np

import spmd


def loss(params, xs, targets):
    def step(h, x):
        h = np.tanh(h @ params["hidden"] + x @ params["input"])
        return h, h @ params["output"]

    _, ys = spmd.scan(step, np.zeros((xs.shape[1], 32)), xs)
    return np.mean((ys - targets) ** 2)


def gradient(params, xs, targets):
    return spmd.grad(loss)(params, xs, targets)


def gradient_args():
    rng = np.random.default_rng(0)
    shapes = {"hidden": (32, 32), "input": (8, 32), "output": (32, 4)}
    params = {name: rng.normal(size=shape) / 8 for name, shape in shapes.items()}
    return params, rng.normal(size=(200, 16, 8)), rng.normal(size=(200, 16, 4))


gradient_layouts = {"xs": "_,dp,_", "targets": "_,dp,_"}
