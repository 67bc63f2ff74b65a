"""Seeded reshards, run on whichever communicator is handed in."""

import numpy as np
from random_programs import random_layout, random_mesh

import spmd
from spmd.mesh.cluster import Cluster, Link
from spmd.mesh.dist_attr import replicated
from spmd.mesh.reductions import REDUCTIONS
from spmd.rules.draw import Draw
from spmd.runtime.arrays import reshard_blocks
from spmd.sim.verify import random_blocks

NO_LATENCY = Cluster(Link(0, 1e9), Link(0, 1e9))
KINDS = ("sum", "sum", "max", "min")


def placed(d, ranks):
    """A mesh on some of the ranks, in any order."""
    sizes = d.choice([s for s in [(1,), (2,), (3,), (4,), (2, 2), (2, 3), (4, 2)] if np.prod(s) <= ranks])
    return spmd.ProcessMesh(d.rng.permutation(ranks)[: np.prod(sizes)].tolist(), **dict(zip("ab", sizes)))


def random_case(seed, ranks=None, across=False, partial=KINDS):
    d = Draw(seed)
    mesh = placed(d, ranks) if ranks else random_mesh(d)
    shape = tuple(d.choice([1, 2, 5, 6, 8, 12, 17, 24]) for _ in range(d.integer(0, 3)))
    other = placed(d, ranks or mesh.size + 2) if across else mesh
    return d.floats(shape), random_layout(d, mesh, shape, partial), random_layout(d, other, shape, partial)


def run_case(whole, source, target, communicator, cluster=NO_LATENCY):
    blocks = random_blocks(whole, source, np.random.default_rng(0))
    own = {rank: block for rank, block in blocks.items() if rank in communicator.ranks}
    return reshard_blocks(own, source, target, whole.dtype, communicator, cluster)


def assert_right(whole, target, blocks, communicator):
    """Parts that live in other processes are fetched; all the rest is compared where it lies."""
    if target.partial and len(communicator.ranks) == 1:
        full = replicated(target.mesh, whole.shape)
        blocks, target = reshard_blocks(blocks, target, full, whole.dtype, communicator), full
    assert {*blocks} == {*communicator.ranks} & {*target.mesh.ranks}
    for rank in blocks:
        parts = [blocks[other] for other in target.mesh.group(rank, target.partial)]
        expected = whole[np.ix_(*map(target.block(rank).indices, range(whole.ndim)))]
        np.testing.assert_allclose(REDUCTIONS[target.reduction].reduce(parts), expected, atol=1e-12)
