"""A plan's calls are bound once. These are the ways in which that could go stale."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import spmd
from spmd.graph.tree import leaves
from spmd.planner.program import Move, walk
from spmd.train.hub.weights import random_reader
from spmd.train.models.gpt2 import GPT2
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer

RNG = np.random.default_rng(0)
SIZES = pytest.mark.parametrize("size", [4, 200], ids=["copied", "bound-in-each-run"])


def update(state, x):
    total = state["total"] + x.T.reshape(x.shape) * 2
    return {"total": total, "swapped": state["count"] + 1, "count": state["swapped"] * 2}, total.sum(0)


@SIZES
def test_states_may_take_turns_and_results_outlive_later_runs(size):
    def fresh():
        return {name: RNG.normal(size=(size, size)) for name in ("total", "swapped", "count")}

    states = [fresh(), fresh()]
    expected, pairs = list(states), []
    plan = spmd.plan(update, states[0], states[0]["total"], mesh="x=2", layouts={"state": "x,_"}, donate="state")
    for turn in (0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 0):
        x = RNG.normal(size=(size, size))
        (states[turn], found), (expected[turn], wanted) = plan(states[turn], x), update(expected[turn], x)
        pairs.append((found, wanted))
    pairs += [(state[name], right[name]) for state, right in zip(states, expected) for name in right]
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, atol=1e-9)


@SIZES
def test_a_plan_keeps_no_argument_or_result_alive(size):
    x = RNG.normal(size=(size, size))
    plan = spmd.plan(lambda x: x[1:].T * 2, x, mesh="x=1")
    references = [weakref.ref(plan(x).local) for _ in range(3)] + [weakref.ref(x)]
    del x
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_constant_is_not_overwritten_by_the_op_that_reads_it_last():
    x = RNG.normal(size=5)
    plan = spmd.plan(lambda x: np.exp(np.arange(5.0) * 2 + x) * x, x, mesh="x=1")
    for _ in range(3):
        np.testing.assert_allclose(plan(x), np.exp(np.arange(5.0) * 2 + x) * x)


def test_arguments_nested_otherwise_are_still_refused_after_a_good_call():
    x = np.ones(3)
    plan = spmd.plan(lambda d: d["a"] - d["b"][0], {"a": x, "b": [x]}, mesh="x=1")
    plan({"a": x, "b": [x]})
    np.testing.assert_array_equal(plan({"b": (x,), "a": 3 * x}), 2 * x)
    for wrong in ({"a": x, "b": [x, x]}, {"a": [x], "b": [x]}, {"a": None, "b": [x]}, {"a": x, "c": [x]}):
        plan({"a": x, "b": [x]})
        with pytest.raises(spmd.Error, match="structure"):
            plan(wrong)


def test_leaves_keep_their_names_at_any_depth():
    def digits(a, d, e):
        return a[0] * 10_000 + a[1][0] * 1000 + d["z"]["y"] * 100 + d["b"] * 10 + e

    def arguments(*numbers):
        a, b, c, d, e = (np.array([x]) for x in numbers)
        return [a, (b, None)], {"z": {"y": c}, "gap": None, "b": d}, e

    plan = spmd.plan(digits, *arguments(0, 0, 0, 0, 0), mesh="x=1")
    assert [int(plan(*arguments(*range(n, n + 5)))) for n in (1, 2, 3)] == [12345, 23456, 34567]


def test_a_donated_result_is_refused_the_second_time_and_a_read_only_one_is_left_alone():
    plan = spmd.plan(lambda x: x + 1, np.zeros(4), mesh="x=1", donate="x")
    old = plan(plan(plan(np.zeros(4))))
    new = plan(old)
    with pytest.raises(spmd.Error, match="donated"):
        plan(old)
    (block := new.local).flags.writeable = False
    assert (np.asarray(plan(new)).tolist(), block.tolist()) == ([5] * 4, [4] * 4)


def test_brief_kernels_share_a_call_from_python():
    model = GPT2(2, 32, 4, 64, 64, 16)
    parallel, read = parallelism("dp", spmd.ProcessMesh(dp=1)), random_reader(model, 0, np.dtype("float32"))
    batch = dict.fromkeys(("ids", "labels"), RNG.integers(64, size=(4, 16), dtype=np.int32))
    trainer = Trainer(TrainStep(model, 4, 16, keep_grads=True), parallel, read)
    for _ in range(3):
        before = trainer.snapshot()
        trainer.step(batch)
    assert trainer.check(before, batch) < 1e-4
    ops = [step for step, _ in walk(trainer.plan._lowered.program.steps) if not step.is_view]
    assert len(trainer.plan._lowered.executor._recording.calls) < len(ops) / 2


@pytest.mark.parametrize("fuse", [True, False])
def test_small_ops_join_a_batch_with_the_same_bits_and_only_while_warnings_are_off(fuse):
    def function(x, w, b, y):
        return np.maximum((x @ w + b) / y, y).astype(np.float64) * 3

    x, w, b, y = (RNG.normal(size=shape).astype(np.float32) for shape in ((32, 32), (32, 32), 32, (32, 32)))
    y[0, :4] = 0, np.nan, np.inf, -np.inf
    plan = spmd.plan(function, x, w, b, y, mesh="x=1", fuse=fuse)
    with np.errstate(all="ignore"):
        quiet, calls = np.asarray(plan(x, w, b, y)), len(plan._lowered.executor._recording.calls)
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        np.testing.assert_array_equal(plan(x, w, b, y), quiet)
    assert (calls < len(plan._lowered.executor._recording.calls)) == fuse


def trainer_of(strategy, mesh, **planning):
    model = GPT2(2, 128, 4, 512, 1024, 128)
    parallel, read = parallelism(strategy, spmd.ProcessMesh(**mesh)), random_reader(model, 0, np.dtype("float32"))
    batch = dict.fromkeys(("ids", "labels"), RNG.integers(1024, size=(4, 128), dtype=np.int32))
    return Trainer(TrainStep(model, 4, 128, dropout=0.1), parallel, read, **planning), batch


def test_a_steady_training_step_allocates_no_array():
    trainer, batch = trainer_of("fsdp", {"dp": 2})
    for _ in range(3):
        trainer.step(batch)
    tracemalloc.start()
    trainer.step(batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Python's own objects and NumPy's buffers are less than one activation of a rank.
    assert peak < 2 * 128 * 128 * 4


@pytest.mark.parametrize(("strategy", "mesh"), [("zero", {"dp": 2}), ("tp+sp", {"tp": 2}), ("pp", {"pp": 2})])
def test_a_resident_state_is_that_of_ordinary_calls(strategy, mesh):
    (trainer, batch), (other, _) = (trainer_of(strategy, mesh) for _ in range(2))
    state = other.state
    for _ in range(4):
        loss, results = trainer.step(batch).loss, other.plan(state, other.definition.cut(batch))
        state = results["state"]
        assert loss == float(results["loss"])
    for (name, found), wanted in zip(leaves(trainer.state).items(), leaves(state).values(), strict=True):
        np.testing.assert_array_equal(found, wanted, name)


def test_a_resident_state_outlives_a_refused_batch_but_not_a_step_that_failed_half_way():
    trainer, batch = trainer_of("dp", {"dp": 2})
    trainer.step(batch), trainer.step(batch)
    for wrong, message in (({"ids": batch["ids"]}, "needs"), (batch | {"ids": batch["ids"] * 1.0}, "was made for")):
        with pytest.raises(spmd.Error, match=message):
            trainer.step(wrong)
    assert int(trainer.state["step"]) == 2
    with pytest.raises(spmd.Error, match="5000"):
        trainer.step(batch | {"labels": np.full_like(batch["labels"], 5000)})
    for use in (lambda: int(trainer.state["step"]), lambda: trainer.step(batch)):
        with pytest.raises(spmd.Error, match="donated"):
            use()


def test_small_gradients_are_reduced_together():
    def starts(trainer):
        moves = [step for step, _ in walk(trainer.plan._lowered.program.steps) if isinstance(step, Move)]
        return sum(not move.bucketed and not move.hop.is_local for move in moves)

    (fused, batch), (plain, _) = (trainer_of("dp", {"dp": 3}, fuse=fuse) for fuse in (True, False))
    assert starts(fused) < starts(plain) / 2
    assert fused.plan.bytes_received == plain.plan.bytes_received
    for _ in range(2):
        assert fused.step(batch) == pytest.approx(plain.step(batch), rel=1e-5)


def test_a_large_results_memory_is_used_again_only_once_no_view_of_it_is_left():
    x = RNG.normal(size=(512, 512))
    plan = spmd.plan(lambda x: x * 2, x, mesh="x=1")
    row = plan(x).local[3]
    address = row.ctypes.data
    assert plan(-x).local[3].ctypes.data != address
    np.testing.assert_array_equal(row, 2 * x[3])
    del row
    tracemalloc.start()
    assert plan(x).local[3].ctypes.data == address
    assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    tracemalloc.stop()
