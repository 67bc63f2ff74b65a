"""Holds an exported module against PyTorch, on virtual ranks."""

import numpy as np
import torch
from torch import nn

import spmd
from spmd.frontend.torch.modules import ModuleCall
from spmd.frontend.torch.tensors import as_array, tensors_in


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_like_torch(model, inputs, tolerance=1e-4):
    call = ModuleCall(model, model.forward, inputs)
    state = [{name: as_array(x).copy() for name, x in side.items()} for side in (call.parameters, call.buffers, inputs)]
    outputs = tensors_in({"out": model(**inputs)})
    output_grads = {name: torch.randn_like(outputs[name]) for name in call.usually_differentiated}
    torch.autograd.backward([outputs[name] for name in output_grads], [*output_grads.values()])
    args = *state, {name: as_array(x) for name, x in output_grads.items()}, np.int64(0)
    with np.errstate(all="ignore"):
        found = spmd.plan(call.step, *args, mesh="x=2", layouts={"inputs": "x,..."}, strict=True)(*args)
    sources = tensors_in({"params": call.parameters, "inputs": inputs})
    grads = {name: x.grad for name, x in sources.items() if x.grad is not None}
    for kind, wanted in {
        "outputs": outputs,
        "grads": grads,
        "buffers": {x: call.buffers[x] for x in call.written},
    }.items():
        assert found.get(kind, {}).keys() == wanted.keys()
        largest = max([float(x.detach().double().abs().max()) for x in wanted.values()], default=0)
        for name, x in wanted.items():
            ours, theirs = np.asarray(found[kind][name]), as_array(x)
            assert ours.dtype == theirs.dtype
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 0, tolerance * largest, err_msg=name)
    return call
