"""Has Paddle lay out every tensor of an export, as each of its ranks in turn, and tells what each rank holds."""

import json
import os
import sys

import numpy as np
import paddle

from spmd.export.paddle import Layouts

with open(sys.argv[1]) as file:
    planned = json.load(file)
layouts, found = Layouts(sys.argv[1]), {}


def numbered(shape):
    return paddle.arange(np.prod(shape), dtype="float32").reshape(shape)


def ranges(local, shape):
    first, last = zip(*np.unravel_index(local.ravel()[[0, -1]].astype(int), shape))
    assert local.size == np.prod(np.subtract(last, first) + 1)
    return [[int(a), int(b) + 1] for a, b in zip(first, last)]


def model():
    """Layers with the plan's names. Paddle's `Linear` holds the transpose of Hugging Face's."""
    root = paddle.nn.Layer()
    for name, entry in planned["parameters"].items():
        layer, (*parents, last, _), value = root, name.split("."), numbered(entry["shape"])
        for parent in parents:
            layer = dict(layer.named_children()).get(parent) or layer.add_sublayer(parent, paddle.nn.Layer())
        if is_linear := last.endswith(("proj", "head")):
            leaf = paddle.nn.Linear(*entry["shape"][::-1], bias_attr=False)
        else:
            leaf = paddle.nn.Layer()
            leaf.weight = leaf.create_parameter(entry["shape"])
        layer.add_sublayer(last, leaf).weight.set_value(value.T.contiguous() if is_linear else value)
    return root


for rank in planned["mesh"]["ranks"]:
    os.environ["PADDLE_TRAINER_ID"] = str(rank)
    tensors = dict(layouts.apply(model(), transposed=True).named_parameters())
    for section in ("optimizer", "inputs", "activations"):
        tensors |= {name: layouts.shard(numbered(entry["shape"]), name) for name, entry in planned[section].items()}
    for section in ("parameters", "optimizer", "inputs", "activations"):
        for name, entry in planned[section].items():
            found.setdefault(name, []).append(ranges(tensors[name]._local_value().numpy(), entry["shape"]))
print(json.dumps(found))
