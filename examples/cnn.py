"""A training step of a small convolutional network, with images split by batch and by rows.

spmd check examples/cnn.py:cnn --mesh dp=2,rows=2
"""

import numpy as np

import spmd
from spmd import nn


def loss(params, images, labels):
    x = nn.relu(nn.conv2d(images, params["conv1"], params["bias1"], padding=1))
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels, height // 2, 2, width // 2, 2).max((3, 5))
    x = nn.relu(nn.group_norm(nn.conv2d(x, params["conv2"], padding=1), 4))
    return nn.cross_entropy(x.mean((2, 3)) @ params["head"], labels)


def cnn(params, images, labels):
    value, grads = spmd.value_and_grad(loss)(params, images, labels)
    return value, {name: params[name] - 0.1 * grads[name] for name in params}


def cnn_args():
    rng = np.random.default_rng(0)
    shapes = {"conv1": (8, 3, 3, 3), "bias1": (8,), "conv2": (16, 8, 3, 3), "head": (16, 10)}
    params = {name: 0.2 * rng.normal(size=shape) for name, shape in shapes.items()}
    return [params, rng.normal(size=(6, 3, 32, 32)), rng.integers(10, size=6)]


cnn_layouts = {"images": "dp,_,rows,_"}
