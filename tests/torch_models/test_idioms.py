"""What models write out becomes one op, and what only resembles that keeps its value."""

from collections import Counter

import architectures
import pytest
import torch
from comparing import Applied, assert_like_torch
from torch.nn import functional as F

from spmd.frontend.torch.modules import ModuleCall


@pytest.mark.parametrize(("name", "norms", "window"), [("mistral", 5, 3), ("gemma3", 13, 3), ("olmo2", 9, 0)])
def test_a_model_in_half_precision_has_nothing_written_out(name, norms, window):
    model, batch = architectures.built(name)
    calls = ModuleCall(model.bfloat16(), model.forward, batch).exported.calls
    counts = Counter(x.name for x in calls)
    assert (counts["rms"], counts["rotate"], counts["token_loss"]) == (norms, 4, 1)
    assert not {"rsqrt", "neg", "expand", "silu", "le"} & {*counts}
    _, keys, _, *rules = next(x for x in calls if x.name == "attention").args
    assert (keys.shape[2], *rules[:3]) == (2, [], window, True)


def attention(mask):
    def function(x):
        places = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask(places[:, None], places, x))

    return function


def crossed(x, cut=3):
    return torch.cat([-x[..., cut:], x[..., :cut]], -1)


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


# By name: a function, a call, and whether that is in its export.
CASES = {
    "causal": (attention(lambda q, k, x: q >= k), "ge", False),
    "window and padding": (attention(lambda q, k, x: (k <= q) & (k > q - 2) & (x[:, :1, :1, 1:] > -1)), "le", False),
    "by tril": (attention(lambda q, k, x: torch.ones(5, 5, dtype=bool).tril()), "tril", False),
    "strictly earlier": (attention(lambda q, k, x: k < q), "lt", True),
    "later": (attention(lambda q, k, x: q <= k), "le", True),
    "chunks": (attention(lambda q, k, x: (k <= q) & (k // 2 == q // 2)), "eq", True),
    "by row": (attention(lambda q, k, x: k <= q + torch.arange(4).view(4, 1, 1, 1)), "le", True),
    "rotation by trained tables": (lambda x: x * x[0].cos() + crossed(x) * x[:1, :, :1].sin(), "rotate", True),
    "unequal halves": (lambda x: x * x.cos() + crossed(x, 2) * x.sin(), "rotate", False),
    "scaled sum": (lambda x: torch.add(x * x.cos(), crossed(x) * x.sin(), alpha=2), "rotate", False),
    "norm": (lambda x: x[0, 0, 0] * (x * (mean_square(x) + 0.1).rsqrt()), "rms", True),
    "norm of another dim": (lambda x: x * (mean_square(x, 1) + 0.1).rsqrt(), "rms", False),
    "norm of another value": (lambda x: x * (mean_square(x + 1) + 0.1).rsqrt(), "rms", False),
}


@pytest.mark.parametrize("name", CASES)
def test_an_idiom_keeps_its_value(name):
    function, op, is_there = CASES[name]
    torch.manual_seed(0)
    call = assert_like_torch(Applied(function), {"x": torch.randn(4, 3, 5, 6, requires_grad=True)}, 1e-5)
    assert (op in {x.name for x in call.exported.calls}) == is_there
