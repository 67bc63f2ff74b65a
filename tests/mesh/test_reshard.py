import numpy as np
import pytest
from reshard_cases import NO_LATENCY, assert_right, random_case, run_case

import spmd
from spmd.mesh.cluster import Cluster, Link
from spmd.mesh.notation import parse_layout
from spmd.mesh.reshard import plan_reshard
from spmd.mesh.routes import routes
from spmd.sim.virtual import VirtualCommunicator

SQUARE = spmd.ProcessMesh(x=2, y=2)


def between(source, target, mesh=SQUARE, shape=(8, 8)):
    return parse_layout(source, mesh, shape), parse_layout(target, mesh, shape)


@pytest.mark.parametrize("across", [False, True], ids=["one-mesh", "two-meshes"])
def test_any_layout_reaches_any_other_and_moves_what_was_predicted(across):
    for seed in range(400):
        whole, source, target = random_case(seed, across=across)
        communicator = VirtualCommunicator(range(16))
        assert_right(whole, target, run_case(whole, source, target, communicator), communicator)
        delivered = max(communicator.bytes_received.values(), default=0) // 8
        reshard = plan_reshard(source, target, 8, NO_LATENCY)
        # A ring's chunks differ by one element, and the prediction takes the worst for every rank.
        assert reshard.received - sum(h.kind == "all_reduce" for h in reshard.hops) <= delivered <= reshard.received


@pytest.mark.parametrize("across", [False, True], ids=["one-mesh", "two-meshes"])
def test_without_partials_each_rank_receives_exactly_what_it_lacks(across):
    for seed in range(300):
        whole, source, target = random_case(seed, across=across, partial=())
        communicator = VirtualCommunicator(range(16))
        run_case(whole, source, target, communicator)
        for rank in target.mesh.ranks:
            has = source.block(rank).take(whole) if rank in source.mesh else []
            assert communicator.bytes_received[rank] == 8 * np.setdiff1d(target.block(rank).take(whole), has).size


@pytest.mark.parametrize(
    ("source", "target", "hops"),
    [
        ("x,y", "_,y", [("all_gather", "x")]),
        ("x+y,_", "x,_", [("all_gather", "y")]),
        ("x,_", "_,x", [("all_to_all", "x")]),
        ("x,y", "y,x", [("permute", "xy")]),
        ("x+y,_", "y,_", [("exchange", "xy")]),
        ("_,_", "x,y", [("slice", "")]),
        ("x,_", "_,_/sum:x", [("to_partial", "")]),
        ("_,_/sum:x", "x,y", [("reduce_scatter", "x")]),
        ("_,_/sum:x", "_,y", [("slice", ""), ("all_reduce", "x")]),
        ("y,_/max:x", "_,_", [("all_reduce", "x"), ("all_gather", "y")]),
        ("_,_/sum:x+y", "_,_/sum:y", [("all_reduce", "x")]),
    ],
)
def test_a_named_collective_is_used_where_it_moves_just_what_is_needed(source, target, hops):
    found = plan_reshard(*between(source, target), 4).hops
    assert [(hop.kind, "".join(hop.axes)) for hop in found] == hops


def test_replicas_share_the_sending():
    communicator = VirtualCommunicator(range(16))
    run_case(np.ones((8, 8)), *between("x,_", "y,_", spmd.ProcessMesh(x=4, y=4)), communicator)
    assert max(communicator.bytes_sent.values()) == max(communicator.bytes_received.values()) == 16 * 8


@pytest.mark.parametrize("target_mesh", [spmd.ProcessMesh(node=2, x=4), spmd.ProcessMesh([1, 0, 5, 4], node=4)])
def test_a_sender_on_the_same_node_is_preferred(target_mesh):
    cluster = Cluster(ranks_per_node=4)
    source, target = parse_layout("x", spmd.ProcessMesh(node=2, x=4), (16,)), parse_layout("node", target_mesh, (16,))
    (hop,) = plan_reshard(source, target, 4, cluster).hops
    assert {cluster.node(r.sender) == cluster.node(r.receiver) for r in routes(hop, range(8), cluster)} == {True}


def test_uneven_blocks_are_reduced_axis_by_axis():
    # At once, the rank with the largest block would receive its 4 x 3 elements from 15 others.
    layouts = between("_,_/sum:x+y", "x,y", spmd.ProcessMesh(x=4, y=4), (14, 9))
    assert plan_reshard(*layouts, 4, NO_LATENCY).received == 144 < 15 * 12


def test_time_follows_the_links_that_a_group_crosses():
    cluster = Cluster(Link(0, 1e11), Link(0, 1e9), ranks_per_node=4)
    mesh = spmd.ProcessMesh(node=2, x=4)
    near, far = (plan_reshard(*between(a, "_,_", mesh), 4, cluster) for a in ("x,_", "node,_"))
    assert (near.seconds, far.seconds) == pytest.approx((48 * 4 / 1e11, 32 * 4 / 1e9))


def test_pricing_on_16384_ranks_agrees_with_the_closed_form():
    mesh = spmd.ProcessMesh(dp=2048, tp=8)
    (hop,) = (reshard := plan_reshard(*between("dp,tp", "_,tp", mesh, (16384, 53248)), 2)).hops
    assert (hop.kind, reshard.received) == ("all_gather", (16384 - 8) * 53248 // 8)
