"""`spmd train` as its users run it, on real ranks."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from spmd.frontend.numpy import layers as nn
from spmd.train.data.tokens import DEMO_TEXT
from spmd.train.hub.sources import find_model
from support import cli_json, run_cli

RECIPE = (
    "--dtype", "float64", "--seq", 16, "--dropout", 0.1, "--lr", 0.01, "--warmup", 3, "--decay-steps", 20,
    "--no-decay", "*.bias", "--seed", 5,
)  # fmt: skip
TP = ("--mesh", "tp=2", "--strategy", "tp+sp")


def train(*args):
    return cli_json("train", "demo", "--sample-tokens", 2, *args)


def exported(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """Twenty steps on tp=2, with a checkpoint every five."""
    folder = tmp_path_factory.mktemp("straight")
    saving = "--save", folder / "saved", "--save-every", 5, "--keep", 3, "--export", folder / "model"
    return folder, train(*RECIPE, *TP, "--steps", 20, *saving, "--log", folder / "log.jsonl")


def test_a_run_resumed_on_another_mesh_matches_one_process(tmp_path):
    alone = train(*RECIPE, "--steps", 20, "--export", tmp_path / "alone")
    first = train(*RECIPE, *TP, "--steps", 10, "--save", tmp_path / "saved")
    resuming = "--mesh", "dp=3", "--strategy", "fsdp", "--resume", tmp_path / "saved"
    second = train(*resuming, "--steps", 20, "--accumulate", 1, "--export", tmp_path / "resumed")
    np.testing.assert_allclose(first["losses"] + second["losses"], alone["losses"], rtol=1e-9)
    for name, weight in exported(tmp_path / "alone").items():
        np.testing.assert_allclose(exported(tmp_path / "resumed")[name], weight, atol=1e-9)
    assert second["sample"] == alone["sample"]


def test_on_the_same_mesh_it_is_bit_identical_even_after_damage(straight, tmp_path):
    folder, report = straight
    saved = shutil.copytree(folder / "saved", tmp_path / "saved")
    assert sorted(path.name for path in saved.iterdir()) == [f"step-000000{step}" for step in (10, 15, 20)]
    for step in (15, 20):
        (saved / f"step-000000{step}" / "rank-00001.safetensors").write_bytes(b"torn")
    assert train(*TP, "--steps", 20, "--resume", saved, "--save", saved)["losses"] == report["losses"][10:]
    for file in (folder / "saved" / "step-00000020").iterdir():
        assert (saved / "step-00000020" / file.name).read_bytes() == file.read_bytes()


def test_the_log_has_a_line_for_each_step(straight):
    folder, report = straight
    rows = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    assert [(row["step"], row["loss"]) for row in rows] == list(enumerate(report["losses"], 1))
    assert [row["lr"] for row in rows[:3]] == pytest.approx([0.01 / 3, 0.02 / 3, 0.01])


def test_evaluation_and_sample_are_those_of_the_exported_weights(straight, tmp_path):
    folder, _ = straight
    (text := tmp_path / "held_out.txt").write_bytes(b"The mesh is split.\n")
    report = train(*TP, "--resume", folder / "saved", "--eval-data", text, "--prompt", "The ", "--sample-tokens", 3)
    model, weights = find_model(str(folder / "model" / "config.json"), False).model, exported(folder / "model")

    def logits(tokens):
        return model.logits(weights, np.array([tokens]), nn.Random(0), 0)[0]

    tokens, sample = list(text.read_bytes()), list(b"The ")
    scores = np.concatenate([logits(tokens[:16]), logits(tokens[16:-1])])
    assert report["eval_loss"] == pytest.approx(nn.cross_entropy(scores, np.array(tokens[1:])), rel=1e-9)
    for _ in range(3):
        sample.append(logits(sample)[-1].argmax())
    assert (report["losses"], report["sample"]) == ([], bytes(sample).decode())


def test_an_export_without_a_tokenizer_is_trained_further(straight):
    folder, first = straight
    report = cli_json("train", folder / "model", "--data", DEMO_TEXT, "--steps", 1, "--seq", 16, "--sample-tokens", 0)
    assert report["losses"][0] < first["losses"][0] - 1


def test_float16_skips_what_overflows_and_resumes_with_its_scale(tmp_path):
    # One token to a batch makes the first gradients too large for the first scales.
    run = *TP, "--dtype", "float16", "--batch", 1, "--seq", 1, "--freeze", "*.wpe.*", "--log", tmp_path / "log"
    assert train(*run, "--steps", 2, "--save", tmp_path / "saved", "--check")["check"]["ok"]
    train(*run, "--steps", 12, "--resume", tmp_path / "saved")
    rows = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(row["loss_scale"], row["skipped"]) for row in rows[:2]] == [(65536, True), (32768, True)]
    assert rows[2]["loss_scale"] == 16384
    assert not rows[-1]["skipped"]


def test_a_searched_plan_passes_the_check_and_goes_on_from_a_checkpoint(straight):
    folder, expected = straight
    report = train("--mesh", "x=2", "--auto", "--resume", folder / "saved" / "step-00000015", "--steps", 17, "--check")
    assert (report["strategy"], report["check"]["ok"]) == ("auto", True)
    np.testing.assert_allclose(report["losses"], expected["losses"][15:17], rtol=1e-9)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--save", "saved"], "holds checkpoints already"),
        (["--export", "model"], "already has a config.json"),
        (["--save", "log.jsonl/more"], "no writable folder"),
        (["--resume", "model"], "There is no checkpoint"),
        (["--resume", "saved", "--steps", 5], "--steps is the total"),
        (["--resume", "saved", "--seq", 8], "trained with --seq 16"),
        (["--data", DEMO_TEXT, "--log", DEMO_TEXT], "--log would overwrite"),
        (["--data", DEMO_TEXT, "--trace", DEMO_TEXT], "--trace would overwrite"),
        (["--accumulate", 99], "at least --accumulate"),
        (["--freeze", "*.wtf.*"], "matches no parameter"),
    ],
)
def test_a_mistake_is_refused_before_any_step(straight, args, message):
    done = run_cli("train", "demo", *args, cwd=straight[0])
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_model_that_cannot_fit_is_refused_before_it_allocates():
    assert "iB on this host" in cli_json("train", "llama3-405b", "--data", DEMO_TEXT, status=2)["error"]
