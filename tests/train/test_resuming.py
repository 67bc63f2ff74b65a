"""A run goes on only with its own model and tokenizer, from each version of the format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import facts, printed, refusal
from tiny_models import LLAMA, QUICK, RECORDS, WORDS, write_json, write_model, write_tokenizer

# Each holds two steps of TRAIN with a tokenizer that adds no tokens, written by the spmd of its format version.
SAMPLES = {version: Path(__file__).with_name(f"run_v{version}") for version in (1, 2)}
TRAIN = f"train model --data data.jsonl {QUICK} --lr 0.01"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text(RECORDS)
    return write_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_attention_heads": 4}, "head count (2, where model has 4)"),
        ({"rope_theta": 500.0}, "rotary frequencies"),
        ({"rms_norm_eps": 1e-3}, "epsilon"),
        ({"pad_token_id": 3}, "pad_token_id"),
        ({"eos_token_id": 1}, "eos_token_id 2, not 1"),
    ],
)
def test_another_model_of_the_same_shapes_is_refused(model, changes, named):
    printed(f"{TRAIN} --steps 1 --save run")
    write_json(model / "config.json", LLAMA | changes)
    assert named in refusal(f"{TRAIN} --resume run")


@pytest.mark.parametrize("changes", [{"words": [*WORDS[:-2], "e", "d"]}, {"template": "<s> $A"}])
def test_another_tokenizer_is_refused(model, changes):
    printed(f"{TRAIN} --steps 1 --save run")
    write_tokenizer(model, **changes)
    assert "another tokenizer" in refusal(f"{TRAIN} --resume run")


def test_the_same_model_may_move_and_be_saved_anew(model):
    whole = facts(f"{TRAIN} --steps 3 --save run --save-every 1")
    moved = shutil.move(model, "moved")
    write_json(Path(moved, "config.json"), LLAMA | {"use_cache": False, "max_position_embeddings": 99})
    write_json(Path(moved, "tokenizer.json"), json.loads(Path(moved, "tokenizer.json").read_text()))
    line = TRAIN.replace("model", "moved")
    assert facts(f"{line} --steps 3 --resume run/step-00000001")["losses"] == whole["losses"][1:]


def test_a_resumed_run_keeps_its_own_dropout(model):
    write_json(model / "config.json", LLAMA | {"attention_dropout": 0.5})
    whole = facts(f"{TRAIN} --steps 4 --save run --save-every 2")["losses"]
    assert whole == facts(f"{TRAIN} --steps 4 --dropout 0.5")["losses"]
    write_json(model / "config.json", LLAMA)
    assert facts(f"{TRAIN} --steps 4 --resume run/step-00000002")["losses"] == whole[2:]


@pytest.mark.parametrize("version", SAMPLES)
def test_each_version_of_the_format_goes_on_as_if_it_had_never_stopped(version):
    assert json.loads(next(SAMPLES[version].glob("*/index.json")).read_text())["version"] == version
    output = printed(f"{TRAIN} --steps 5 --resume {SAMPLES[version]} --json")
    losses = json.loads(output.splitlines()[-1])["losses"]
    np.testing.assert_allclose(losses, facts(f"{TRAIN} --steps 5")["losses"][2:], rtol=1e-5)
    assert "batches differ" not in output


def test_a_run_of_version_1_says_if_its_batches_are_now_others(model):
    write_tokenizer(model, "<s> $A")
    assert "the batches differ" in printed(f"{TRAIN} --steps 3 --resume {SAMPLES[1]}")
