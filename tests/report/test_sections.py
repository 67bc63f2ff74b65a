import numpy as np
import pytest

import spmd
from spmd.report.sections import sections_of


def stack(p, x):
    for layer in p["layers"]:
        x = np.tanh(x @ layer["up"]) @ layer["down"] + x
    return x


def folded(layers, layouts):
    w = spmd.ArraySpec((8, 8), "float32")
    params = {"layers": [{"up": w, "down": w} for _ in range(layers)]}
    view = spmd.plan(stack, params, w, mesh="tp=2", layouts={"x": "_,_", **layouts}, fuse=False)._view
    sections = sections_of(view)
    assert [row for x in sections for row in range(x.first, x.stop)] == list(range(len(view.rows)))
    return [[int(name.split(".")[1]) for name in x.layers] for x in sections if x.times > 1]


@pytest.mark.parametrize("layers", [4, 40])
def test_layers_that_are_alike_fold_into_one(layers):
    assert folded(layers, {"p": "_,_"}) == [list(range(layers))]


def test_a_layer_in_other_layouts_is_not_hidden_in_a_fold():
    assert folded(13, {"p": "_,_", "p.layers.6.up": "_,tp", "p.layers.6.down": "tp,_"})[0] == list(range(6))
    assert all(6 not in fold for fold in folded(13, {"p": "_,_", "p.layers.6.up": "_,tp"}))
