"""The settings of a run, the built-in models and the optional libraries. The command line reads this without NumPy."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from spmd.errors import Error


@dataclass(frozen=True)
class Settings:
    """Each field is the option of `spmd train` that has its name."""

    batch: int = 4
    seq: int = 0
    accumulate: int = 0
    recompute: str = "none"
    dtype: str = "float32"
    dropout: float | None = None
    seed: int = 0
    lr: float = 1e-4
    warmup: int = 0
    decay_steps: int = 0
    final_lr: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    clip: float = 1.0
    freeze: list[str] = field(default_factory=list)
    no_decay: list[str] = field(default_factory=list)
    text_key: str = "text"
    encoding: str = ""
    lora: int = 0
    lora_alpha: float = 0.0
    lora_targets: list[str] = field(default_factory=list)


def _llama3(layers: int, hidden: int, inner: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


def _qwen3_moe(layers: int, hidden: int, inner: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "num_attention_heads": heads,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    }


# As Hugging Face configs. They start from random weights.
PRESETS: dict[str, dict[str, Any]] = {
    "demo": {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 256, "n_positions": 64}
    | dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0),
    "llama3-8b": _llama3(32, 4096, 14336, 32),
    "llama3-70b": _llama3(80, 8192, 28672, 64),
    "llama3-405b": _llama3(126, 16384, 53248, 128),
    # What these leave out is as in transformers' defaults.
    "mixtral-8x7b": {"model_type": "mixtral"},
    "qwen3-30b-a3b": _qwen3_moe(48, 2048, 768, 32),
    "qwen3-235b-a22b": _qwen3_moe(94, 4096, 1536, 64),
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "max_position_embeddings": 163840,
        "rope_scaling": {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gpt-oss-120b": {"model_type": "gpt_oss"},
}


PURPOSES = {
    "filelock": "Saving or exporting",
    "huggingface_hub": "Fetching a model",
    "jinja2": "A chat template",
    "pyarrow": "A Parquet or compressed file",
    "safetensors": "A checkpoint or a file of weights",
    "tokenizers": "A model's tokenizer",
}


def hub_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        name = name.partition(".")[0]
        raise Error(f"{PURPOSES[name]} needs {name}. Install it with: pip install 'spmd-planner[hub]'.") from None
