"""transformers' architectures from their configs, in `spmd plan`, `sweep`, `export` and `train`."""

import json

import architectures
import numpy as np
import pytest
import torch
import transformers
from commands import facts, refusal

from spmd.mesh.block import Block
from spmd.train.data.tokens import DEMO_TEXT
from spmd.train.defaults import PRESETS
from spmd.train.hub.sources import find_model
from spmd.train.hub.weights import random_reader
from spmd.train.inference import logits
from spmd.train.models.imported import Imported
from support import RUNS_ALL, cli_json, run_cli, slow

TRAIN = f"--data {DEMO_TEXT} --seq 8 --lr 1e-3 --check --sample-tokens 0"


def config_file(name, folder, **changes):
    values = architectures.config_of(name).to_dict() | {"vocab_size": 259} | changes
    if "num_hidden_layers" in changes:
        values.pop("layer_types", None)
    (path := folder / f"{name}.json").write_text(json.dumps(values))
    return path


IMPORTED = [name for name in architectures.CAUSAL if name not in ("llama", "gpt2")]


@pytest.mark.parametrize("name", IMPORTED if RUNS_ALL else ["mistral", "gemma2", "phi3", "opt"])
def test_a_causal_model_gives_transformers_logits_and_passes_the_check(name, tmp_path):
    path = config_file(name, tmp_path)
    line = f"train {path} {TRAIN} --steps 1 --mesh fsdp=2,tp=2 --strategy fsdp+tp+sp --virtual"
    assert facts(line)["check"]["ok"]
    model = find_model(str(path), False).for_length(8).model
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path)).eval()
    params, ids = {n: x.detach().numpy() for n, x in theirs.named_parameters()}, torch.randint(259, (4, 8))
    assert isinstance(model, Imported) and model.weights().keys() == params.keys()
    np.testing.assert_allclose(logits(model, params, ids.numpy()), theirs(ids).logits.detach(), atol=1e-5)
    read = random_reader(model, 0, np.dtype(np.float32))
    for key, x in params.items():
        ours = read(key, Block.whole(x.shape))
        assert abs(ours.mean() - x.mean()) < 0.01 and ours.std() == pytest.approx(x.std(), rel=0.2)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        # Its graph reads a bias of the last layer first.
        ("gpt2", {"n_layer": 3, "activation_function": "silu"}),
        # Each layer writes its keys into a new tensor.
        ("llama", architectures.LATENT | {"model_type": "minicpm3", "num_key_value_heads": 4, "num_hidden_layers": 3}),
    ],
    ids=["biases", "writes"],
)
def test_layers_that_are_scanned_pass_the_check(name, changes, tmp_path):
    path = config_file(name, tmp_path, **changes)
    assert isinstance(find_model(str(path), False).model, Imported)
    assert facts(f"train {path} {TRAIN} --steps 1 --mesh tp=2 --virtual")["check"]["ok"]


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("qwen3", {"q_proj.weight": "(2:tp)(16),_", "o_proj.weight": "_,(2:tp)(16)", "down_proj.weight": "_,tp"}),
        ("olmo2", {"k_proj.weight": "(2:tp)(8),_", "k_norm.weight": "...", "lm_head.weight": "tp,_"}),
        ("phi3", {"gate_up_proj.weight": "(2)(48:tp),_", "embed_tokens.weight": "tp,_"}),
        ("gpt_neox", {"query_key_value.bias": "(4:tp)(24)", "dense_4h_to_h.bias": "..."}),
    ],
)
def test_the_splits_are_megatrons(name, splits, tmp_path):
    weights = find_model(str(config_file(name, tmp_path)), False).model.weights()
    assert {end: next(x for n, x in weights.items() if n.endswith(end)).tensor_parallel for end in splits} == splits


def test_transformers_llama_is_planned_like_the_built_in_one(tmp_path):
    # The built-in model lacks this key, which transformers ignores.
    (path := tmp_path / "config.json").write_text(json.dumps(PRESETS["llama3-8b"] | {"rope_interleaved": None}))
    assert isinstance(find_model(str(path), False).model, Imported)
    for how in ("--strategy fsdp+tp+sp", "--auto"):
        options = f"--mesh dp=8,tp=8 --cluster h100 --batch 64 --seq 8192 {how}"
        ours, theirs = (facts(f"plan {model} {options}") for model in ("llama3-8b", path))
        for key in ("step_s", "peak_bytes"):
            assert theirs[key] == pytest.approx(ours[key], rel=0.03)


@slow
def test_a_run_on_the_torch_backend_resumes_and_exports(tmp_path):
    path = config_file("qwen3", tmp_path, num_hidden_layers=4, attention_dropout=0.1)
    run = f"train {path} {TRAIN} --save {tmp_path / 'run'} --resume {tmp_path / 'run'}"
    first = cli_json(*run.split(), "--steps", 2, "--mesh", "pp=2", "--backend", "torch")
    second = facts(f"{run} --steps 3 --export {tmp_path / 'model'}")
    whole = facts(f"train {path} {TRAIN} --steps 3 --accumulate 4")
    assert first["check"]["ok"] and first["losses"] + second["losses"] == pytest.approx(whole["losses"], rel=1e-5)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert facts(f"train {tmp_path / 'model'} {TRAIN} --steps 1")["losses"][0] < whole["losses"][0]
    config_file("qwen3", tmp_path, num_hidden_layers=4, rms_norm_eps=0.1)
    assert "another config" in refusal(f"{run} --steps 4")


@pytest.mark.parametrize("options", ["--mesh cp=2 --dtype bfloat16", "--mesh dp=2 --strategy zero --accumulate 2"])
def test_a_built_in_model_on_the_torch_backend(options):
    line = f"train demo --steps 3 --check --sample-tokens 2 --dropout 0.1 --backend torch --virtual {options}"
    assert facts(line)["check"]["ok"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    assert facts(f"train {config_file('qwen3', tmp_path)} {TRAIN} --steps 2 --device cuda")["check"]["ok"]


def test_other_tasks_are_planned_but_not_trained(tmp_path):
    bert, t5, vit = (config_file(name, tmp_path) for name in ("bert", "t5", "vit"))
    assert facts(f"sweep {bert} --gpus 2 --batch 2 --seq 8")["rows"]
    assert "decoder_input_ids" in facts(f"export {t5} --mesh dp=2,tp=2 --seq 8 --to torch")["inputs"]
    assert facts(f"plan {vit} --mesh fsdp=2,tp=2")["collectives"]
    assert "no causal model" in refusal(f"train {bert} {TRAIN}")


def test_a_repositorys_code_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    code |= dict.fromkeys(("attn_implementation", "_attn_implementation"), "someone/kernel")
    config_file("qwen3", tmp_path, **code).rename(tmp_path / "config.json")
    assert facts(f"plan {tmp_path} --mesh tp=2 --seq 8")["collectives"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", **code}))
    assert "never runs a repository's own code" in refusal(f"plan {tmp_path} --mesh tp=2")
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host with no GPU")
def test_cuda_without_a_gpu_is_refused_before_the_ranks_start():
    done = run_cli("train", "demo", "--mesh", "tp=2", "--device", "cuda")
    assert done.returncode == 2 and "finds no GPU" in done.stderr and "Traceback" not in done.stderr
