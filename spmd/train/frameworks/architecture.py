"""A model's sizes and kinds of layer, read from its config without tracing it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spmd.errors import Error
from spmd.train.model import Config, Model
from spmd.train.models.gpt2 import GPT2
from spmd.train.models.llama import FAMILIES, MLP, OUT, QKV, Llama

IMPORTED = ("qwen3", "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss")
ELSE = "Export its layouts with --to torch."


class Experts(NamedTuple):
    """`layers` says which layers have them. A token goes to `top` of them, within `groups[1]` of `groups[0]` groups."""

    number: int
    top: int
    inner: int
    layers: tuple[bool, ...]
    is_normalized: bool = True
    shared: int = 0
    groups: tuple[int, int] = (1, 1)
    scale: float = 1.0


class Latent(NamedTuple):
    """Of multi-head latent attention: the ranks of the queries and the keys, and the parts of a head."""

    q_rank: int | None
    kv_rank: int
    plain_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class Architecture:
    """`inner` is the width of the dense MLPs, if there are any. Every other layer may have a sliding `window`.

    What is left out of comparisons changes no shape and no cost.
    """

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocab: int
    tied: bool = False
    biased: tuple[str, ...] = ()
    experts: Experts | None = None
    latent: Latent | None = None
    window: int = 0
    swiglu_limit: float = 0.0
    rope: Mapping[str, Any] = field(default_factory=dict, compare=False)
    eps: float = field(default=1e-6, compare=False)
    std: float = field(default=0.02, compare=False)
    balancing_loss: float = field(default=0.0, compare=False)


def architecture_of(model: Model, config: Mapping[str, Any], seq: int) -> Architecture:
    family = config["model_type"]
    if isinstance(model, GPT2 | Llama):
        is_llama = isinstance(model, Llama)
        return Architecture(
            *(family, model.layers, model.hidden, model.heads, model.kv_heads),
            head_dim=2 * len(model.frequencies) if isinstance(model, Llama) else model.hidden // model.heads,
            inner=model.inner,
            vocab=model.vocab,
            tied=model.tied,
            biased=getattr(model, "biased", (*QKV, OUT, *MLP)),
            rope=_rope(config) if is_llama else {},
            eps=model.eps,
            std=model.std,
        )
    if family in IMPORTED:
        from spmd.train.models.transformers import config_of

        return _imported(Config(config_of(config).to_dict(), f"This {family}"), seq)
    if family in ("gpt2", *FAMILIES):
        raise Error(f"This {family} has a window, an activation or positions that are not exported to trainers. {ELSE}")
    raise Error(f"Trainers are given {', '.join(('gpt2', *FAMILIES, *IMPORTED))}, and this is a {family}. {ELSE}")


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers 5 writes it."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.pop("type", "default")
    if rope.get("rope_type", kind) == "llama3" and (context := config.get(key := "original_max_position_embeddings")):
        rope[key] = context
    return {"rope_type": kind, "rope_theta": config.get("rope_theta", 10000.0)} | rope


def _imported(config: Config, seq: int) -> Architecture:
    values, count = config.values, config.count
    family, layers, heads = values["model_type"], count("num_hidden_layers"), count("num_attention_heads")
    is_oss, rope = family == "gpt_oss", _rope(values)
    usual: dict[str, Any] = {"hidden_act": "silu", "attention_bias": is_oss, "router_jitter_noise": 0}
    usual |= {"partial_rotary_factor": 1, "swiglu_alpha": 1.702}
    if is_oss:
        usual["layer_types"] = [("sliding_attention", "full_attention")[layer % 2] for layer in range(layers)]
    elif (values.get("sliding_window") or seq) < seq:
        usual["sliding_window"] = None
    if odd := [key for key, x in usual.items() if {**values, **rope}.get(key, x) != x]:
        raise Error(f"Trainers are given a {family} only with {odd[0]}={usual[odd[0]]!r}. {ELSE}")
    experts, latent = _experts(config, layers), None
    if family == "deepseek_v3":
        dims = map(count, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        latent = Latent(values["q_lora_rank"], *dims)
    return Architecture(
        *(family, layers, count("hidden_size"), heads, count("num_key_value_heads", if_null=heads)),
        head_dim=latent.value_dim if latent else count("head_dim", if_null=count("hidden_size") // heads),
        inner=0 if experts and all(experts.layers) else count("intermediate_size"),
        vocab=count("vocab_size"),
        tied=config.flag("tie_word_embeddings", False),
        biased=(*QKV, OUT, *MLP) * is_oss,
        experts=experts,
        latent=latent,
        window=count("sliding_window") if is_oss else 0,
        swiglu_limit=config.number("swiglu_limit", 0) * is_oss,
        rope=rope,
        eps=config.number("rms_norm_eps", 0),
        std=config.number("initializer_range", 0),
        balancing_loss=config.number("router_aux_loss_coef", 0) * config.flag("output_router_logits", False),
    )


def _experts(config: Config, layers: int) -> Experts | None:
    values, count = config.values, config.count
    if (family := values["model_type"]) == "qwen3":
        return None
    top = count("num_experts_per_tok")
    if family in ("mixtral", "gpt_oss"):
        return Experts(count("num_local_experts"), top, count("intermediate_size"), (True,) * layers)
    inner, is_normalized = count("moe_intermediate_size"), config.flag("norm_topk_prob", False)
    if family == "qwen3_moe":
        step, dense = count("decoder_sparse_step"), values["mlp_only_layers"] or ()
        routed = tuple((layer + 1) % step == 0 and layer not in dense for layer in range(layers))
        experts = Experts(count("num_local_experts"), top, inner, routed, is_normalized)
    else:
        routed = tuple(layer >= values["first_k_dense_replace"] for layer in range(layers))
        shared, groups = inner * values["n_shared_experts"], (count("n_group"), count("topk_group"))
        scale = config.positive("routed_scaling_factor")
        experts = Experts(count("n_routed_experts"), top, inner, routed, is_normalized, shared, groups, scale)
    return experts if any(routed) else None
