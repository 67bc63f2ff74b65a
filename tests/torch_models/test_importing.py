"""Exported modules give PyTorch's values and gradients, on virtual ranks."""

import numpy as np
import pytest
import torch
from commands import facts
from comparing import Applied, assert_like_torch
from torch import nn
from torch.nn import functional as F

import spmd
from spmd.frontend.torch.modules import ModuleCall
from support import ROOT


def written(x):
    y = x.clone()
    y[:, 0].mul_(2)
    y.transpose(1, 2)[0, 1:3] = 0
    return y.masked_fill_(y > 1, 5)


def partly_without_gradients(x):
    with torch.no_grad():
        top = torch.stack([x, 2 * x]).amax(0)
    return x * top + x.data * x.sin()


def turned(x):
    z, turns = torch.view_as_complex(x.unflatten(-1, (3, 2))), torch.polar(x[0, 0, :, 3:].exp(), x[1, 1, :, :3])
    w = (z * turns[None] * 0.5 - turns.conj() * (2 + 1j)) * x[..., :1] + torch.complex(x[..., :3], x[0, 0, 0, 3:])
    return torch.view_as_real(torch.cat([w[:, [1, 0]], 1 - w[:, :1]], 1).mT), (w + x[..., :3]).sum(1).imag


LABELS, CLASS_WEIGHTS = torch.tensor([0, 2, -100, 1]), torch.tensor([1.0, 2.0, 0.5])
FUNCTIONS = {
    "activations": lambda x: [F.gelu(3 * x), F.elu(x), F.hardswish(x), F.softplus(x), x.clamp(-1, 0.5), x.erf()],
    "writes": written,
    "no_grad": partly_without_gradients,
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False) * x,
    "detach": lambda x: x * x.detach(),
    "promotion": lambda x: [(x > 0) * 2.5, x.long() / 2, x.long().div(2, rounding_mode="trunc"), x.double() + x],
    "reductions": lambda x: [x.var((1, 2)), x.max(2).values, x.topk(2, 3).values, F.normalize(x), x.logsumexp(1)],
    "indexing": lambda x: [x[:, [2, 0], :, [1, 1]], x.scatter_add(3, x.argsort(3) // 2, x), F.pad(x, (2, -1), value=3)],
    "pooling": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1),
        F.adaptive_avg_pool2d(x, 4),
        F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1),
        F.adaptive_avg_pool1d(x[0].mT, 1),
    ],
    "resizing": lambda x: [
        *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
        F.interpolate(x[None], (4, 2, 7), mode="trilinear", align_corners=True),
        F.grid_sample(x, x[..., :2].sin() * 1.2, align_corners=False),
    ],
    "convolutions": lambda x: [
        F.conv_transpose2d(x, x[:3, :2, :3, :2], x[0, 0, 0], (2, 1), 1, (1, 0), 3),
        F.conv3d(x[None], x[None, :, :2, :2, :3], padding=1),
        F.max_pool3d(x, 2, 1),
    ],
    "masks": lambda x: [x.masked_scatter(x > 0, x.flip(0)), x.index_put((x[:, 0, 0, 0] > 0,), x[0, 0, 0, 0])],
    "bags": lambda x: F.embedding_bag(LABELS.abs() % 5, x[0, 0], torch.tensor([0, 3, 3])),
    "distances": lambda x: [torch.cdist(x, x[:, :, :2] + 1, 3), F.pdist(x[0, 0]), x.unfold(3, 3, 2)],
    "norms": lambda x: [F.group_norm(x, 3), F.layer_norm(x, (5, 6)), F.rms_norm(x, (6,)), F.instance_norm(x)],
    "running": lambda x: [*x.cummax(2), *x.round().cummin(-1), (x.round() + x * (x > 0)).cumprod(1)],
    "searching": lambda x: [
        x * torch.searchsorted(x.round().sort().values, x.flip(0).round()),
        torch.searchsorted(x[0, 0, :, 0].round(), x.round(), side="right", sorter=x[0, 0, :, 0].argsort()),
    ],
    "complex": turned,
    "fewer queries": lambda x: F.scaled_dot_product_attention(x[:, :, :2], x, x, is_causal=True),
    "shared keys": lambda x: F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:2], x[0, 0, :, :5], enable_gqa=True),
    "class weights": lambda x: F.cross_entropy(x[:, :, 0, 0], LABELS, CLASS_WEIGHTS, label_smoothing=0.1),
    "soft labels": lambda x: F.cross_entropy(x, (-x.detach()).softmax(1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ops(name):
    torch.manual_seed(0)
    assert_like_torch(Applied(FUNCTIONS[name]), {"x": torch.randn(4, 3, 5, 6, requires_grad=True)}, 1e-5)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


class Assigning(nn.BatchNorm1d):
    def forward(self, x):
        self.running_mean = self.running_mean + 1
        return x


SEEN = []


def hooked(register):
    register((model := nn.Sequential(nn.Linear(3, 3), nn.Tanh()))[1])
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Assigning(3), "sets running_mean"),
        (Applied(Reversed.apply), "backward pass of its own, ReversedBackward"),
        (Applied(lambda x: ((y := 2 * x).register_hook(torch.neg), y)[1]), "register_hook"),
        (hooked(lambda x: x.register_full_backward_hook(lambda _, dx, dy: (-dx[0],))), "backward pass of its own"),
        (hooked(lambda x: x.register_forward_hook(lambda _, x, y: SEEN.append(y))), "changes a variable outside"),
        (Applied(lambda x: torch.complex(x, x).exp().real), "no rule for aten.exp.default of complex"),
        (Applied(lambda x: torch.complex(x, x)), "returns or stores a complex tensor"),
        (Applied(lambda x: x[: (x > 0).sum().item()].sum()), "makes a shape from"),
        (Applied(lambda x: x * np.random.rand()), "draws from np.random"),
        (Applied(lambda x: (torch._assert_async(x.sum() > 0, "no"), x)[1]), "no rule for aten._assert_async"),
    ],
)
def test_what_an_export_would_lose_is_refused(model, message):
    with pytest.raises(spmd.Error, match=message):
        ModuleCall(model, model.forward, {"0": torch.ones(2, 3, requires_grad=True)})


def test_a_parameter_that_only_lends_its_shape_or_its_order_gets_no_gradient():
    model = nn.Linear(3, 3)
    model.forward = lambda x: x * torch.ones_like(model.weight) + model.bias.argsort()
    assert_like_torch(model, {"x": torch.randn(3, 3, requires_grad=True)})


@pytest.mark.parametrize("keep", [nn.Module.register_buffer, setattr])
def test_a_table_of_complex_rotations(keep):
    keep(model := nn.Linear(6, 6), "turns", torch.polar(torch.ones(4, 3), torch.randn(4, 3)))
    model.forward = lambda x: torch.view_as_real(torch.view_as_complex((x @ model.weight).view(4, 3, 2)) * model.turns)
    assert_like_torch(model, {"x": torch.randn(4, 6)})


def test_a_number_is_not_rounded_to_half_precision():
    x = torch.arange(64, dtype=torch.bfloat16).requires_grad_()
    assert_like_torch(Applied(lambda x: x * 1.003), {"x": x}, 0)


def test_the_command_line_plans_a_module():
    plan = facts(f"plan {ROOT}/examples/torch_module.py:model --mesh x=2 --layout inputs.0=x,_")
    assert ("all_reduce", [1024, 256]) in [(c["kind"], c["shape"]) for c in plan["collectives"]]
