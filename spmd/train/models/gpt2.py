"""GPT-2, as single-device code."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy import layers as nn
from spmd.frontend.numpy.layers import named
from spmd.graph.ir import Layers
from spmd.rules.ops.contraction import matmul
from spmd.rules.recorder import Tensor
from spmd.train.model import HEAD, MAX_LAYERS, PLAIN, STREAM, BuiltIn, Config, Style, Weight, layer_end

Params = Mapping[str, Tensor]
TOKENS, POSITIONS = "transformer.wte.weight", "transformer.wpe.weight"


@dataclass(frozen=True)
class GPT2(BuiltIn):
    layers: int
    hidden: int
    heads: int
    inner: int
    vocab: int
    max_seq: int
    eps: float = 1e-5
    std: float = 0.02
    tied: bool = True
    # Of the embedding, the attention weights and the residual branches.
    dropouts: tuple[float, ...] = (0.0, 0.0, 0.0)

    @staticmethod
    def from_config(config: Config) -> GPT2:
        config.one_of("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh")
        config.one_of("scale_attn_weights", True)
        config.one_of("scale_attn_by_inverse_layer_idx", False)
        config.one_of("add_cross_attention", False)

        def size(key: str, alias: str, default: int, limit: int = 2**31) -> int:
            """Transformers also takes the name that other models use, and prefers it."""
            return config.count(alias if alias in config.values else key, default, limit)

        hidden, heads = size("n_embd", "hidden_size", 768), size("n_head", "num_attention_heads", 12)
        if hidden % heads:
            raise Error(f"{config.origin}: n_embd={hidden} is no multiple of n_head={heads}. Change one of them.")
        return GPT2(
            layers=size("n_layer", "num_hidden_layers", 12, MAX_LAYERS),
            hidden=hidden,
            heads=heads,
            inner=config.count("n_inner", if_null=4 * hidden),
            vocab=config.count("vocab_size", 50257),
            max_seq=size("n_positions", "max_position_embeddings", 1024),
            eps=config.number("layer_norm_epsilon", 1e-5),
            std=config.number("initializer_range", 0.02),
            tied=config.flag("tie_word_embeddings", True),
            dropouts=tuple(config.rate(key, 0.1) for key in ("embd_pdrop", "attn_pdrop", "resid_pdrop")),
        )

    @property
    def kv_heads(self) -> int:
        return self.heads

    def with_dropouts(self, rates: tuple[float, ...]) -> GPT2:
        return replace(self, dropouts=rates)

    def weights(self) -> dict[str, Weight]:
        h, by_head = self.hidden, f"({self.heads}:tp)({self.hidden // self.heads})"
        residual_std = self.std / math.sqrt(2 * self.layers)

        def norm(name: str) -> dict[str, Weight]:
            return {f"{name}.weight": Weight((h,), mean=1), f"{name}.bias": Weight((h,))}

        def column(name: str, width: int, split: str) -> dict[str, Weight]:
            return {
                f"{name}.weight": Weight((h, width), f"_,{split}", std=self.std, is_linear=True, outputs=1),
                f"{name}.bias": Weight((width,), split),
            }

        def row(name: str, width: int, split: str) -> dict[str, Weight]:
            return {
                f"{name}.weight": Weight((width, h), f"{split},_", std=residual_std, is_linear=True, outputs=1),
                f"{name}.bias": Weight((h,)),
            }

        table = Weight((self.vocab, h), "tp,_", std=self.std)
        weights = {TOKENS: table, POSITIONS: Weight((self.max_seq, h), std=self.std)}
        for layer in range(self.layers):
            at = f"transformer.h.{layer}"
            weights |= norm(f"{at}.ln_1") | column(f"{at}.attn.c_attn", 3 * h, f"(3){by_head}")
            weights |= row(f"{at}.attn.c_proj", h, by_head) | norm(f"{at}.ln_2")
            weights |= column(f"{at}.mlp.c_fc", self.inner, "tp") | row(f"{at}.mlp.c_proj", self.inner, "tp")
        return weights | norm("transformer.ln_f") | ({} if self.tied else {HEAD: table})

    def logits(self, params: Params, ids: Tensor, random: nn.Random, dropout: float, style: Style = PLAIN) -> Tensor:
        (batch, seq), highest = ids.shape, max(self.dropouts)
        embedding, attention, residual = (dropout * (rate / highest if highest else 1) for rate in self.dropouts)

        def norm(x: Tensor, name: str) -> Tensor:
            return nn.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"], self.eps)

        def linear(x: Tensor, name: str) -> Tensor:
            y = matmul(style.operand(x, weight := params[f"{name}.weight"]), weight)
            return style.adapted(y, x, f"{name}.weight") + params[f"{name}.bias"]

        def added(x: Tensor, branch: Tensor) -> Tensor:
            return x + style.dropout(branch, residual, random)

        def block(x: Tensor, layer: int | Layers) -> Tensor:
            at = f"transformer.h.{layer}"
            qkv = linear(style.cheap(norm)(x, f"{at}.ln_1"), f"{at}.attn.c_attn")
            q, k, v = (part.reshape(batch, seq, self.heads, -1) for part in np.split(qkv, 3, -1))
            mixed = style.attention(q, k, v, attention, random, layer).reshape(x.shape)
            x = named(added(x, linear(mixed, f"{at}.attn.c_proj")), f"{STREAM}.{layer}.attn")
            wide = style.cheap(nn.gelu)(linear(style.cheap(norm)(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"))
            return added(x, linear(wide, f"{at}.mlp.c_proj"))

        table = params[TOKENS]
        x, places = nn.embedding(table, ids), params[POSITIONS]
        x = x + (places[:seq] if style.positions is None else nn.embedding(places, style.positions))
        x = named(style.dropout(x, embedding, random), layer_end(-1))
        x = style.layers(self.layers, block, x, random)
        return norm(x, "transformer.ln_f") @ (table if self.tied else params[HEAD]).T
