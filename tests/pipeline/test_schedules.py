"""The order of the passes, and where the chain of blocks is cut."""

import itertools

import numpy as np
import pytest

from spmd.planner.pipeline.balance import Load, balanced
from spmd.planner.schedules import Order

ORDERS = [Order(*sizes) for sizes in itertools.product((2, 3, 5), (1, 2, 3), (1, 2, 3, 4, 7, 11, 15))]


def even(order):
    return [1 / order.laps] * (order.passes // 2) + [2 / order.laps] * (order.passes // 2)


def test_every_pass_runs_once_after_the_one_before_it_and_alone_on_its_stage():
    rng = np.random.default_rng(0)
    for order in ORDERS:
        spans = order.spans(rng.uniform(1, 2, order.passes).tolist(), [0.0] * order.stages)
        assert len({(x.chunk, x.micro_batch, x.backward) for x in spans}) == order.passes * order.rounds
        by_batch = [spans[batch :: order.rounds] for batch in range(order.rounds)]
        by_stage = [sorted((x for x in spans if x.stage == n), key=lambda x: x.start) for n in range(order.stages)]
        assert all(a.end <= b.start + 1e-9 for row in by_batch + by_stage for a, b in itertools.pairwise(row))


def test_the_bubble_is_that_of_the_literature_even_if_the_counts_do_not_divide():
    for order in (x for x in ORDERS if x.rounds >= x.stages):
        ends, _ = order.finish(even(order), [0.0] * order.stages, 10**6)
        assert max(ends) == pytest.approx(3 * (order.rounds + (order.stages - 1) / order.laps)), order


def test_in_flight_is_the_most_that_a_stage_ever_holds():
    for order, stage in ((x, n) for x in ORDERS for n in range(x.stages)):
        most = max(itertools.accumulate(1 if 2 * n < order.passes else -1 for n, _ in order.tasks(stage)))
        assert sum(order.in_flight(stage, [1] * order.laps)) == most
        assert order.laps > 1 or most == min(order.stages - stage, order.rounds)


@pytest.mark.parametrize("laps", [1, 3])
def test_a_long_schedule_is_extended_from_a_short_one(laps):
    order = Order(4, laps, 1000)
    seconds = np.random.default_rng(1).uniform(1, 2, order.passes).tolist()
    (whole, _), (extended, played) = (order.finish(seconds, [0.0] * 4, most) for most in (10**6, 1000))
    assert played.rounds < 200
    assert extended == pytest.approx(whole, rel=1e-3)


def test_cuts_make_the_slowest_stage_as_quick_as_any_can():
    rng = np.random.default_rng(2)
    for _ in range(20):
        seconds = rng.integers(1, 9, 11)

        def slowest(cuts, seconds=seconds):
            return np.add.reduceat(seconds, cuts).max()

        cuts = balanced([Load(x, 0, 0) for x in seconds], Order(4, 1, 8), None)
        assert slowest(cuts[:-1]) == min(slowest([0, *x]) for x in itertools.combinations(range(1, 11), 3))


def test_early_stages_get_fewer_blocks_if_their_activations_would_not_fit():
    loads, order = [Load(1, 10, 0)] * 16, Order(4, 1, 8)
    assert np.diff(balanced(loads, order, None)).tolist() == [4, 4, 4, 4]
    sizes = np.diff(balanced(loads, order, 125))
    assert (sizes * [40, 30, 20, 10]).max() <= 125 and sizes.max() == 5


def test_interleaved_chunks_share_out_a_remainder_between_the_stages():
    sizes = np.diff(balanced([Load(1, 0, 0)] * 20, Order(4, 4, 8), None))
    assert sizes.reshape(4, 4).sum(0).tolist() == [5, 5, 5, 5]
