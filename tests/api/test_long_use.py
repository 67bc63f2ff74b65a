"""What many calls leave behind, and what a donation leaves alone."""

import copy
import gc
import sys

import numpy as np
import pytest

import spmd

X = np.arange(1.0, 5)


def live_blocks():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.parametrize("keep", [copy.copy, copy.deepcopy, lambda x: x.local], ids=["copy", "deepcopy", "local"])
def test_what_was_kept_of_an_array_outlives_its_donation(keep):
    plan = spmd.plan(lambda state: state + 1, X, mesh="x=2", layouts={"state": "x"}, donate="state")
    state = plan(X)
    before = np.array(best := keep(state))
    for _ in range(3):
        state = plan(state)
    assert np.asarray(best).tolist() == before.tolist() and np.asarray(state).tolist() == (X + 4).tolist()


def test_an_argument_that_is_written_in_place_gathers_no_history():
    def add_one(x):
        x += 1
        return x.sum()

    x = spmd.plan(lambda x: x + 0, X, mesh="x=2", layouts={"x": "x"})(X)
    plan, counts = spmd.plan(add_one, x, mesh="x=2"), []
    for _ in range(2):
        for _ in range(500):
            plan(x)
        counts.append(live_blocks())
    assert counts[1] - counts[0] < 250 and np.asarray(x).tolist() == (X + 1000).tolist()


def test_ever_new_sizes_take_no_more_memory():
    plan = spmd.plan(lambda x: np.tanh(x.T @ x).sum(0), spmd.ArraySpec(("n", 4)), mesh="x=2", layouts={"x": "x,_"})
    counts = []
    for sizes in (range(2, 42), range(42, 142)):
        for size in sizes:
            plan(np.ones((size, 4), np.float32))
        counts.append(live_blocks())
    assert counts[1] - counts[0] < 3000
