"""Random numbers do not depend on how a batch is cut into micro-batches."""

import numpy as np
import pytest

import spmd
from spmd import nn
from spmd.mesh.process_mesh import parse_mesh
from spmd.optim import accumulate
from spmd.train.hub.weights import random_reader
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import Llama
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer
from support import cli_json

GPT = GPT2(layers=2, hidden=12, heads=3, inner=20, vocab=37, max_seq=16)
LLAMA = Llama(layers=2, hidden=12, heads=4, kv_heads=2, inner=20, vocab=37, max_seq=16, frequencies=(1.0, 0.1))


def losses(model, mesh="dp=1", dropout=0.3, **settings):
    step = TrainStep(model, 5, 7, dtype="float64", dropout=dropout, **settings)
    trainer = Trainer(step, parallelism(None, parse_mesh(mesh)), random_reader(model, 0, step.master_dtype))
    batches = np.random.default_rng(0).integers(37, size=(2, 2, 5, 7), dtype=np.int32)
    return [trainer.step({"ids": ids, "labels": labels}) for ids, labels in batches]


def test_the_command_gives_the_same_losses_with_one_and_four_micro_batches():
    options = "--dtype", "float64", "--seq", 16, "--batch", 4, "--steps", 3, "--dropout", 0.1, "--sample-tokens", 0
    one, four = (cli_json("train", "demo", *options, "--accumulate", count)["losses"] for count in (1, 4))
    np.testing.assert_allclose(four, one, rtol=1e-10)


@pytest.mark.parametrize(
    ("model", "mesh", "settings"),
    [
        (GPT, "dp=2", {"micro_batches": 2}),
        (GPT, "pp=2", {"micro_batches": 3, "flash": False, "recompute": "selective"}),
        (LLAMA, "pp=2,cp=2", {"recompute": "full"}),
    ],
)
def test_uneven_micro_batches_and_pipelines_take_the_steps_of_the_whole_batch(model, mesh, settings):
    expected = losses(model)
    assert expected[0] != pytest.approx(losses(model, dropout=0)[0], rel=1e-6)
    for actual, wanted in zip(losses(model, mesh, **settings), expected, strict=True):
        assert actual == pytest.approx(wanted, rel=1e-10)


def noisy(random, w, x):
    def loss(w):
        h = random.dropout(x @ w, 0.5) + random.normal(x.shape, x.dtype) * random.uniform((len(x), 1, 1, 1), x.dtype)
        return np.sin(nn.attention(h, h, h, dropout=0.2, random=random)).sum()

    return spmd.grad(loss)(w)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("counts", [(1,), (4,), (2, 3)], ids=["one", "four", "nested"])
def test_a_random_from_outside_accumulate_draws_as_for_the_whole_batch(counts, dtype):
    def step(w, x, number, counts=counts):
        def total(x, depth):
            return accumulate(lambda part: total(part, depth - 1), x) if depth else noisy(random, w, x)

        random = nn.Random(3, number)
        before = random.uniform(w.shape, dtype)
        return before + total(x.reshape(*counts, -1, *x.shape[1:]), len(counts)) + random.uniform(w.shape, dtype)

    rng = np.random.default_rng(0)
    args = rng.normal(size=(4, 4)).astype(dtype), rng.normal(size=(12, 3, 2, 4)).astype(dtype), np.int64(5)
    for run in (step, spmd.plan(lambda w, x, n: step(w, x, n), *args, mesh="x=2", layouts={"x": "_,x,_,_"})):
        np.testing.assert_allclose(run(*args), step(*args, counts=()), atol=1000 * np.finfo(dtype).eps)


def test_a_whole_batch_keeps_the_masks_of_version_1_checkpoints():
    def kept(x):
        return nn.Random(5, 7).dropout(x, 0.5)

    x = np.ones((2, 8), np.float32)
    for run in (kept, spmd.plan(kept, x, mesh="x=2", layouts={"x": "x,_"})):
        assert np.packbits(np.asarray(run(x)) > 0).tolist() == [92, 9]
