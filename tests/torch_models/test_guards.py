"""Whatever a module's forward reads besides its tensors, a change in it leads to a new export."""

import functools
import sys
import types

import pytest
import torch
from torch import nn

from spmd.frontend.torch.guards import kind_of_call

SETTINGS = sys.modules.setdefault("settings_of_a_user", types.ModuleType("settings_of_a_user"))
SETTINGS.__file__, SETTINGS.gain, SETTINGS.step = __file__, 1.0, 0
OF_HELPER, OF_PROPERTY, OF_CALLBACK, OF_LOGGING = 1.0, 1.0, 1.0, 1.0
NESTED = {"a": [{"b": [{"c": [1.0]}]}]}


def with_default(x, gain=1.0):
    return x * gain


class Scaling:
    gain = 1.0

    def __call__(self, x):
        return x * self.gain


class Reading(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.callbacks, self.scaling = [functools.partial(lambda x: x * OF_CALLBACK)], Scaling()

    @property
    def gain(self):
        return OF_PROPERTY

    def helper(self, x):
        return x * OF_HELPER

    def log(self):
        return OF_LOGGING, SETTINGS.step

    def forward(self, x):
        x = self.scaling(self.callbacks[0](self.helper(with_default(x))))
        return x * SETTINGS.gain * self.gain * self.shared * NESTED["a"][0]["b"][0]["c"][0]


CHANGES = {
    "another module's attribute": lambda patch: patch.setattr(SETTINGS, "gain", 2.0),
    "a method's global": lambda patch: patch.setitem(globals(), "OF_HELPER", 2.0),
    "a property's global": lambda patch: patch.setitem(globals(), "OF_PROPERTY", 2.0),
    "a callback's global": lambda patch: patch.setitem(globals(), "OF_CALLBACK", 2.0),
    "a class attribute": lambda patch: patch.setattr(Reading, "shared", 2.0),
    "a helper's class attribute": lambda patch: patch.setattr(Scaling, "gain", 2.0),
    "a default": lambda patch: patch.setattr(with_default, "__defaults__", (2.0,)),
    "a deep item": lambda patch: patch.setitem(NESTED["a"][0]["b"][0], "c", [2.0]),
    "a method": lambda patch: patch.setattr(Reading, "helper", lambda self, x: -x),
    "nothing that it reads": lambda patch: (
        patch.setitem(globals(), "OF_LOGGING", 2),
        patch.setattr(SETTINGS, "step", 1),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_kind_of_call_changes_when_the_result_does(name, monkeypatch):
    model, x = Reading(), torch.ones(())
    kind, result = kind_of_call(model, model.forward, {"0": x}), model(x)
    CHANGES[name](monkeypatch)
    assert (kind_of_call(model, model.forward, {"0": x}) == kind) == bool(model(x) == result) == ("nothing" in name)
