"""The lower bound of a search is only as true as the bounds on reshards that it starts from."""

import itertools

import numpy as np
import pytest

from spmd.api.lazy.array import ShardedArray
from spmd.mesh.cluster import Cluster, Link
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import Factor
from spmd.mesh.presets import PRESETS
from spmd.mesh.process_mesh import parse_mesh
from spmd.mesh.reshard import plan_reshard
from spmd.planner.costs import hop_seconds
from spmd.planner.search.prices import Reshards
from spmd.runtime.collectives import Leg
from spmd.sim.virtual import VirtualCommunicator

CLUSTERS = {
    "cpu": PRESETS["cpu"],
    "h100": PRESETS["h100"],
    "pairs": Cluster(Link(1e-6, 2e9), Link(3e-6, 1e9), ranks_per_node=2),
    "slow-inside": Cluster(Link(1e-5, 1e9), Link(1e-6, 5e9), ranks_per_node=3),
}


def random_layout(rng, mesh, shape):
    factors = [[[size, ()]] if size % 3 or rng.random() < 0.7 else [[3, ()], [size // 3, ()]] for size in shape]
    places, partial = [factor for dim in factors for factor in dim], []
    for axis in rng.permutation(mesh.names).tolist():
        if (place := rng.integers(len(places) + 2)) < len(places):
            places[place][1] += (axis,)
        elif place == len(places):
            partial.append(axis)
    dims = tuple(tuple(Factor(*factor) for factor in dim) for dim in factors)
    return DistAttr(mesh, dims, tuple(partial), "max" if rng.random() < 0.1 else "sum")


def random_table(cluster, mesh, shape, seed, count=14):
    rng, mesh = np.random.default_rng(seed), parse_mesh(mesh)
    layouts = [random_layout(rng, mesh, shape) for _ in range(count)]
    return Reshards(dict.fromkeys(layouts + [layout.reduced for layout in layouts]), 4, cluster)


def hops_of(table, *pair):
    legs = itertools.pairwise(table.stops(*pair))
    return [hop for leg in legs for hop in plan_reshard(*leg, table.itemsize, table.cluster).hops]


def bounds_and_times(table):
    pairs = list(itertools.permutations(range(table.absent), 2))
    bounds = [table.seconds[pair] for pair in pairs]
    times = [sum(hop_seconds(hop, 4, table.cluster) for hop in hops_of(table, *pair)) for pair in pairs]
    assert [table.seconds[pair] for pair in pairs] == pytest.approx(times, rel=1e-6)
    return np.array(bounds), np.array(times)


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("mesh", ["x=3", "x=4,y=8", "x=2,y=3", "x=2,y=2,z=4"])
def test_no_bound_is_above_the_time_of_the_reshard(cluster, mesh):
    for seed, shape in enumerate([(), (5,), (1, 7), (6144, 3072), (3001, 4099), (2, 6144, 999)]):
        bounds, times = bounds_and_times(random_table(CLUSTERS[cluster], mesh, shape, seed))
        assert (bounds <= times * (1 + 1e-6)).all(), shape


def test_most_bounds_are_the_times_for_even_blocks():
    bounds, times = bounds_and_times(random_table(PRESETS["h100"], "dp=4,tp=8", (4096, 8192), seed=0, count=60))
    assert np.isclose(bounds, times, rtol=1e-6, atol=0).mean() > 0.85


@pytest.mark.parametrize("shape", [(6, 5), (1, 9)])
def test_every_chain_of_hops_keeps_the_value(shape):
    table = random_table(CLUSTERS["pairs"], "x=2,y=3", shape, seed=1, count=20)
    whole, rng = np.arange(1.0, 1 + np.prod(shape)).reshape(shape), np.random.default_rng(0)
    communicator = VirtualCommunicator(table.layouts[0].mesh.ranks)
    for pair in itertools.permutations(range(table.absent), 2):
        source, target = (table.layouts[end] for end in pair)
        array = ShardedArray(source, whole.dtype, random_parts(whole, source, rng), communicator, source.mesh)
        for hop in hops_of(table, *pair):
            assert hop.source == array.layout
            blocks = {rank: np.empty(hop.target.block(rank).shape) for rank in communicator.ranks}
            communicator.carry_out([Leg(hop, array._held, blocks)], table.cluster)
            array = ShardedArray(hop.target, whole.dtype, blocks, communicator, source.mesh)
        assert array.layout == target
        np.testing.assert_allclose(np.asarray(array), whole)


def random_parts(whole, layout, rng):
    """Blocks whose parts are unequal, and add up to the whole or have it as their maximum."""
    parts = rng.random((layout.mesh.count(layout.partial), *whole.shape))
    parts = parts * whole / (parts.sum(0) if layout.reduction == "sum" else parts.max(0))
    positions = {rank: layout.mesh.position(layout.mesh.coords(rank), layout.partial) for rank in layout.mesh.ranks}
    return {rank: layout.block(rank).take(parts[position]).copy() for rank, position in positions.items()}
