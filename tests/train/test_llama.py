import json
import math
import sys

import numpy as np
import pytest

import spmd
from spmd.mesh.process_mesh import parse_mesh
from spmd.train.hub.sources import find_model
from spmd.train.hub.weights import random_reader
from spmd.train.optimizer import AdamW
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer
from support import cli_json

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 36,
    "intermediate_size": 22,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 31,
    "initializer_range": 0.2,
}
IDS = np.random.default_rng(0).integers(31, size=(4, 8), dtype=np.int32)
BATCH = {"ids": IDS[:, :-1], "labels": IDS[:, 1:]}


def llama(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return find_model(str(folder / "config.json"), with_weights=False).model


def checked_steps(model, mesh, strategy, dtype="float64", **settings):
    step = TrainStep(model, 4, 7, AdamW(1e-2, clip=1.0), dtype, dropout=0.1, keep_grads=True, **settings)
    run = Trainer(step, parallelism(strategy, parse_mesh(mesh)), random_reader(model, 0, np.dtype("float64")))
    for _ in range(2):
        before = run.snapshot()
        run.step(BATCH)
        yield run.check(before, BATCH)


@pytest.mark.parametrize(
    ("mesh", "strategy", "changes"),
    [
        ("tp=2", "tp+sp", {"tie_word_embeddings": True}),
        ("dp=3", "fsdp", {"model_type": "qwen2"}),
        ("dp=2,tp=4", "tp", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
        ("sp=2", "sp", {}),
        ("x=2", "auto", {}),
    ],
)
def test_nine_heads_over_three_key_heads_match_one_process(tmp_path, mesh, strategy, changes):
    assert max(checked_steps(llama(tmp_path, **changes), mesh, strategy)) < 1e-9


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_half_precision_matches_one_process(tmp_path, dtype, micro_batches):
    errors = checked_steps(llama(tmp_path), "dp=2,tp=2", "tp+sp", dtype, micro_batches=micro_batches)
    assert 0 < max(errors) < 5e-2


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("llama3-8b", 8_030_261_248), ("llama3-70b", 70_553_706_496), ("llama3-405b", 405_853_388_800)],
)
def test_the_presets_have_their_published_sizes(name, parameters):
    weights = find_model(name, with_weights=False).model.weights()
    assert sum(math.prod(weight.shape) for weight in weights.values()) == parameters


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "type='yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "mamba"}, "model_type='mamba'"),
        ({"hidden_size": None}, "gives no hidden_size"),
        ({"num_key_value_heads": 2}, "num_key_value_heads=2"),
    ],
)
def test_a_config_that_asks_for_what_we_lack_is_refused_by_name(tmp_path, changes, named, monkeypatch):
    """Without transformers, which would take most of these."""
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(spmd.Error, match=named):
        llama(tmp_path, **changes)


def test_llama3s_rope_scaling_gives_the_frequencies_of_transformers():
    frequencies = np.array(find_model("llama3-8b", with_weights=False).model.frequencies)
    np.testing.assert_allclose(frequencies[[1, 30, 33, 63]], [0.8146172, 1.3718937e-3, 3.1269365e-4, 3.068926e-7], 1e-6)


def test_smollm2_on_two_ranks_gives_the_loss_of_transformers(tmp_path):
    (text := tmp_path / "text.txt").write_text("Nine heads do not divide by two, but the plan runs on two ranks.")
    run = "--mesh", "tp=2", "--strategy", "tp+sp", "--batch", 1, "--seq", 17, "--steps", 1, "--sample-tokens", 0
    report = cli_json("train", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", text, *run)
    assert report["losses"] == pytest.approx([5.08088], rel=1e-5)
