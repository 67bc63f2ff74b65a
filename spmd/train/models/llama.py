"""The Llama family, as single-device code: RMS norm, rotary positions, grouped-query attention and SwiGLU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy import layers as nn
from spmd.frontend.numpy.layers import named
from spmd.graph.ir import Layers
from spmd.rules.ops.attention import rotary
from spmd.rules.ops.contraction import einsum
from spmd.rules.recorder import Tensor
from spmd.train.model import HEAD, MAX_LAYERS, PLAIN, STREAM, BuiltIn, Config, Lacking, Style, Weight, layer_end

TOKENS = "model.embed_tokens.weight"
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT, MLP = "self_attn.o_proj", ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
MAX_HEAD_DIM = 1 << 16


class Defaults(NamedTuple):
    """What transformers takes for the keys that differ between the model types, where a config leaves them out."""

    inner: int
    kv_heads: int | None
    vocab: int
    max_seq: int


FAMILIES = {
    "llama": Defaults(11008, None, 32000, 2048),
    "mistral": Defaults(14336, 8, 32000, 131072),
    "qwen2": Defaults(22016, 32, 151936, 32768),
}


@dataclass(frozen=True)
class Llama(BuiltIn):
    """`frequencies` are the rotary ones, one for each pair of a head's elements. `biased` names projections.

    The row `pad` of the embedding gets no gradient from being looked up.
    """

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    inner: int
    vocab: int
    max_seq: int
    frequencies: tuple[float, ...]
    eps: float = 1e-6
    std: float = 0.02
    tied: bool = False
    biased: tuple[str, ...] = ()
    pad: int | None = None
    # Of the attention weights.
    dropouts: tuple[float, ...] = (0.0,)

    @staticmethod
    def from_config(config: Config) -> Llama:
        config.one_of("hidden_act", "silu", "swish")
        config.one_of("rope_interleaved", False)
        config.one_of("use_sliding_window", False)
        family, hidden = config.values["model_type"], config.count("hidden_size", 4096)
        defaults, heads = FAMILIES[family], config.count("num_attention_heads", 32)
        kv_heads = config.count("num_key_value_heads", defaults.kv_heads, if_null=heads)
        head_dim = config.count("head_dim", limit=MAX_HEAD_DIM, if_null=hidden // heads)
        if heads % kv_heads or head_dim % 2:
            raise Error(
                f"{config.origin}: num_attention_heads={heads} must be a multiple of num_key_value_heads={kv_heads}, "
                f"and head_dim={head_dim} must be even. Correct them."
            )
        layers, vocab = config.count("num_hidden_layers", 32, MAX_LAYERS), config.count("vocab_size", defaults.vocab)
        if config.values.get("layer_types") not in (None, ["full_attention"] * layers):
            raise Lacking(
                f"{config.origin}: layer_types must be 'full_attention' for each layer. spmd lacks the others."
            )
        max_seq = positions = config.count("max_position_embeddings", defaults.max_seq)
        if family == "mistral" and config.values.get("sliding_window", 4096) is not None:
            # Up to the window's length, a sliding window is plain causal attention.
            max_seq = min(max_seq, config.count("sliding_window", 4096))
        biased: tuple[str, ...] = QKV if family == "qwen2" else ()
        if family == "llama":
            biased = (*QKV, OUT) * config.flag("attention_bias", False) + MLP * config.flag("mlp_bias", False)
        return Llama(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            inner=config.count("intermediate_size", defaults.inner),
            vocab=vocab,
            max_seq=max_seq,
            frequencies=_frequencies(config, head_dim, positions),
            eps=config.number("rms_norm_eps", 1e-6),
            std=config.number("initializer_range", 0.02),
            tied=config.flag("tie_word_embeddings", False),
            biased=biased,
            pad=_pad(config, vocab),
            dropouts=(config.rate("attention_dropout", 0.0),),
        )

    def with_dropouts(self, rates: tuple[float, ...]) -> Llama:
        return replace(self, dropouts=rates)

    def weights(self) -> dict[str, Weight]:
        h, head_dim = self.hidden, 2 * len(self.frequencies)
        queries, keys = self.heads * head_dim, self.kv_heads * head_dim
        # Query heads go with the key head that they share, so any head count runs on any number of ranks.
        by_group, by_head = (f"({self.kv_heads}:tp)({width // self.kv_heads})" for width in (queries, keys))
        projections = {
            QKV[0]: (queries, h, by_group, "_"),
            **dict.fromkeys(QKV[1:], (keys, h, by_head, "_")),
            OUT: (h, queries, "_", by_group),
            **dict.fromkeys(MLP[:2], (self.inner, h, "tp", "_")),
            MLP[2]: (h, self.inner, "_", "tp"),
        }
        table, norm = Weight((self.vocab, h), "tp,_", std=self.std), Weight((h,), mean=1)
        block = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
        for name, (outs, ins, out_split, in_split) in projections.items():
            block[f"{name}.weight"] = Weight(
                (outs, ins), f"{out_split},{in_split}", std=self.std, is_linear=True, outputs=0
            )
            if name in self.biased:
                block[f"{name}.bias"] = Weight((outs,), out_split)
        blocks = {f"model.layers.{layer}.{name}": x for layer in range(self.layers) for name, x in block.items()}
        return {TOKENS: table} | blocks | {"model.norm.weight": norm} | ({} if self.tied else {HEAD: table})

    def logits(
        self, params: Mapping[str, Tensor], ids: Tensor, random: nn.Random, dropout: float, style: Style = PLAIN
    ) -> Tensor:
        """As in Hugging Face's Llama, dropout falls only on the attention weights."""
        batch, seq = ids.shape

        def norm(x: Tensor, name: str) -> Tensor:
            return nn.rms_norm(x, params[f"{name}.weight"], self.eps)

        def linear(x: Tensor, at: str, name: str) -> Tensor:
            y = einsum(style.operand(x, weight := params[f"{at}.{name}.weight"]), weight, equation="bsk,nk->bsn")
            y = style.adapted(y, x, f"{at}.{name}.weight")
            return y + params[f"{at}.{name}.bias"] if name in self.biased else y

        def block(x: Tensor, layer: int | Layers) -> Tensor:
            at = f"model.layers.{layer}"
            normal = style.cheap(norm)(x, f"{at}.input_layernorm")
            q, k, v = (linear(normal, at, name).reshape(batch, seq, -1, 2 * len(self.frequencies)) for name in QKV)
            # Scores depend only on distances, so a packed record need not start at position 0.
            q, k = (rotary(part, frequencies=self.frequencies) for part in (q, k))
            mixed = style.attention(q, k, v, dropout, random, layer).reshape(batch, seq, -1)
            x = named(x + linear(mixed, at, OUT), f"{STREAM}.{layer}.attn")
            normal = style.cheap(norm)(x, f"{at}.post_attention_layernorm")
            wide = style.cheap(nn.swiglu)(linear(normal, at, MLP[0]), linear(normal, at, MLP[1]))
            return x + linear(wide, at, MLP[2])

        table = params[TOKENS]
        x = named(_embedded(table, ids, self.pad), layer_end(-1))
        x = style.layers(self.layers, block, x, random)
        return einsum(norm(x, "model.norm"), table if self.tied else params[HEAD], equation="bsk,nk->bsn")


def _embedded(table: Tensor, ids: Tensor, pad: int | None) -> Tensor:
    rows = nn.embedding(table, ids)
    if pad is None:
        return rows
    # A float64's mantissa times 2**53 is whole, so the floor keeps every value, and passes no gradient.
    mantissa, exponent = np.frexp(nn.embedding(table, np.int32(pad)).astype(np.float64))
    constant = np.ldexp(np.floor(mantissa * 2.0**53), exponent - 53).astype(rows.dtype)
    return np.where((ids == pad)[..., None], constant, rows)


def _pad(config: Config, vocab: int) -> int | None:
    if (pad := config.values.get("pad_token_id")) is None:
        return None
    if type(pad) is not int or not -vocab <= pad < vocab:
        raise Error(f"{config.origin}: pad_token_id is {pad!r}. Give a token below vocab_size={vocab}, or null.")
    return pad % vocab


def _frequencies(config: Config, head_dim: int, max_seq: int) -> tuple[float, ...]:
    # Transformers 5 writes rope_parameters, with the base inside it.
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        raise Lacking(
            f"{rope.origin} has its own values for {nested[0]}, which spmd lacks. Give one set for all layers."
        )
    for part in (config, rope):
        part.one_of("partial_rotary_factor", 1.0, None)
    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    plain = [base ** (-i / head_dim) for i in range(0, head_dim, 2)]
    kind = rope.one_of("rope_type" if "rope_type" in rope.values else "type", "default", "linear", "llama3")
    factor = 1.0 if kind == "default" else rope.positive("factor")
    if kind != "llama3":
        return tuple(frequency / factor for frequency in plain)
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if low >= high:
        raise Error(f"{rope.origin}: low_freq_factor={low} must be less than high_freq_factor={high}. Correct them.")
    # Waves that fit the original context more than `high` times stay; those that fit it less than `low` slow down.
    context = config.count(key := "original_max_position_embeddings", rope.count(key, max_seq))
    kept = (min(max((context * frequency / math.tau - low) / (high - low), 0), 1) for frequency in plain)
    return tuple(frequency * (share + (1 - share) / factor) for frequency, share in zip(plain, kept))
