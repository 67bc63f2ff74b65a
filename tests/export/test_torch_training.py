"""`Layouts` trains a transformers model as the unsharded one trains, or refuses. The cases run on two gloo ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from spmd.export.layouts import exported
from spmd.mesh.process_mesh import parse_mesh
from spmd.train.model import Config
from spmd.train.sources import ARCHITECTURES
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from support import TIMEOUT

SIZES = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 1, "vocab_size": 61}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "llama": SIZES,
    "qwen2": SIZES | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 61, "n_positions": 8},
}
STRATEGIES = {"zero": ("zero", "dp=2"), "fsdp": ("fsdp", "fsdp=2"), "tp": ("tp", "tp=2"), "whole": ("dp", "dp=2")}


def write_exports(folder):
    for model, sizes in CONFIGS.items():
        (folder / model).mkdir()
        (folder / model / "config.json").write_text(json.dumps(config := {"model_type": model, **sizes}))
        step = TrainStep(ARCHITECTURES[model](Config(config, "config")), 4, 8)
        for name in ["whole"] if model == "gpt2" else ["zero", "fsdp", "tp"]:
            strategy, mesh = STRATEGIES[name]
            plan = step.plan(parallelism(strategy, parse_mesh(mesh)))
            content = exported(plan._shown.chosen.lowered, model, "torch")
            text = json.dumps(content)
            (folder / f"{model}-{name}.json").write_text(
                text.replace("Shard(0)", "Replicate()") if name == "whole" else text
            )
