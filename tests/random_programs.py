"""Random programs with random layouts, compared with NumPy. Each seed gives two.

One is smooth, and is compared in values and in gradients. The other has views, writes, state outside it that changes
between calls, and extreme values; it may be refused.

python tests/random_programs.py FIRST_SEED COUNT
"""

import sys
import warnings

import numpy as np
import random_effects
from random_draws import axes, axis, filled, index, partner, random_layout, random_mesh, regrouped

import spmd
from spmd import nn
from spmd.planner.program import Compute, walk
from spmd.rules.draw import Draw
from spmd.rules.ops.elementwise import UFUNCS
from spmd.sim.compare import mismatch
from spmd.sim.verify import random_blocks

LARGEST = 600


def any_ufunc(d, x, y):
    """Operands are brought into the domain that the op's own example is drawn from."""
    ufunc = d.choice(list(UFUNCS))
    samples = np.concatenate([a.ravel() for seed in range(3) for a in UFUNCS[ufunc].example(Draw(seed)).operands])
    low, width = float(samples.min()), float(np.ptp(samples))
    operands = [low + width * nn.sigmoid(z + shift) for z, shift in ((x, 0.123), (partner(d, x, y), 0.371))]
    if samples.dtype.kind == "i":
        operands = [(z + 0.4321).astype(int) for z in operands]
    result = ufunc(*operands[: ufunc.nin])
    return (result if ufunc.nout == 1 else result[0] + result[1]).astype(float)


def assigned(d, x, y):
    x, where = x.copy(), index(d, x)
    new = partner(d, x[where], y)
    match d.integer(0, 3):
        case 0:
            x[where] = new
        case 1:
            x[where] += new
        case 2:
            np.add.at(x, where, new)
        case 3:
            view = x[::-1].T
            np.multiply(view, partner(d, view, y), out=view)
    return x


def masked(d, x, y):
    x = x.copy()
    x[x > 0.3123] = y.sum()
    return x


def joined(d, x, y):
    dim = axis(d, x)
    shape = list(x.shape)
    shape[dim] = d.choice([shape[dim], d.size()])
    return np.concatenate([x, filled(y, shape), x][: d.integer(2, 3)], dim)


def parted(d, x, y):
    parts = np.array_split(x, d.integer(2, 3), axis(d, x))
    return parts[0] * parts[-1].sum()


def contracted(d, x, y):
    dim, other = axis(d, x), d.size()
    match d.integer(0, 3):
        case 0:
            return x @ filled(y, (x.shape[-1], other))
        case 1:
            return np.tensordot(filled(y, (other, x.shape[dim])), x, (1, dim))
        case 2:
            return np.einsum("...i,ij,j->...j", x, filled(y, (x.shape[-1], other)), filled(y, (other,)))
    return np.outer(x.sum(dim), filled(y, (other,)))


def attended(d, x, y):
    batch, seq, heads, groups = d.integer(1, 2), d.size(), d.integer(1, 3), d.integer(1, 2)
    q, k = filled(x, (batch, seq, heads * groups, 2)), filled(y, (batch, seq, heads, 2))
    mask = d.choice([None, filled(y, (seq, seq))])
    options = {"causal": d.choice([True, False]), "dropout": d.choice([0, 0.25]), "random": nn.Random(3)}
    return nn.attention(nn.rotary(q), k, np.cos(k), mask, **options)


def convolved(d, x, y):
    image, filters = filled(x, (d.integer(1, 2), 2, d.integer(3, 7), 4)), filled(y, (2, 2, d.integer(1, 3), 2))
    return nn.group_norm(nn.conv2d(image, filters, stride=d.integer(1, 2), padding=d.integer(0, 1)), 2, eps=0.1)


def classified(d, x, y):
    labels = d.ints(x.shape[:-1], -1, x.shape[-1] - 1)
    return x * nn.cross_entropy(x, labels, label_smoothing=d.choice([0, 0.1]), ignore_index=-1)


def untied(x):
    """Equal values may be made in different orders on the two sides, and then round apart."""
    return x + np.sin(np.arange(x.size) * 1.7).reshape(x.shape) / 10


def along(d, x):
    dim = axis(d, x)
    shape = list(x.shape)
    shape[dim] = d.size()
    return np.take_along_axis(x, d.ints(tuple(shape), 0, x.shape[dim] - 1), dim)


STEPS = [
    any_ufunc, any_ufunc, any_ufunc, assigned, assigned, masked, joined, parted, contracted, contracted, attended,
    convolved, classified,
    lambda d, x, y: x + partner(d, x, y),
    lambda d, x, y: x - 2 * x[::-1],
    lambda d, x, y: x * partner(d, x, y) / 3,
    lambda d, x, y: np.where(x > 0.1234, x, partner(d, x, y)),
    lambda d, x, y: np.clip(x, -0.5123, 0.7123),
    lambda d, x, y: d.choice([np.sum, np.mean, np.var])(x, axes(d, x), keepdims=d.choice([True, False])),
    lambda d, x, y: d.choice([np.max, np.min, nn.logsumexp])(untied(x), axes(d, x)),
    lambda d, x, y: np.prod(1 + np.tanh(x) / 9, axes(d, x)),
    lambda d, x, y: np.linalg.vector_norm(untied(x), axis=axes(d, x), ord=d.choice([1, 2, 3, np.inf])),
    lambda d, x, y: d.choice([np.any, np.all])(x > 0.2345, axes(d, x)) + y.mean(),
    lambda d, x, y: d.choice([np.argmax, np.argmin, np.argsort])(untied(x), axis(d, x)) * y.mean(),
    lambda d, x, y: np.cumsum(x, d.choice([None, axis(d, x)])),
    lambda d, x, y: np.sort(untied(x), axis(d, x)),
    lambda d, x, y: nn.top_k(untied(x), 1, axis(d, x))[0],
    lambda d, x, y: np.bincount(untied(x).argmax(-1).ravel(), x[..., 0].ravel(), x.shape[-1]),
    lambda d, x, y: regrouped(d, x),
    lambda d, x, y: regrouped(d, x),
    lambda d, x, y: x.transpose(d.rng.permutation(x.ndim)),
    lambda d, x, y: np.stack([x, filled(y, x.shape)], axis(d, x)),
    lambda d, x, y: np.broadcast_to(x, (d.size(), *x.shape)),
    lambda d, x, y: np.tile(x, d.shape(1, 2)),
    lambda d, x, y: np.repeat(x, d.integer(1, 3), axis(d, x)),
    lambda d, x, y: np.pad(x, d.ints((x.ndim, 2), 0, 2), d.choice(["constant", "edge", "wrap", "reflect"])),
    lambda d, x, y: np.roll(x, d.integer(-8, 8), d.choice([None, axis(d, x)])),
    lambda d, x, y: np.flip(x, axes(d, x)),
    lambda d, x, y: d.choice([np.triu, np.tril, np.diagonal])(np.atleast_2d(x), d.integer(-1, 1)),
    lambda d, x, y: x[index(d, x)],
    lambda d, x, y: x[index(d, x)],
    lambda d, x, y: along(d, x),
    lambda d, x, y: d.choice([nn.softmax, nn.log_softmax])(x, axis(d, x)),
    lambda d, x, y: d.choice([nn.gelu, nn.silu, nn.squared_l2_norm])(x),
    lambda d, x, y: nn.layer_norm(x, filled(y, x.shape[-1:]), filled(x, x.shape[-1:]), eps=0.1),
    lambda d, x, y: nn.rms_norm(x, eps=0.1),
    lambda d, x, y: nn.Random(5).dropout(x, 0.3),
    lambda d, x, y: x * nn.Random(6).normal(x.shape, float) + nn.Random(7).uniform((), float),
]  # fmt: skip


class Program:
    """A list of (step, operands, seed), grown by trying steps on real arrays."""

    def __init__(self, seed):
        d = self.draw = Draw(seed)
        self.mesh = random_mesh(d)
        self.arrays = [d.floats(d.choice([d.shape(), (d.choice([8, 12]), d.size())])) for _ in range(d.integer(1, 3))]
        self.steps, values = [], list(self.arrays)
        for _ in range(d.choice([1, 2, 2, 2, 3, 3, 5])):
            step = d.choice(STEPS), len(values) - 1, d.integer(0, len(values) - 1), d.integer(0, 10**9)
            try:
                result = self._apply(step, values)
            except (IndexError, ValueError):
                continue
            if 0 < result.size <= LARGEST and np.abs(result).max() < 1e3:
                self.steps.append(step)
                values.append(result)
        self.weights = d.floats(values[-1].shape)

    def _apply(self, step, values):
        function, first, second, seed = step
        d = Draw(seed)
        result = np.atleast_1d(function(d, values[first], values[second]))
        if d.integer(0, 4) == 0:
            result = spmd.constrain(result, random_layout(d, self.mesh, result.shape))
        return result

    def loss(self, *arrays):
        values = list(arrays)
        for step in self.steps:
            values.append(self._apply(step, values))
        return (values[-1] * self.weights).sum(), values[-1]

    def with_gradients(self, *arrays):
        (_, result), gradients = spmd.value_and_grad(self.loss, range(len(arrays)), has_aux=True)(*arrays)
        return result, gradients


def check(seed):
    """Raises AssertionError on a difference. Returns the names of the ops in the plan."""
    program = Program(seed)
    d, mesh, arrays = program.draw, program.mesh, program.arrays
    layouts = [random_layout(d, mesh, x.shape, ("sum", "sum", "max", "min")) for x in arrays]
    sharded = [spmd.from_local(random_blocks(x, at, d.rng).get, mesh, at, x.shape) for x, at in zip(arrays, layouts)]
    expected = program.loss(*arrays)[1]
    wanted = d.choice([None, {"0": random_layout(d, mesh, expected.shape)}])
    plan = spmd.plan(program.with_gradients, *sharded, mesh=mesh, out_layouts=wanted, strict=True)
    result, gradients = plan(*sharded)
    pairs = [(result, expected), *zip(gradients, program.with_gradients(*arrays)[1])]
    for number, (actual, reference) in enumerate(pairs):
        assert not (fault := mismatch(f"result {number}", np.asarray(actual), reference, floor=1)), fault

    # The gradients above come from our own rules on both sides; NumPy judges them by differences.
    directions = [d.floats(x.shape) for x in arrays]
    slope = sum((np.asarray(g) * v).sum() for g, v in zip(gradients, directions))
    measured = []
    for h in (1e-6, 1e-8):
        up, down = (program.loss(*(x + s * v for x, v in zip(arrays, directions)))[0] for s in (h, -h))
        measured.append((up - down) / (2 * h))
    assert np.isclose(slope, measured, rtol=1e-4, atol=1e-4).any(), f"slope {slope}, by differences {measured}"
    return {step.op.name for step, _ in walk(plan._lowered.program.steps) if isinstance(step, Compute)}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    used, failures, refused = set(), 0, 0
    warnings.simplefilter("ignore")
    for seed in range(first, first + count):
        try:
            refused += not random_effects.check(seed)
            used |= check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{count} programs of each kind, {len(used)} ops, {failures} differences, {refused} refused")
    sys.exit(failures > 0 or refused > count / 50)
