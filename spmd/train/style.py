"""How a model's layers are carried out: what is computed again, and with which kernels. Only rounding differs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spmd.errors import Error, suggest
from spmd.frontend.numpy import layers as nn
from spmd.frontend.numpy.layers import named
from spmd.frontend.numpy.transforms import dropping, recompute
from spmd.rules.op import Function
from spmd.rules.ops.attention import causal_softmax
from spmd.rules.ops.contraction import einsum
from spmd.rules.recorder import Tensor

RECOMPUTATIONS = ("none", "selective", "alternate", "full")
# Activations named `heads.*` are `[batch, seq, heads, dim]`, as attention takes and gives them.
HEADS = "heads"


@dataclass(frozen=True)
class Style:
    """Without `flash`, attention writes out its scores and dropout keeps a mask of bytes, as GPUs did until 2022."""

    recompute: str = "none"
    flash: bool = True

    def __post_init__(self) -> None:
        if self.recompute not in RECOMPUTATIONS:
            raise Error(f"{self.recompute!r} is no kind of recomputation. {suggest(self.recompute, RECOMPUTATIONS)}")

    def layer(self, number: int, function: Function) -> Function:
        is_dropped = self.recompute == "full" or (self.recompute == "alternate" and number % 2 == 0)
        return recompute(function) if is_dropped else function

    def cheap(self, function: Function) -> Function:
        """A norm or an activation. Flash attention keeps no scores, so there these are what `selective` drops."""
        return dropping(function) if self.recompute == "selective" and self.flash else function

    def dropout(self, x: Tensor, rate: float, random: nn.Random) -> Tensor:
        return random.dropout(x, rate) if self.flash else nn.dropout_with_mask(x, rate, random)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, rate: float, random: nn.Random, layer: int) -> Tensor:
        """Causal, on `[batch, seq, heads, dim]`. Queries that are given a layout stay, and the keys come to them."""
        q = named(q, f"{HEADS}.{layer}.queries", weight=True)
        return named(self._attention(q, k, v, rate, random), f"{HEADS}.{layer}.mixed")

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, rate: float, random: nn.Random) -> Tensor:
        if self.flash:
            return nn.attention(q, k, v, causal=True, dropout=rate, random=random)

        def written_out() -> Tensor:
            grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
            scores = einsum(grouped, k, equation="bshgd,bthd->bhgst")
            weights = self.dropout(causal_softmax(scores, scale=1 / math.sqrt(q.shape[3])), rate, random)
            return einsum(weights, v, equation="bhgst,bthd->bshgd").reshape(q.shape)

        return (recompute(written_out) if self.recompute == "selective" else written_out)()


PLAIN = Style()
