"""What both kinds of random program draw."""

import numpy as np

import spmd
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import Factor


def random_mesh(d):
    sizes = d.choice([(2,), (3,), (4,), (5,)] * 3 + [(2, 2), (2, 3), (3, 2), (1, 3), (2, 2), (2, 2, 2), (2, 1, 3)])
    return spmd.ProcessMesh(**dict(zip("xyz", sizes)))


def random_layout(d, mesh, shape, partial=("sum",)):
    """Each axis is left out, partial, or on a factor of a dim."""
    dims = []
    for size in shape:
        major = d.choice([n for n in range(2, size) if size % n == 0] + [None] * 4)
        dims.append([[major, ()], [size // major, ()]] if major else [[size, ()]])
    pending = []
    for axis in d.rng.permutation(mesh.names).tolist():
        role = d.integer(0, 5)
        if role == 0 and partial:
            pending.append(axis)
        elif role > 1 and dims:
            d.choice(d.choice(dims))[1] += (axis,)
    layouts = tuple(tuple(Factor(*factor) for factor in dim) for dim in dims)
    return DistAttr(mesh, layouts, tuple(pending), d.choice(partial or ("sum",)))


def axis(d, x):
    return d.integer(-x.ndim, x.ndim - 1)


def axes(d, x):
    return d.choice([None, axis(d, x), d.axes(x.ndim)])


def partner(d, x, y):
    """Something made of y that broadcasts against x."""
    return filled(y, d.broadcastable(x.shape))


def filled(y, shape):
    count = int(np.prod(shape))
    return np.tile(y.ravel(), -(-count // y.size))[:count].reshape(shape)


def index(d, x):
    def entry(size):
        ends = (d.choice([None, d.integer(-size - 1, size + 1)]) for _ in range(2))
        step = d.choice([None, None, None, 2, -1, -2, 3])
        picks = d.ints(d.choice([(2,), (1,), (3, 1)]), -size, size - 1)
        return d.choice([slice(None), slice(*ends, step), slice(1, None), d.integer(-size, size - 1), picks])

    entries = [entry(size) for size in x.shape[: d.integer(1, x.ndim)]]
    if d.integer(0, 3) == 0:
        entries.insert(d.integer(0, len(entries)), None)
    return tuple(entries)


def regrouped(d, x):
    shape, rest = [], x.size
    for _ in range(d.integer(0, 3)):
        shape.append(d.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= shape[-1]
    return x.reshape(*shape, -1)
