"""The models that torchtitan has. It builds one by its name, and takes no sizes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from spmd.train.frameworks.architecture import Architecture, Experts, Latent
from spmd.train.models.llama import MLP, OUT, QKV


class Flavor(NamedTuple):
    package: str
    name: str
    max_seq: int
    model: Architecture


def _rope(kind: str, theta: float, **others: Any) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": theta, **others}


def _llama(name: str, layers: int, hidden: int, heads: int, inner: int, is_small: bool = False) -> Flavor:
    rope = _rope("llama3", 5e5, factor=32.0 if is_small else 8.0, original_max_position_embeddings=8192)
    model = Architecture("llama", layers, hidden, heads, 8, hidden // heads, inner, 128256, is_small)
    return Flavor("llama3", name, 131072, replace(model, rope=rope, eps=1e-5))


def _qwen(name: str, layers: int, hidden: int, heads: int, inner: int, tied: bool = False) -> Flavor:
    model = Architecture("qwen3", layers, hidden, heads, 8, 128, inner, 151936, tied, rope=_rope("default", 1e6))
    return Flavor("qwen3", name, 40960, model)


def _qwen_moe(name: str, layers: int, hidden: int, heads: int, inner: int, theta: float) -> Flavor:
    model = Architecture("qwen3_moe", layers, hidden, heads, 4, 128, 0, 151936, rope=_rope("default", theta))
    return Flavor("qwen3", name, 40960, replace(model, experts=Experts(128, 8, inner, (True,) * layers)))


def _gpt_oss(name: str, layers: int, experts: int) -> Flavor:
    rope = _rope("yarn", 1.5e5, factor=32.0, original_max_position_embeddings=4096)
    model = Architecture("gpt_oss", layers, 2880, 64, 8, 64, 0, 201088, biased=(*QKV, OUT, *MLP), rope=rope, eps=1e-5)
    routed = Experts(experts, 4, 2880, (True,) * layers)
    return Flavor("gpt_oss", name, 131072, replace(model, experts=routed, window=128, swiglu_limit=7.0))


_DEEPSEEK = Architecture(
    *("deepseek_v3", 61, 7168, 128, 128, 128, 18432, 129280),
    experts=Experts(256, 8, 2048, (False,) * 3 + (True,) * 58, shared=2048, groups=(8, 4), scale=2.5),
    latent=Latent(1536, 512, 128, 64, 128),
    rope=_rope("yarn", 1e4, factor=40.0, original_max_position_embeddings=4096),
)
FLAVORS = (
    _llama("1B", 16, 2048, 32, 8192, is_small=True),
    _llama("3B", 28, 3072, 24, 8192, is_small=True),
    _llama("8B", 32, 4096, 32, 14336),
    _llama("70B", 80, 8192, 64, 28672),
    _llama("405B", 126, 16384, 128, 53248),
    _qwen("0.6B", 28, 1024, 16, 3072, tied=True),
    _qwen("1.7B", 28, 2048, 16, 6144, tied=True),
    _qwen("4B", 36, 2560, 32, 9728, tied=True),
    _qwen("8B", 36, 4096, 32, 12288),
    _qwen("14B", 40, 5120, 40, 17408),
    _qwen("32B", 64, 5120, 64, 25600),
    _qwen_moe("30B-A3B", 48, 2048, 32, 768, 1e6),
    _qwen_moe("235B-A22B", 94, 4096, 64, 1536, 5e6),
    Flavor("deepseek_v3", "671B", 16384, _DEEPSEEK),
    _gpt_oss("20b", 24, 32),
    _gpt_oss("120b", 36, 128),
)
