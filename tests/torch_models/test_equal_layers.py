"""Equal layers are traced once, and layers that only look equal are not taken for each other."""

import pytest
import torch
from comparing import assert_like_torch
from torch import nn
from torch.nn import functional as F

import spmd
from spmd.frontend.torch import equal_layers, exporting
from spmd.frontend.torch.modules import ModuleCall


class Layer(nn.Module):
    def __init__(self, number, function):
        super().__init__()
        self.number, self.function, self.linear = number, function, nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, notes):
        return self.function(self, x, notes)


class Stack(nn.Module):
    def __init__(self, function, count=6):
        super().__init__()
        self.layers = nn.ModuleList(Layer(number, function) for number in range(count))

    def forward(self, x):
        notes, x = [], 2 * x
        inputs = [x]
        for layer in self.layers:
            inputs.append(layer(inputs[-1], notes))
        inputs[-1].mul_(0.5)
        return sum(inputs) + sum(notes)


def noted(layer, x, notes):
    notes.append(layer.linear.weight.sum())
    return layer.linear(x)


def counted(layer, x, notes):
    layer.calls.add_(layer.number)
    return layer.linear(x) + layer.calls


def frozen(layer, x, notes):
    with torch.set_grad_enabled(layer.number != 2):
        y = layer.linear(x)
    return x + y


def ended_early(layer, x, notes):
    y = layer.linear(x)
    return y if layer.number == 3 else y.sin()


TABLE = torch.arange(4.0)
# By name: what a layer does, and how many of the six are traced, or None if the module is exported whole.
CASES = {
    "equal": (lambda layer, x, _: layer.linear(x).tanh() + x, 1),
    "two kinds": (lambda layer, x, _: layer.linear(x) * (1 + layer.number % 2), 2),
    "all different": (lambda layer, x, _: layer.linear(x) / (1 + layer.number), None),
    "one without gradients": (frozen, 2),
    "one ends early": (ended_early, 2),
    "a value leaves by the side": (noted, None),
    "a buffer is written": (counted, None),
    "the input is written": (lambda layer, x, _: x.add_(1) + layer.linear.bias, None),
    "the result is a view": (lambda layer, x, _: x[:] if layer.number else layer.linear(x), None),
    "a tensor from outside": (lambda layer, x, _: layer.linear(x) + TABLE, None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stack_gives_what_torch_does(name, monkeypatch):
    function, expected = CASES[name]
    traced, exports, enter, program = [], [], equal_layers.enter, exporting._program
    monkeypatch.setattr(equal_layers, "enter", lambda given: (traced.append(1), enter(given))[1])
    monkeypatch.setattr(exporting, "_program", lambda *x: (traced.clear(), exports.append(1), program(*x))[2])
    torch.manual_seed(0)
    call = assert_like_torch(Stack(function), {"x": torch.randn(2, 4, requires_grad=True)}, 1e-5)
    assert (len(traced) or None) == expected
    assert expected is None or len(exports) == expected
    assert expected is None or {f"layers.{n}.linear" for n in (0, 3, 5)} <= {x.module for x in call.exported.calls}


def test_each_layer_draws_its_own_numbers():
    model = Stack(lambda layer, x, _: F.dropout(layer.linear(x)))
    calls = ModuleCall(model, model.forward, {"0": torch.ones(2, 4)}).exported.calls
    assert sum(x.is_random for x in calls) == 6


class Unordered(nn.Module):
    """As if it went through a set of strings, whose order differs between processes."""

    def __init__(self, order):
        super().__init__()
        self.order, self.parts = order, nn.ModuleDict({name: nn.Linear(4, 4) for name in order})
        for name in order:
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        found = {name: self.parts[name](x) * getattr(self, name).cos() for name in self.order}
        return found | {"loss": (found["a"] - found["b"]).sum()}


def test_the_order_of_a_set_does_not_change_the_export():
    calls = [ModuleCall(x, x.forward, {"0": torch.ones(2, 4)}) for x in map(Unordered, ("ab", "ba"))]
    first, second = (str(spmd.plan(x.step, *x.arguments(["out.loss"]), mesh="x=2")) for x in calls)
    assert first == second and [*calls[0].buffers] == [*calls[1].buffers]
