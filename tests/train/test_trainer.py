from dataclasses import replace

import numpy as np
import pytest

import spmd
from spmd.mesh.hops import Hop
from spmd.mesh.process_mesh import parse_mesh
from spmd.planner.program import Compute, Move
from spmd.rules.recorder import RECORDER
from spmd.runtime.cpu.backend import CPU
from spmd.runtime.cpu.registry import KERNELS
from spmd.train.hub.weights import random_reader
from spmd.train.models.gpt2 import GPT2
from spmd.train.optimizer import AdamW
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer

# No size here divides by all the meshes below.
MODEL = GPT2(layers=2, hidden=12, heads=3, inner=20, vocab=31, max_seq=9, std=0.3)
IDS = np.random.default_rng(0).integers(MODEL.vocab, size=(5, 8), dtype=np.int32)
BATCH = {"ids": IDS[:, :-1], "labels": IDS[:, 1:]}


def trainer(mesh, strategy, dtype="float64", model=MODEL):
    step = TrainStep(model, 5, 7, AdamW(lr=1e-2, clip=1.0), dtype=dtype, dropout=0.2, keep_grads=True)
    return Trainer(step, parallelism(strategy, parse_mesh(mesh)), random_reader(model, 0, np.dtype(dtype)))


def checked_step(run):
    before = run.snapshot()
    run.step(BATCH)
    return run.check(before, BATCH)


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        ("dp=2", "dp"),
        ("dp=7", "fsdp"),
        ("tp=2", "tp"),
        ("tp=5", "tp+sp"),
        ("sp=2", "sp"),
        ("dp=2,tp=2", "tp+sp"),
        ("dp=2,fsdp=2,tp=2", "tp+sp"),
        ("tp=2,sp=3", None),
    ],
)
def test_float64_steps_with_dropout_match_one_process(mesh, strategy):
    run = trainer(mesh, strategy)
    assert max(checked_step(run) for _ in range(2)) < 1e-9


def test_an_untied_head_in_float32_matches_one_process():
    assert checked_step(trainer("tp=2", "tp+sp", "float32", replace(MODEL, tied=False))) < 1e-4


def test_losses_do_not_depend_on_the_mesh_and_fall():
    runs = trainer("dp=1", None), trainer("dp=2,tp=2", "tp+sp+fsdp")
    alone, sharded = ([run.step(BATCH).loss for _ in range(8)] for run in runs)
    np.testing.assert_allclose(sharded, alone, rtol=1e-9)
    assert alone[-1] < alone[0] - 0.3


def test_a_step_updates_the_state_in_place():
    run = trainer("tp=2", "tp")
    run.step(BATCH)
    before = {name: x.local.ctypes.data for name, x in run.state["params"].items()}
    run.step(BATCH)
    assert all(x.local.ctypes.data == before[name] for name, x in run.state["params"].items())


def assert_caught(run, change):
    """`change` damages the plan, and returns the name of the first tensor that it spoils."""
    lowered = run.plan._lowered
    steps, slots = list(lowered.program.steps), list(lowered.program.slots)
    name = change(steps, slots, lowered.program.inputs)
    lowered.chosen.program = replace(lowered.program, steps=tuple(steps), slots=tuple(slots))
    with pytest.raises(spmd.CheckError) as caught:
        checked_step(run)
    assert f"The first tensor that differs: {name} " in str(caught.value)


@pytest.mark.parametrize("side", ["reference", "plan"])
def test_float64_decides_which_side_a_float32_gradient_is_off_on(monkeypatch, side):
    exact, name = TrainStep.loss_and_grads, "transformer.ln_f.weight"

    def slightly_off(step, state, batch):
        loss, grads = exact(step, state, batch)
        is_off = (RECORDER.get() is None) == (side == "reference") and loss.dtype == np.float32
        return loss, grads | ({name: grads[name] * 1.0002} if is_off else {})

    monkeypatch.setattr(TrainStep, "loss_and_grads", slightly_off)
    if side == "reference":
        assert checked_step(trainer("tp=2", "tp", "float32")) < 1e-4
    else:
        with pytest.raises(spmd.CheckError, match=name):
            checked_step(trainer("tp=2", "tp", "float32"))


@pytest.mark.parametrize("backward", [False, True])
def test_the_check_names_the_tensor_whose_collective_was_dropped(backward):
    def drop(steps, slots, inputs):
        found = [i for i, s in enumerate(steps) if isinstance(s, Move) and s.backward == backward]
        index = [i for i in found if steps[i].hop.kind == "all_reduce"][1]
        target = steps[index].hop.target
        steps[index] = steps[index]._replace(hop=Hop("slice", target, target))
        return slots[steps[index].writes[0]].name

    assert_caught(trainer("tp=2", "tp"), drop)


def test_the_check_names_the_sum_to_which_every_rank_added_the_bias():
    def add_bias_before_reducing(steps, slots, inputs):
        bias = inputs["state.params.transformer.h.0.mlp.c_proj.bias"]
        at = next(i for i, s in enumerate(steps) if isinstance(s, Compute) and bias in s.reads)
        reduce, add, biased = steps[at - 1], steps[at], (len(slots),)
        assert reduce.hop.kind == "all_reduce"
        slots.append(slots[reduce.reads[0]]._replace(var=None))
        steps[at - 1] = add._replace(reads=(reduce.reads[0], bias), writes=biased)
        steps[at] = reduce._replace(reads=biased, writes=add.writes)
        return slots[add.writes[0]].name

    run = trainer("tp=2", "tp")
    # Biases start at zero, where adding one twice would not show.
    run.step(BATCH)
    del run.plan._lowered.executor
    assert_caught(run, add_bias_before_reducing)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_op_of_a_step_that_has_a_tuned_kernel_runs_it(monkeypatch, dtype):
    declined, bind = [], CPU.tuned

    def noting(op, attrs, site):
        if (writer := bind(op, attrs, site)) is None and op.kernel in KERNELS and op.precise:
            declined.append(op)
        return writer

    monkeypatch.setattr(CPU, "tuned", noting)
    trainer("tp=2", "tp+sp", dtype).step(BATCH)
    assert not declined


def test_micro_batches_give_the_whole_batchs_step_for_no_more_communication():
    ids = np.random.default_rng(1).integers(MODEL.vocab, size=(8, 10), dtype=np.int32)
    # The micro-batches differ in how many of their tokens count.
    batch = {"ids": ids[:, :-1], "labels": np.where(np.tri(8, 9, dtype=bool), ids[:, 1:], np.int32(-100))}
    parallel, read = parallelism("dp", parse_mesh("dp=2")), random_reader(MODEL, 0, np.dtype("float64"))
    whole, cut = (Trainer(TrainStep(MODEL, 8, 9, dtype="float64", micro_batches=n), parallel, read) for n in (1, 4))
    np.testing.assert_allclose(*([run.step(batch) for _ in range(3)] for run in (cut, whole)), rtol=1e-10)
    assert {collective.count for collective in cut.plan.collectives} == {1}
    assert cut.plan.bytes_received <= whole.plan.bytes_received


def test_half_precision_parameters_are_updated_in_place_too():
    step, parallel = TrainStep(MODEL, 5, 7, dtype="float16"), parallelism("tp", parse_mesh("tp=2"))
    run = Trainer(step, parallel, random_reader(MODEL, 0, step.master_dtype))
    memory = {x.local.ctypes.data for x in run.state["params"].values()}
    run.step(BATCH)
    assert {x.local.ctypes.data for x in run.state["params"].values()} == memory
