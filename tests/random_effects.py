"""Random programs with views, writes, outside state that changes between calls, and extreme values.

Each is called three times, and must give NumPy's results and side effects, the signs of zeros included, or be refused.
The order of a sum is free, so a program keeps only the sums whose value does not depend on it.
"""

import copy
import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
from random_draws import axes, axis, filled, index, partner, random_layout, random_mesh, regrouped

import spmd
from spmd.rules.draw import Draw
from spmd.rules.recorder import RECORDER

LARGEST, CALLS = 300, 3


class DependsOnOrder(ValueError):
    pass


def extreme(d, shape, dtype):
    """Small multiples of one scale, so that sums are exact, with special values among them."""
    top = np.finfo(dtype).maxexp
    scale = d.choice([1, 1, 1, 0.25, 2.0 ** (top - 4), 2.0 ** (top - 8), 2.0 ** (top // 2), 2.0 ** (4 - top)])
    x = np.asarray(d.ints(shape, -4, 4) * scale, dtype)
    for special in (np.inf, -np.inf, np.nan, -0.0, -0.0, np.finfo(dtype).max):
        if d.integer(0, 3) == 0:
            x[d.rng.random(shape) < d.choice([0.1, 0.1, 0.9])] = special
    return x


def lanes(x, axis):
    """The groups of elements that a reduction combines, if these are real arrays."""
    if RECORDER.get() or isinstance(x, spmd.ShardedArray):
        return []
    dims = range(x.ndim) if axis is None else np.atleast_1d(axis).astype(int).tolist()
    moved = np.moveaxis(x, dims, range(len(dims)))
    return moved.reshape(math.prod(moved.shape[: len(dims)]), -1).T.tolist()


def summable(x, axis):
    for lane in lanes(x, axis):
        info, terms = np.finfo(x.dtype), [Fraction(term) for term in lane if term and math.isfinite(term)]
        if terms and not any(map(math.isnan, lane)):
            grain = min(Fraction(term.numerator & -term.numerator, term.denominator) for term in terms)
            most = max(sum(term for term in terms if term > 0), -sum(term for term in terms if term < 0))
            if most > float(info.max) or most > grain * 2**info.nmant:
                raise DependsOnOrder
    return x


def comparable(x, axis):
    """Which of two zeros is the greater is left open."""
    if any(len({math.copysign(1, term) for term in lane if term == 0}) > 1 for lane in lanes(x, axis)):
        raise DependsOnOrder
    return x


def copysign(x, y):
    """The sign of a NaN that arithmetic makes depends on the order of the operands."""
    if not RECORDER.get() and not isinstance(y, spmd.ShardedArray) and np.isnan(y).any():
        raise DependsOnOrder
    return np.copysign(x, y)


def reduced(d, x, y):
    dims = axes(d, x)
    function, guard = d.choice(
        [(np.sum, summable)] * 3 + [(np.mean, summable), (np.max, comparable), (np.min, comparable)]
    )
    return function(guard(x, dims), dims, keepdims=d.choice([True, False]))


def multiplied(d, x, y):
    w = filled(y, (x.shape[-1], d.size()))
    if lanes(x, -1):
        # BLAS may add a product before rounding it, so the products must be exact.
        terms = x[..., None] * w
        pairs = zip(*(z.ravel().tolist() for z in np.broadcast_arrays(x[..., None], w, terms)))
        if any(
            math.isfinite(a) and math.isfinite(b) and (math.isinf(c) or Fraction(a) * Fraction(b) != c)
            for a, b, c in pairs
        ):
            raise DependsOnOrder
        summable(terms, -2)
    # It also leaves the sign of a zero open.
    return x @ w + 0.0


def unrepeated(d, x):
    """An index that names no element twice."""
    return tuple(e.ravel()[:1] if isinstance(e, np.ndarray) else e for e in index(d, x))


def as_array(x):
    """Of a sharded array, `np.asarray` is the way to ask for a plain copy."""
    return x if isinstance(x, spmd.ShardedArray) else np.asarray(x)


def view(d, x, y):
    match d.integer(0, 11):
        case 0 | 1 | 2:
            return x[tuple(slice(None) if isinstance(e, np.ndarray) else e for e in index(d, x))]
        case 3:
            return x.transpose(d.rng.permutation(x.ndim))
        case 4:
            return regrouped(d, x)
        case 5:
            return d.choice([np.atleast_2d, np.atleast_3d, np.squeeze, np.real, as_array, np.ravel])(x)
        case 6:
            return np.flip(x, axes(d, x))
        case 7:
            return d.choice(np.array_split(x, d.integer(2, 3), axis(d, x)))
        case 8:
            return np.rot90(x, d.integer(-1, 2))
        case 9:
            return np.einsum("ii->i", x[(slice(min(x.shape)),) * x.ndim])
        case 10:
            return np.diagonal(x)
    return np.expand_dims(np.moveaxis(x, axis(d, x), 0), 1)


def write(d, x, y):
    where = unrepeated(d, x)
    match d.integer(0, 6):
        case 0:
            x[where] = partner(d, x[where], y)
        case 1:
            x[where] *= partner(d, x[where], y)
        case 2:
            x += partner(d, x, y)
        case 3:
            x[x > 0] = y.flatten()[0]
        case 4:
            np.negative(x[::-1], out=x, where=partner(d, x, y) != 0)
        case 5:
            np.add.at(x, where, partner(d, x[where], y))
        case 6:
            x[1:] = x[:-1]
    return x


BINARY = [np.add, np.subtract, np.multiply, np.multiply, np.divide, np.divide, copysign, np.arctan2]
UNARY = [np.negative, np.abs, np.sqrt, np.reciprocal, np.sign, np.square, np.nan_to_num, np.floor, np.copy]
COMPUTING = [
    reduced, reduced, reduced, multiplied,
    lambda d, x, y: d.choice(BINARY)(x, partner(d, x, y)),
    lambda d, x, y: d.choice(BINARY)(x, partner(d, x, y)),
    lambda d, x, y: d.choice(BINARY)(x, d.choice([0.0, -0.0, 0.5, -1.0, 3.0, 2.0**100, 2.0**-100, np.inf])),
    lambda d, x, y: d.choice(UNARY)(x),
    lambda d, x, y: np.where(np.isnan(x) | (x < 0), partner(d, x, y), x),
    lambda d, x, y: np.cumsum(summable(x, dim := axis(d, x)), dim),
    lambda d, x, y: np.sort(comparable(x, dim := axis(d, x)), dim),
    lambda d, x, y: x.argmax(axis(d, x)).astype(x.dtype),
    lambda d, x, y: x[index(d, x)].copy(),
    lambda d, x, y: np.concatenate([x, filled(y, x.shape)], axis(d, x)),
    lambda d, x, y: np.pad(x, 1, d.choice(["constant", "edge", "wrap"])),
    lambda d, x, y: np.roll(x, d.integer(-3, 3), axis(d, x)),
    lambda d, x, y: np.triu(np.atleast_2d(x)),
    lambda d, x, y: np.take(x, d.ints((3,), 0, x.shape[0] - 1), 0),
    lambda d, x, y: x.astype(d.choice([np.float32, np.float64])),
    lambda d, x, y: np.zeros(x.shape, x.dtype),
]  # fmt: skip


def stores(d, x, outside, h):
    outside.total = outside.total + x.flatten()[0]
    outside.calls += 1
    return x * outside.calls


READING = [
    lambda d, x, outside, h: d.choice(BINARY)(x, outside.number),
    lambda d, x, outside, h: d.choice(BINARY)(x, np.resize(outside.array, x.shape[-1])),
    lambda d, x, outside, h: x * outside.array[0] - outside.options["shift"][-1],
    lambda d, x, outside, h: x[::-1] if outside.options["flips"] else x + 1,
    lambda d, x, outside, h: x * outside.rng.integers(-2, 3, x.shape[-1]).astype(x.dtype),
    lambda d, x, outside, h: d.choice(BINARY)(x, h),
    lambda d, x, outside, h: x * ((h > 0) + (h > 1)) if h != 0 else -x,
    stores,
]


class Program:
    """A list of (step, operands, seed), grown by trying each step in every call on real arrays."""

    def __init__(self, seed):
        d = self.draw = Draw(seed)
        self.mesh, dtype, self.steps = random_mesh(d), d.choice([np.float32, np.float64]), []
        shapes = [d.choice([d.shape(), (d.choice([4, 6]), d.size())]) for _ in range(d.integer(1, 2))]
        self.calls = [
            ([extreme(d, shape, dtype) for shape in shapes], float(extreme(d, (), dtype))) for _ in range(CALLS)
        ]
        self.changes = [(d.integer(0, 4), extreme(d, (3,), dtype)) for _ in range(CALLS)]
        self.start = SimpleNamespace(
            number=2.0, array=extreme(d, (3,), dtype), options={"shift": [0.0], "flips": False},
            rng=np.random.default_rng(seed), total=dtype(0), calls=0,
        )  # fmt: skip
        count, tries = len(shapes), d.choice([3, 4, 6, 9])
        for _ in range(tries):
            step = d.choice([view, view, write, write, d.choice(READING), *(d.choice(COMPUTING) for _ in range(4))])
            operands = d.choice([count - 1, d.integer(0, count - 1)]), d.integer(0, count - 1)
            self.steps.append((step, *operands, d.integer(0, 10**9)))
            try:
                is_kept = all(0 < values[-1].size <= LARGEST for values, _, _ in self.run(lambda function: function))
            except (IndexError, ValueError):
                is_kept = False
            count += is_kept
            self.steps = self.steps if is_kept else self.steps[:-1]

    def run(self, prepare, between=None):
        """For each call, the results, the arguments and the outside state after it.

        `between` is given the values after each step, in place of their being constrained.
        """
        outside, steps, mesh, found = copy.deepcopy(self.start), [*self.steps], self.mesh, []

        def function(arrays, h):
            values = [*arrays]
            for step, first, second, seed in steps:
                d = Draw(seed)
                x = step(d, values[first], *((outside, h) if step in READING else (values[second],)))
                x = np.atleast_1d(x)
                values.append(
                    spmd.constrain(x, random_layout(d, mesh, x.shape)) if d.integer(0, 5) == 0 and not between else x
                )
                if between:
                    between(values)
            return values

        call = prepare(function)
        for (arrays, h), (kind, new) in zip(copy.deepcopy(self.calls), self.changes):
            results = [np.array(x) for x in call(arrays, h)]
            found.append(
                (
                    results,
                    arrays,
                    [outside.total, outside.calls, outside.rng.bit_generator.state["state"]["state"] % 2**31],
                )
            )
            match kind:
                case 0:
                    outside.number = float(new[0])
                case 1:
                    outside.array[:] = new
                case 2:
                    outside.options["shift"].append(float(new[0]))
                case 3:
                    outside.options["flips"] ^= True
        return found


def is_equal(x, y):
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    rounding = 4 * np.finfo(y.dtype).eps if y.dtype.kind == "f" else 0
    return np.allclose(x, y, rounding, 0, equal_nan=True) and (np.signbit(x) == np.signbit(y))[y == 0].all()


def check(seed):
    """Raises AssertionError on a difference. Returns False if the program is refused."""
    with np.errstate(all="ignore"):
        program = Program(seed)
        d, mesh, (arrays, h) = program.draw, program.mesh, program.calls[0]
        layouts = {f"arrays.{n}": random_layout(d, mesh, x.shape, ()) for n, x in enumerate(arrays)}
        expected = program.run(lambda function: function)
        try:
            found = program.run(lambda function: spmd.plan(function, arrays, h, mesh=mesh, layouts=layouts))
        except spmd.Error:
            return False
    compare(found, expected)
    return True


def compare(found, expected):
    for call, sides in enumerate(zip(found, expected)):
        for kind, ours, theirs in zip(("result", "argument", "state"), *sides):
            for number, (x, y) in enumerate(zip(map(np.asarray, ours), map(np.asarray, theirs), strict=True)):
                assert is_equal(x, y), f"{kind} {number} of call {call}: {x.ravel()[:12]} is not {y.ravel()[:12]}"


def check_lazily(seed):
    """As `check`, on sharded arrays whose ops are run at random points."""
    with np.errstate(all="ignore"):
        program, kept = Program(seed), []
        d, mesh = program.draw, program.mesh

        def lazily(function):
            def call(arrays, h):
                arrays[:] = [spmd.asarray(x, mesh, random_layout(d, mesh, x.shape, ())) for x in arrays]
                kept.append(arrays[0])
                return function(arrays, h)

            return call

        def perhaps_run(values):
            if d.integer(0, 3) == 0:
                kept[-1]._tape.run()

        expected = program.run(lambda function: function, lambda values: None)
        try:
            found = program.run(lazily, perhaps_run)
        except spmd.Error:
            return False
    compare(found, expected)
    return True
