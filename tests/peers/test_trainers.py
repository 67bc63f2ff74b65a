"""Exports, loaded by the config code of Megatron-LM and torchtitan. `make test-peers` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from commands import facts

from spmd.mesh.process_mesh import parse_mesh
from spmd.train.defaults import PRESETS
from spmd.train.frameworks.flavors import FLAVORS
from spmd.train.strategies import parallelism
from support import ROOT

TRAINERS = Path(os.environ.get("SPMD_PEERS", ROOT / ".venv" / "peers")).absolute() / "trainers"
YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
CONFIGS = {
    "gpt2": {"model_type": "gpt2"},
    "mistral": {"model_type": "mistral"},
    "biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
    | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "num_key_value_heads": 4},
    "qwen3": {"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4.0}},
    "sparse": {"model_type": "qwen3_moe", "mlp_only_layers": [1], "decoder_sparse_step": 2}
    | {"output_router_logits": True},
    "yarn": PRESETS["deepseek-v3"] | {"rope_scaling": YARN, "num_hidden_layers": 5},
}
BOTH = [
    ("llama3-8b", "dp=8", "dp", "--dtype float32"),
    ("llama3-8b", "dp=4,fsdp=8", "hsdp", "--recompute full"),
    ("llama3-70b", "fsdp=4,cp=2,tp=4", "fsdp+tp+sp", ""),
    ("llama3-405b", "pp=8,dp=2,tp=8", "dp+tp+sp", "--interleave 2"),
    ("llama3-8b", "pp=4,tp=2", "tp", "--stage-layers 0,16,16,0"),
    ("qwen3-30b-a3b", "dp=2,fsdp=2,ep=4,tp=2", "hsdp+tp+sp+ep:tp", "--recompute selective"),
    ("deepseek-v3", "fsdp=4,ep=8,cp=2", "fsdp+ep:cp", ""),
    ("gpt-oss-120b", "fsdp=8,cp=2", "fsdp+ep+ep:cp", ""),
]
CASES = {
    "megatron": [
        *BOTH,
        ("gpt2", "dp=2,tp=4", "dp+tp", "--dtype float16 --seq 1024"),
        ("llama3-70b", "dp=4,pp=4,tp=8", "zero+tp+sp", "--dtype fp8 --recompute alternate"),
        ("llama3-8b", "dp=4,pp=4,cp=2,tp=2", "zero+tp+sp", "--interleave 3 --grad-dtype bfloat16"),
        ("llama3-8b", "dp=2,zero=8", "dp+zero", ""),
        ("llama3-8b", "zero=2,fsdp=8", "zero+fsdp", ""),
        ("mixtral-8x7b", "pp=2,dp=2,ep=4,tp=2", "zero+tp+sp", "--dtype fp8 --recompute selective"),
        ("deepseek-v3", "pp=16,dp=2,ep=32", "zero", "--interleave 2 --batch 1024 --recompute selective"),
        ("qwen3-235b-a22b", "pp=7,ep=8", "ep", "--interleave 2"),
    ],
    "torchtitan": [
        *BOTH,
        ("llama3-70b", "pp=4,fsdp=4,tp=8", "fsdp+tp+sp", "--recompute selective"),
        ("deepseek-v3", "pp=16,fsdp=2,ep=32", "fsdp", "--interleave 2 --batch 1024"),
    ],
}


def export(folder, trainer, model, options):
    """`model` is a preset's name or a config. Returns the export's file and its facts."""
    file = folder / f"export_{len([*folder.iterdir()])}.{'sh' if trainer == 'megatron' else 'py'}"
    if isinstance(model, dict):
        file.with_suffix(".json").write_text(json.dumps(model))
        model = file.with_suffix(".json")
    return str(file), facts(f"export {model} --to {trainer} --cluster h100 --out {file} {options}")


def run_in(trainer, job, cases):
    line = [TRAINERS / "bin" / "python", Path(__file__).parent / f"in_{trainer}.py", job, json.dumps(cases)]
    environment = os.environ | {"PYTHONPATH": str(TRAINERS / "megatron"), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


def parameters_in_transformers(config):
    with torch.device("meta"):
        made = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(json.loads(json.dumps(config)))
        return sum(x.numel() for x in transformers.AutoModelForCausalLM.from_config(made).parameters())


@pytest.mark.parametrize("trainer", CASES)
def test_the_trainer_accepts_each_export_and_forms_the_groups_of_the_mesh(tmp_path, trainer):
    cases, expected = [], []
    for model, mesh, strategy, more in CASES[trainer]:
        options = f"--mesh {mesh} --strategy {strategy} --batch 512 --seq 4096 --accumulate 16 {more}"
        file, made = export(tmp_path, trainer, CONFIGS.get(model, model), options)
        parallel = parallelism(strategy, grid := parse_mesh(mesh))
        sharding = next((name for name in ("fsdp", "zero") if name in parallel.axes), None)
        # Without sharding, Megatron-LM's group is the one that sums gradients.
        shards = (sharding, "ep", "cp") if sharding else ("dp", "ep") * (trainer == "megatron")
        axes = {name: parallel._axes(name) for name in ("tp", "cp", "pp")}
        axes |= {"ep": parallel.expert_axes, "shards": parallel._axes(*shards)}
        cases.append((file, grid.size, rank := grid.size - 3))
        expected.append(
            {
                "groups": {name: sorted(grid.group(rank, along)) for name, along in axes.items()},
                "sharding": sharding,
                "sp": "sp" in parallel.axes,
                "micro_batches": 16,
                "stage_layers": made["stage_layers"],
                "dtype": more.split()[1] if more.startswith("--dtype") else "bfloat16",
            }
        )
    for case, theirs, ours in zip(CASES[trainer], run_in(trainer, "layout", cases), expected, strict=True):
        assert theirs == ours, case


def test_megatron_builds_as_many_parameters_as_transformers(tmp_path):
    configs = [*CONFIGS.values(), *PRESETS.values()]
    cases = [export(tmp_path, "megatron", config, "--mesh dp=1")[:1] for config in configs]
    assert run_in("megatron", "parameters", cases) == [*map(parameters_in_transformers, configs)]


def test_each_flavor_of_torchtitan_has_as_many_parameters_as_the_config_that_selects_it(tmp_path):
    configs, cases = [], []
    for package, name, _, model in FLAVORS:
        config = {"model_type": model.family, "num_hidden_layers": model.layers, "hidden_size": model.hidden}
        config |= {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads, "vocab_size": model.vocab}
        config |= {"tie_word_embeddings": model.tied} | ({"intermediate_size": model.inner} if model.inner else {})
        config |= {} if model.latent else {"head_dim": model.head_dim}
        if model.family == "qwen3_moe":
            config |= {"moe_intermediate_size": model.experts.inner, "norm_topk_prob": True}
        if model.family == "gpt_oss":
            config |= {"num_local_experts": model.experts.number}
        file, made = export(tmp_path, "torchtitan", config, "--mesh dp=1")
        assert (made["model"], made["flavor"]) == (package, name)
        configs.append(config)
        cases.append([file])
    assert run_in("torchtitan", "parameters", cases) == [*map(parameters_in_transformers, configs)]
