"""Holds every function of `spmd.nn`, and its gradient, against PyTorch on extreme inputs in four dtypes.

    python benchmarks/nn_extremes.py [--only GLOB] [--dtype NAME] [--quick] [--show VERDICT]

Each float operand in turn, and then the result's gradient, takes each kind of values in `extremes`. Each function
runs on arrays, in a plan on one rank, and in plans on three ranks that split each dim of each float operand.
`--quick` keeps only the split of the first operand's last dim. A comparison is of one result or one gradient:

agree      Every element is PyTorch's in the same dtype, NaN and infinities included, up to rounding.
exact      Some elements are not PyTorch's, but are the exact result or its limit, up to rounding. PyTorch has then
           overflowed, rounded more, or multiplied a value that has no weight by zero. The exact result is PyTorch's
           in float64. Numbers too large for that, and infinities, are shrunk twice, and the results extrapolated.
nonfinite  Some elements are NaN in one and infinite in the other.
order      Some of our elements overflow, in a sum of products with a factor that is within HEADROOM of the largest
           float32 or float64. The order of the terms decides there.
disagree   Anything else. The exit status is then 1, as it is if a function has no case.

Rounding is ULPS ulps of the dtype, plus WIDE_ULPS ulps of the dtype that the work is done in, which is at least
float32. The first are ulps of each element of a result. The second, and both in a gradient, are of the largest element
that it is computed with. To that is added SLACK times what the exact result moves when the operands move by a wide
ulp. Logits do not move, and the equal values of a norm's input stay equal.

A row-parallel product in bfloat16 sends each rank's part in bfloat16, as Megatron does, and so rounds once more than
PyTorch on one device. Its result is also allowed half an ulp of the sum of its terms' magnitudes.

One difference is meant: the mean loss over no labels is 0, where PyTorch's is NaN.
"""

import argparse
import fnmatch
import json
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import spmd
from spmd import nn

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32, "float64": np.float64}
VERDICTS = ("agree", "exact", "nonfinite", "order", "disagree")
ULPS, WIDE_ULPS, SLACK, HEADROOM = 2, 32, 8, 64
MESH = "tp=3"
# Powers of two: above the first a number counts as huge, and it is shrunk to each of the others.
HUGE, SHRUNK = 200, (160, 140)


@dataclass
class Case:
    """`ours` and `theirs` take floats of these `shapes`, which are differentiated, and then the `given` arrays."""

    name: str
    ours: Callable
    theirs: Callable
    shapes: list
    given: list = field(default_factory=list)
    # The same function in a form that float64 computes well, if `theirs` is not.
    exact: Callable | None = None
    is_elementwise: bool = False
    # What its first operand is, if it is not one factor of a sum of products: "logits" or "values".
    first: str = "factor"
    # Its layouts are its own, on MESH.
    is_parallel: bool = False

    @property
    def function(self):
        return self.name.split()[0]


def extremes(noise, dtype):
    """By name, arrays like `noise`, which lies within 4 of zero."""
    info = ml_dtypes.finfo(dtype)
    most, least, eps = float(info.max), float(info.smallest_normal), float(info.eps)
    place = np.arange(noise.size).reshape(noise.shape)
    row = place // max(noise.shape[-1], 1) if noise.ndim else place
    sizes = np.geomspace(max(least, 1e-40), min(most / 128, 1e40), noise.size)
    return {
        "ordinary": noise,
        "tens": noise * 10,
        "thousands": noise * 1000,
        "squares overflow": noise * 4 * math.sqrt(most),
        "huge": noise * (most / 4096),
        "nearly the largest": noise * (most / 8),
        "every size": np.sign(noise) * sizes.reshape(noise.shape),
        "tiny": noise * least * 16,
        "subnormal": noise * least / 16,
        "offset": noise + 1 / math.sqrt(eps),
        "large offset": noise * 4 - 1 / eps,
        "zero": noise * 0,
        "constant": noise * 0 + 12345.678,
        "large constant": noise * 0 - math.sqrt(most) / 70,
        "constant rows": (row + 0.1) / eps / 300,
        "an infinity": np.where(place == noise.size // 2, np.inf, noise),
        "some -inf": np.where(place % 5 == 1, -np.inf, noise),
        "a row of -inf": np.where(row == 1, -np.inf, noise),
        "a row of the lowest": np.where(row == 1, -most, noise),
        "a NaN": np.where(place == noise.size // 2, np.nan, noise),
    }


def logsumexp(x, dim, keepdim=False):
    """PyTorch's gradient subtracts the rounded result from `x`, which loses what a large offset hides."""
    top = x.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    y = torch.logsumexp(x - top, dim, keepdim=True) + top
    return y if keepdim else y.squeeze(dim)


def activations():
    gelu = partial(functional.gelu, approximate="tanh")
    for shape in ((3, 37), (0, 3)):
        for name, theirs in (
            ("relu", torch.relu),
            ("gelu", gelu),
            ("sigmoid", torch.sigmoid),
            ("silu", functional.silu),
        ):
            yield Case(f"{name} {shape}", getattr(nn, name), theirs, [shape], is_elementwise=True, first="values")
        yield Case(f"swiglu {shape}", nn.swiglu, lambda a, b: functional.silu(a) * b, [shape] * 2, is_elementwise=True)
    yield Case("swiglu halves", nn.swiglu, lambda x: functional.silu(x[:, :19]) * x[:, 19:], [(3, 38)])
    for name in ("softmax", "log_softmax", "logsumexp"):
        for shape, axis in (((4, 37), -1), ((5, 4), 0), ((3, 1), -1), ((2, 0), -1), ((0, 2), -1)):
            pair = partial(getattr(nn, name), axis=axis), partial(getattr(torch, name), dim=axis)
            exact = partial(logsumexp, dim=axis) if name == "logsumexp" and all(shape) else None
            yield Case(f"{name} {shape} axis={axis}", *pair, [shape], exact=exact, first="logits")
    pair = partial(nn.logsumexp, keepdims=True), partial(torch.logsumexp, dim=(0, 1), keepdim=True)
    yield Case("logsumexp of all", *pair, [(4, 37)], exact=partial(logsumexp, dim=(0, 1), keepdim=True), first="logits")


def norms():
    def layer_norm(x, *affine, eps=1e-5):
        return functional.layer_norm(x, x.shape[-1:], *affine, eps=eps)

    def rms_norm(x, *scale, eps=1e-6):
        return functional.rms_norm(x, x.shape[-1:], *scale, eps=eps)

    def centred(norm, groups=None):
        """PyTorch's gradient cancels powers of the mean, so each group's first element is taken off beforehand."""

        def exact(x, *affine, **options):
            rows = x.reshape(len(x), groups, x.shape[1:].numel() // groups) if groups else x
            return norm((rows - rows[..., :1].detach()).reshape(x.shape), *affine, **options)

        return exact

    def group_norm(x, *affine):
        return functional.group_norm(x, 2, *affine)

    for name, theirs, affine in (("layer_norm", layer_norm, 2), ("rms_norm", rms_norm, 1)):
        ours, exact = getattr(nn, name), centred(theirs) if name == "layer_norm" else theirs
        for shape in ((4, 37), (0, 5), (2, 0)):
            yield Case(f"{name} {shape}", ours, theirs, [shape, *[shape[-1:]] * affine], exact=exact, first="values")
        ours, theirs, exact = (partial(f, eps=1e-12) for f in (ours, theirs, exact))
        yield Case(f"{name} bare", ours, theirs, [(2, 2, 300)], exact=exact, first="values")
    for name, shapes in (("affine", [(2, 6, 7), (6,), (6,)]), ("bare", [(2, 4, 3, 5)]), ("empty", [(0, 4, 3)])):
        pair = (lambda x, *affine: nn.group_norm(x, 2, *affine)), group_norm
        yield Case(f"group_norm {name}", *pair, shapes, exact=centred(group_norm, 2), first="values")

    def squared(x):
        return x.to(torch.promote_types(x.dtype, torch.float32)).square().sum().reshape(1)

    for shape in ((4, 37), (0, 3)):
        yield Case(f"squared_l2_norm {shape}", nn.squared_l2_norm, squared, [shape])


def lookups():
    def embedding(table, ids):
        return functional.embedding(ids.long(), table)

    def one_hot(x, ids):
        return functional.one_hot(ids.long(), 7).to(x.dtype) * x

    ids = np.array([[0, 6, 6, 3], [6, 1, 6, 0], [2, 6, 6, 6]])
    for name, given in (("repeated", ids), ("uint8", ids.astype(np.uint8)), ("empty", ids[:0])):
        yield Case(f"embedding {name}", nn.embedding, embedding, [(7, 19)], [given])
        yield Case(f"one_hot {name}", lambda x, ids: nn.one_hot(ids, 7, x.dtype) * x, one_hot, [(4, 7)], [given])
    ours = partial(nn.vocab_parallel_embedding, mesh=MESH)
    yield Case("vocab_parallel_embedding", ours, embedding, [(7, 19)], [ids], is_parallel=True)

    # PyTorch's topk takes any of equal values, and its stable sort takes the first. The gradient shows the indices.
    def top_k(x, k, axis, largest):
        return x.sort(dim=axis, descending=largest, stable=True)[0].narrow(axis, 0, k)

    for options in ((3, -1, True), (4, 0, False), (0, -1, True)):
        pair = (lambda x, o=options: nn.top_k(x, *o)[0]), (lambda x, o=options: top_k(x, *o))
        yield Case(f"top_k {options}", *pair, [(4, 9)])


def losses():
    def theirs(logits, labels, **options):
        # Our loss of half precision is a float32, as that of transformers is.
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = functional.cross_entropy(wide, labels, **options)
        return loss if (labels != options.get("ignore_index", -100)).any() else loss.nan_to_num(0, 0, 0)

    labels = np.array([0, -100, 36, 1, 20])
    for name, given, options in (
        ("mean", labels, {}),
        ("none", labels, {"reduction": "none"}),
        ("smoothed", labels, {"label_smoothing": 0.1, "reduction": "none"}),
        ("uniform", labels, {"label_smoothing": 1.0, "reduction": "sum"}),
        ("ignoring a class", np.abs(labels) % 37, {"ignore_index": 1}),
        ("all ignored", np.full(5, -100), {}),
        ("empty", labels[:0], {}),
    ):
        reference, shapes = partial(theirs, **options), [(len(given), 37)]
        yield Case(
            f"cross_entropy {name}", partial(nn.cross_entropy, **options), reference, shapes, [given], first="logits"
        )
        if name in ("mean", "smoothed"):
            ours = partial(nn.vocab_parallel_cross_entropy, mesh=MESH, **options)
            yield Case(
                f"vocab_parallel_cross_entropy {name}",
                ours,
                reference,
                shapes,
                [given],
                first="logits",
                is_parallel=True,
            )


def kept(shape, rate):
    """Our first draw's mask. PyTorch has another generator."""
    return torch.from_numpy(nn.Random(1).dropout(np.ones(shape), rate) > 0)


def attentions():
    def ours(q, k, v, mask=None, **options):
        return nn.attention(q, k, v, mask, **options, random=nn.Random(1))

    def seen(q, k, causal):
        every = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        return every.tril(k.shape[1] - q.shape[1]) if causal else every

    def theirs(q, k, v, mask=None, causal=False, scale=None):
        if causal:
            mask = seen(q, k, causal) if mask is None else mask & seen(q, k, causal)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        # PyTorch's definition of the function, which its fused kernels approximate.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            out = functional.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)

    def written_out(q, k, v, mask=None, causal=False, scale=None, dropout=0.0):
        """It takes our dropout's mask. It hides a score outright, where PyTorch adds -inf even to inf."""
        dtype, wide, shown = q.dtype, torch.promote_types(q.dtype, torch.float32), seen(q, k, causal)
        k, v = (x.to(wide).repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bshd,bthd->bhst", q.to(wide) * (scale or q.shape[3] ** -0.5), k)
        if mask is not None:
            scores, shown = (scores, shown & mask) if mask.dtype == torch.bool else (scores + mask, shown)
        scores = scores.where(shown, -math.inf)
        looks = (scores != -math.inf).any(-1, keepdim=True)
        weights = scores.where(looks, 0).softmax(-1).where(looks, 0)
        weights = weights * kept(weights.shape, dropout) / (1 - dropout)
        return torch.einsum("bhst,bthe->bshe", weights, v).to(dtype)

    def shapes(seq=5, keys=5, heads=2, batch=2):
        return [(batch, seq, heads, 4), (batch, keys, 2, 4), (batch, keys, 2, 3)]

    padding = np.array([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0]], bool)[:, None, None, :]
    for name, sizes, given, options in (
        ("plain", shapes(), [], {}),
        ("grouped and causal", shapes(19, 19, heads=4, batch=1), [], {"causal": True, "scale": 0.3}),
        ("left padding", shapes(), [padding], {"causal": True}),
        ("float32 mask", shapes(), [np.where(padding, 0, -1e9).astype(np.float32)], {}),
        ("trained mask", [*shapes(), (2, 5, 5)], [], {}),
        ("fewer queries", shapes(2, 5), [], {"causal": True}),
        ("fewer keys", shapes(5, 2), [], {"causal": True}),
        ("dropout", shapes(), [padding], {"dropout": 0.3}),
        ("no keys", shapes(keys=0), [], {}),
        ("no queries", shapes(seq=0), [], {}),
    ):
        reference = written_out if "dropout" in options else theirs
        pair = partial(ours, **options), partial(reference, **options)
        yield Case(f"attention {name}", *pair, sizes, given, exact=partial(written_out, **options))


def rotations():
    def theirs(x, positions=None, base=10000.0, interleaved=False):
        positions = torch.arange(x.shape[1]) if positions is None else positions
        angles = positions[..., None, None] * base ** -(torch.arange(0, x.shape[-1], 2).double() / x.shape[-1])
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)

    far = np.array([[0, 1, 2, 3, 4], [70_000, 5, 2**24 + 1, 9, 131_071]])
    for name, given, options in (
        ("plain", [], {"base": 5e5}),
        ("interleaved", [], {"interleaved": True}),
        ("far positions", [far], {}),
        ("shared positions", [far[1]], {"interleaved": True}),
    ):
        pair = partial(nn.rotary, **options), partial(theirs, **options)
        yield Case(f"rotary {name}", *pair, [(2, 5, 2, 6)], given)
    yield Case("rotary empty", nn.rotary, theirs, [(2, 0, 2, 6)])


def products():
    for name, shapes, options in (
        ("plain", [(2, 3, 5, 4), (4, 3, 3, 2), (4,)], {}),
        ("grouped", [(2, 4, 7, 6), (6, 2, 3, 2)], {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}),
        ("empty", [(0, 3, 5, 4), (4, 3, 3, 2), (4,)], {}),
    ):
        yield Case(f"conv2d {name}", partial(nn.conv2d, **options), partial(functional.conv2d, **options), shapes)

    def linear(x, weight, *bias):
        return functional.linear(x, weight.T, *bias)

    for name, options in (
        ("column_parallel_linear", {}),
        ("column_parallel_linear", {"gather_output": False, "sequence_parallel": True}),
        ("row_parallel_linear", {}),
        ("row_parallel_linear", {"input_is_parallel": True, "sequence_parallel": True}),
    ):
        ours, shapes = partial(getattr(nn, name), mesh=MESH, **options), [(2, 4, 7), (7, 5), (5,)]
        yield Case(f"{name} {' '.join(options)}", ours, linear, shapes[: 2 if options else 3], is_parallel=True)


def draws():
    for shape, rate in (((3, 37), 0.3), ((3, 37), 0.9), ((0, 3), 0.5)):
        yield Case(
            f"Random dropout {shape} {rate}",
            lambda x, rate=rate: nn.Random(1).dropout(x, rate),
            lambda x, rate=rate: x * (kept(x.shape, rate).to(x.dtype) / (1 - rate)),
            [shape],
            is_elementwise=True,
        )

    def theirs(x, name):
        """In any dtype these are our float64 draws. A uniform one is a multiple of half an ulp of 1, as in PyTorch."""
        drawn, step = torch.from_numpy(getattr(nn.Random(1), name)(x.shape, np.float64)), torch.finfo(x.dtype).eps / 2
        return x * ((drawn / step).floor() * step if name == "uniform" else drawn).to(x.dtype)

    def ours(x, name):
        return x * getattr(nn.Random(1), name)(x.shape, x.dtype)

    for name in ("uniform", "normal"):
        yield Case(f"Random {name}", partial(ours, name=name), partial(theirs, name=name), [(3, 37)])


def experts():
    choices = np.array([[0, 2], [1, 2], [2, 0], [2, 1], [0, 1]])

    def mixture(x, gates, w_in, w_out):
        picks = torch.as_tensor(choices)
        wide = torch.einsum("th,tkhw->tkw", x, w_in[picks]).relu() * gates[..., None]
        return torch.einsum("tkw,tkwh->th", wide, w_out[picks])

    def balancing(probabilities):
        wide = probabilities.to(torch.promote_types(probabilities.dtype, torch.float32))
        return 3 * (torch.as_tensor(np.bincount(choices.ravel()) / 5).to(wide.dtype) * wide.mean(0)).sum()

    def ours(x, gates, w_in, w_out):
        return nn.mixture_of_experts(x, choices, gates, w_in, w_out, nn.relu)

    yield Case("mixture_of_experts", ours, mixture, [(5, 4), (5, 2), (3, 4, 3), (3, 3, 4)])
    yield Case("balancing_loss", lambda x: nn.balancing_loss(x, choices), balancing, [(5, 3)])


FAMILIES = (activations, norms, lookups, losses, attentions, rotations, products, draws, experts)


def in_torch(function, floats, given, dtype=torch.float64):
    """The result and the gradients. `floats` are float64, and the last is the result's gradient."""
    *operands, dy = (torch.tensor(x).to(dtype) for x in floats)
    given = [torch.from_numpy(x) for x in given]
    given = [x.double() if x.is_floating_point() and dtype == torch.float64 else x for x in given]
    y = function(*(x.requires_grad_() for x in operands), *given)
    grads = torch.autograd.grad(y, operands, dy.to(y.dtype), materialize_grads=True)
    return [x.detach().double().numpy() for x in (y, *grads)]


def extrapolated(run, floats, n):
    """What `run` would give if it had room for the huge elements of operand `n`. They are all of one size."""
    x = floats[n]
    if not (huge := np.abs(x) > 2.0**HUGE).any():
        return run(floats)
    power = 10_000 if np.isinf(x).any() else int(np.frexp(np.abs(x[huge]).max())[1])
    units = np.where(np.isinf(x), np.sign(x), np.ldexp(x, -power))
    high, low = (run([*floats[:n], np.where(huge, np.ldexp(units, p), x), *floats[n + 1 :]]) for p in SHRUNK)
    degrees = (
        np.nan_to_num(np.log2(np.abs(a / b)), posinf=0, neginf=0) / (SHRUNK[0] - SHRUNK[1]) for a, b in zip(high, low)
    )
    return [np.ldexp(a, d.round().astype(int) * (power - SHRUNK[0])) for a, d in zip(high, degrees)]


def finite_size(x):
    return np.where(np.isfinite(x), np.abs(x), 0)


def ulp(info, size):
    return float(info.eps) * size + float(info.smallest_subnormal)


class Reference:
    """For operands of which number `n` is extreme."""

    def __init__(self, case, floats, n, name):
        self.case, self.floats, self.n = case, floats, n
        self.info, self.wide = ml_dtypes.finfo(DTYPES[name]), np.finfo(np.promote_types(DTYPES[name], np.float32))
        self.theirs = in_torch(case.theirs, floats, case.given, getattr(torch, name))
        self.run = partial(in_torch, case.exact or case.theirs, given=case.given)
        is_factor = (n > 0 or case.first == "factor") and not case.is_elementwise
        self.may_overflow = is_factor and finite_size(floats[n]).max(initial=0) > float(self.wide.max) / HEADROOM

    @cached_property
    def exact(self):
        """A NaN may be passed over only by a result that is the same for an infinity of either sign."""
        x, before, after = self.floats[self.n], self.floats[: self.n], self.floats[self.n + 1 :]
        signed = ([*before, np.where(np.isnan(x), nan, x), *after] for nan in (np.inf, -np.inf))
        return [np.where(a == b, a, np.nan) for a, b in zip(*(extrapolated(self.run, x, self.n) for x in signed))]

    @cached_property
    def unshrunk(self):
        """At an infinity, float64's own answer counts beside the limit."""
        return self.run(self.floats) if np.isinf(self.floats[self.n]).any() else self.exact

    @cached_property
    def slack(self):
        rng, moves = np.random.default_rng(0), []
        for _ in range(3):
            steps = [rng.choice((-2, 0), x.shape) for x in self.floats]
            values, places = np.unique(self.floats[0], return_inverse=True)
            if self.case.first != "factor":
                steps[0] = rng.choice((-2, 0), len(values))[places] * (self.case.first == "values")
            moved = [x + step * np.sign(x) * ulp(self.wide, finite_size(x)) for x, step in zip(self.floats, steps)]
            moves.append([finite_size(a - b) for a, b in zip(extrapolated(self.run, moved, self.n), self.exact)])
        return [SLACK * self.largest(np.max(x, 0), index) for index, x in enumerate(zip(*moves))]

    def largest(self, sizes, index):
        """For each element, the largest of those that it is computed with."""
        if self.case.is_elementwise or (self.case.first == "logits" and not index):
            return sizes
        return sizes.max(-1 if self.case.first == "values" else None, keepdims=True, initial=0)

    def terms(self, index):
        """The size of what a formula may cancel, as in 1 + tanh(x) or log(1 + x)."""
        if self.case.function == "attention" and index == 1:
            # The query's gradient is a sum of the keys, by weights that add up to zero.
            return finite_size(self.floats[1]).max(initial=0)
        if not self.case.is_elementwise:
            return self.case.first == "logits" and not index and self.case.function != "softmax"
        factors = [x for n, x in enumerate(self.floats) if n not in (0, index - 1 if index else len(self.floats) - 1)]
        return finite_size(math.prod(factors, start=1 if index == 1 else self.floats[0].clip(-4, 4)))

    def is_near(self, ours, wanted, index, slack=0.0):
        own = finite_size(wanted)
        largest = self.largest(own, index)
        allowed = slack + ULPS * ulp(self.info, largest if index else own)
        allowed = allowed + WIDE_ULPS * (ulp(self.wide, largest) + ulp(self.wide, self.terms(index)))
        if self.case.function == "row_parallel_linear" and self.info.dtype == DTYPES["bfloat16"] and not index:
            allowed = allowed + ulp(self.info, finite_size(self.floats[0]) @ finite_size(self.floats[1])) / 2
        rounds_up = np.isinf(ours) & (np.sign(ours) * wanted + allowed >= float(self.info.max))
        return (np.abs(ours - wanted) <= allowed) | (ours == wanted) | (np.isnan(ours) & np.isnan(wanted)) | rounds_up

    def judge(self, ours, index):
        """The verdict on one result, and where it disagrees."""
        if ours.shape != (theirs := self.theirs[index]).shape:
            return "disagree", f"shape {ours.shape}, not {theirs.shape}"
        if self.is_near(ours, theirs, index).all():
            return "agree", ""
        near = partial(self.is_near, ours, index=index, slack=self.slack[index])
        exact = self.exact[index]
        is_exact = near(exact) & np.isfinite(ours) | (ours == exact) | near(self.unshrunk[index]) & ~np.isnan(ours)
        nonfinite = np.isnan(ours) & np.isinf(theirs) | np.isinf(ours) & np.isnan(theirs)
        verdicts = np.select([near(theirs), is_exact, nonfinite, ~np.isfinite(ours) & self.may_overflow], range(4), 4)
        worst = verdicts.max()
        apart = np.where(verdicts == worst, np.nan_to_num(np.abs(ours - theirs), nan=np.inf), -1)
        at = np.unravel_index(apart.argmax(), ours.shape)
        return VERDICTS[worst], f"{ours[at]:.9g} at {[*map(int, at)]}, not {theirs[at]:.9g} (exactly {exact[at]:.9g})"


def ways(case, floats, quick):
    """By name, functions from the operands and the result's gradient to the result and the operands' gradients."""

    def both(operands, given, dy):
        def loss(operands):
            y = case.ours(*operands, *given)
            return (y * dy).sum(), y

        grads, y = spmd.grad(loss, has_aux=True)(operands)
        return [y, *grads]

    def planned(mesh, layouts):
        return spmd.plan(both, floats[:-1], case.given, floats[-1], mesh=mesh, layouts=layouts)

    yield "arrays", lambda operands, given, dy: [case.ours(*operands, *given), *both(operands, given, dy)[1:]]
    yield "plan", planned(MESH if case.is_parallel else "tp=1", {})
    splits = [(n, dim) for n, shape in enumerate(case.shapes) for dim in range(len(shape))]
    for n, dim in [(0, len(case.shapes[0]) - 1)] if quick else splits:
        layout = ",".join("tp" if d == dim else "_" for d in range(len(case.shapes[n])))
        yield f"operand {n} as {layout}", planned(MESH, {f"operands.{n}": layout})


def compare(case, name, quick):
    """Yields the verdict and the description of each comparison."""
    dtype, rng = np.dtype(DTYPES[name]), np.random.default_rng(0)
    noises = [rng.normal(size=shape).clip(-4, 4) for shape in case.shapes]
    result = case.ours(*(x.astype(dtype) for x in noises), *case.given)
    noises.append(rng.normal(size=result.shape).clip(-4, 4))
    plain = [x.astype(dtype) for x in noises]
    runs = dict(ways(case, plain, quick))
    is_loss = "cross_entropy" in case.function or case.function == "squared_l2_norm"
    dtypes = [np.promote_types(dtype, np.float32) if is_loss else dtype, *[dtype] * len(case.shapes)]
    for n, noise in enumerate(noises):
        for kind, values in extremes(noise, dtype).items():
            if n if kind == "ordinary" else not noise.size:
                continue
            floats = [*plain[:n], np.asarray(values).astype(dtype), *plain[n + 1 :]]
            reference = Reference(case, [x.astype(np.float64) for x in floats], n, name)
            for way, run in runs.items():
                for index, ours in enumerate(map(np.asarray, run(floats[:-1], case.given, floats[-1]))):
                    verdict, detail = reference.judge(ours.astype(np.float64), index)
                    if ours.dtype != dtypes[index]:
                        verdict, detail = "disagree", f"dtype {ours.dtype}"
                    what, operand = f"gradient {index - 1}" if index else "result", n if n < len(case.shapes) else "dy"
                    yield verdict, f"{case.name} | {name} | {operand}: {kind} | {way} | {what} | {detail}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", help="the cases whose names match")
    parser.add_argument("--dtype", choices=DTYPES, action="append")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--show", choices=VERDICTS, action="append", default=["disagree"], help="list these too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = [case for family in FAMILIES for case in family()]
    uncovered = sorted({*nn.__all__} - {case.function for case in cases})
    if not (chosen := [x for x in cases if any(fnmatch.fnmatch(x.name, glob) for glob in options.only or ["*"])]):
        parser.error(f"no case matches {options.only}")
    counts = {case.function: Counter() for case in chosen}
    with np.errstate(all="ignore"):
        for case in chosen:
            for name in options.dtype or DTYPES:
                for verdict, description in compare(case, name, options.quick):
                    counts[case.function][verdict] += 1
                    if verdict in options.show:
                        print(verdict, description, flush=True)
    print(f"{'':30}" + "".join(f"{verdict:>10}" for verdict in VERDICTS))
    for function, count in counts.items():
        print(f"{function:30}" + "".join(f"{count[verdict]:10}" for verdict in VERDICTS))
    total = sum(counts.values(), Counter())
    report = {"functions": len(counts), "cases": len(chosen), "comparisons": total.total(), "uncovered": uncovered}
    print(json.dumps(report | {verdict: total[verdict] for verdict in VERDICTS}))
    return 1 if uncovered or total["disagree"] else 0


if __name__ == "__main__":
    sys.exit(main())
