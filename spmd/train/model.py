"""What training needs of an architecture, and the styles in which its layers may be carried out."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from spmd.errors import Error, suggest
from spmd.frontend.numpy import layers as nn
from spmd.frontend.numpy.function import ArraySpec
from spmd.frontend.numpy.layers import Random, named
from spmd.frontend.numpy.scans import through_layers
from spmd.frontend.numpy.transforms import dropping, recompute
from spmd.mesh.block import Array, Shape
from spmd.mesh.reductions import is_fp8
from spmd.rules.op import Function
from spmd.rules.ops.attention import causal_softmax
from spmd.rules.ops.contraction import einsum, quantize
from spmd.rules.ops.creation import arange
from spmd.rules.recorder import Tensor

RECOMPUTATIONS = ("none", "selective", "alternate", "full")
# Activations named `heads.*` are `[batch, seq, heads, dim]`, as attention takes and gives them.
HEADS = "heads"


@dataclass(frozen=True)
class Style:
    """Without `flash`, attention writes out its scores and dropout keeps a mask of bytes, as GPUs did until 2022.

    `positions` start anew at each record of a packed row. `adapted(y, x, name)` adds to the product `y` of `x` and a
    weight what its adapter gives.
    """

    recompute: str = "none"
    flash: bool = True
    positions: Tensor | None = None
    adapted: Callable[[Tensor, Tensor, str], Tensor] = field(default=lambda y, x, name: y)
    _quantized: dict[int, Tensor] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if self.recompute not in RECOMPUTATIONS:
            raise Error(f"{self.recompute!r} is no kind of recomputation. {suggest(self.recompute, RECOMPUTATIONS)}")

    def layers(self, count: int, block: Function, x: Tensor, random: nn.Random) -> Tensor:
        def layer(x: Tensor, number: Any) -> Tensor:
            is_dropped = self.recompute == "full" or (self.recompute == "alternate" and number % 2 == 0)
            return named((recompute(block) if is_dropped else block)(x, number), f"{STREAM}.{number}.mlp")

        return through_layers(count, layer, x, random)

    def cheap(self, function: Function) -> Function:
        """A norm or an activation. Flash attention keeps no scores, so there these are what `selective` drops."""
        return dropping(function) if self.recompute == "selective" and self.flash else function

    def operand(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` as a product with this weight takes it. Products in 8 bits share one copy."""
        if is_fp8(weight.dtype) and x.variable not in self._quantized:
            self._quantized[x.variable] = quantize(x)
        return self._quantized[x.variable] if is_fp8(weight.dtype) else x

    def dropout(self, x: Tensor, rate: float, random: nn.Random) -> Tensor:
        return random.dropout(x, rate) if self.flash else nn.dropout_with_mask(x, rate, random)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, rate: float, random: nn.Random, layer: object) -> Tensor:
        """Causal, on `[batch, seq, heads, dim]`. Queries that are given a layout stay, and the keys come to them."""
        q = named(q, f"{HEADS}.{layer}.queries", weight=True)
        return named(self._attention(q, k, v, rate, random), f"{HEADS}.{layer}.mixed")

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, rate: float, random: nn.Random) -> Tensor:
        if self.positions is not None:
            places = arange(count=k.shape[1])
            is_own = places >= (places - self.positions)[:, None, :, None]
            return nn.attention(q, k, v, is_own, causal=True, dropout=rate, random=random)
        if self.flash:
            return nn.attention(q, k, v, causal=True, dropout=rate, random=random)

        def written_out() -> Tensor:
            grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
            scores = einsum(grouped, k, equation="bshgd,bthd->bhgst")
            weights = self.dropout(causal_softmax(scores, scale=1 / math.sqrt(q.shape[3])), rate, random)
            return einsum(weights, v, equation="bhgst,bthd->bshgd").reshape(q.shape)

        return (recompute(written_out) if self.recompute == "selective" else written_out)()


PLAIN = Style()


# Activations named `stream.*` are `[batch, seq, hidden]` between the sub-blocks; strategies lay them out.
STREAM = "stream"
MAX_LAYERS = 4096
LAYER = re.compile(r"\.(\d+)\.")
HEAD = "lm_head.weight"
Stacks = Mapping[str, list[list[str]]]


def layer_end(layer: int) -> str:
    """The name of the stream after a layer. That of layer -1 is the embedding."""
    return f"{STREAM}.{layer}.mlp" if layer >= 0 else f"{STREAM}.embedded"


class Weight(NamedTuple):
    """A parameter. `tensor_parallel` is its layout along `tp` and `ep`. It starts as mean + std * normal.

    One that `is_linear` is a matrix that only a layer's products read. One that `is_buffer` is never trained.
    One that may get an adapter has its dim of `outputs`.
    """

    shape: Shape
    tensor_parallel: str = "..."
    mean: float = 0.0
    std: float = 0.0
    is_linear: bool = False
    is_buffer: bool = False
    outputs: int | None = None

    @property
    def experts(self) -> int:
        return self.shape[0] if self.tensor_parallel.startswith("ep,") else 0


class Lacking(Error):
    """The built-in model lacks what a config asks for."""


class Model(Protocol):
    @property
    def layers(self) -> int: ...

    @property
    def heads(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...

    @property
    def tied(self) -> bool: ...

    @property
    def vocab(self) -> int: ...

    @property
    def max_seq(self) -> int: ...

    @property
    def dropouts(self) -> tuple[float, ...]:
        """The config's rate at each place that has dropout."""

    def inputs(self, shape: Shape, dtype: str) -> Any:
        """What `logits` takes as `ids`, for labels of this shape."""

    def has_equal_layers(self, shape: Shape, dtype: str, dropout: float) -> bool:
        """Whether one layer's ops serve for all."""

    def can_pack(self) -> bool:
        """Whether a style's `positions` keep the records of a row apart."""

    def names_of(self, keys: Iterable[str]) -> tuple[dict[str, str], Stacks]:
        """The model's own name for each key of a file of weights, and the keys that its experts are stacked from."""

    def fixed(self) -> dict[str, Array]:
        """Arrays that are no parameters, but that such a file may hold."""

    def refuse_training(self, is_exported: bool) -> None: ...

    @property
    def kinds(self) -> list[int]:
        """For each layer, the first that is like it."""

    def with_layers(self, numbers: Sequence[int], tied: bool) -> Model: ...

    def with_dropouts(self, rates: tuple[float, ...]) -> Model: ...

    def weights(self) -> dict[str, Weight]:
        """By their Hugging Face names. The first is the embedding of the tokens."""

    def logits(
        self, params: Mapping[str, Tensor], ids: Tensor, random: Random, dropout: float, style: Style = PLAIN
    ) -> Tensor:
        """`dropout` is the highest rate. The others keep the proportion to it that they have in `dropouts`."""

    def outputs(
        self, params: Mapping[str, Tensor], ids: Tensor, random: Random, dropout: float, style: Style
    ) -> list[Tensor]:
        """The logits, and what is to be added to the mean loss, if anything is."""


class BuiltIn:
    """What a `Model` that is written here need not say for itself."""

    def inputs(self, shape: Shape, dtype: str) -> Any:
        return ArraySpec(shape, np.int32)

    def has_equal_layers(self, shape: Shape, dtype: str, dropout: float) -> bool:
        return True

    def can_pack(self) -> bool:
        return True

    def names_of(self, keys: Iterable[str]) -> tuple[dict[str, str], Stacks]:
        return {key: key for key in keys}, {}

    def fixed(self) -> dict[str, Array]:
        return {}

    def refuse_training(self, is_exported: bool) -> None: ...

    @property
    def kinds(self: Any) -> list[int]:
        return [0] * self.layers

    def with_layers(self: Any, numbers: Sequence[int], tied: bool) -> Model:
        return replace(self, layers=len(numbers), tied=tied)

    def outputs(self: Any, *arguments: Any) -> list[Tensor]:
        return [self.logits(*arguments)]


class Config:
    """A Hugging Face `config.json`, with errors that name the key."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values, self.origin = values, origin

    def count(self, key: str, default: int | None = None, limit: int = 2**31, if_null: int | None = None) -> int:
        value = self.values.get(key, default)
        value = if_null if value is None else value
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if value is None:
            raise Error(f"{self.origin} gives no {key}. Add it.")
        if type(value) is not int or not 1 <= value <= limit:
            raise Error(f"{self.origin}: {key} is {value!r}. Give a whole number from 1 to {limit}.")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < float("inf"):
            raise Error(f"{self.origin}: {key} is {value!r}. Give a number that is not negative.")
        return float(value)

    def rate(self, key: str, default: float) -> float:
        if (value := self.number(key, default)) >= 1:
            raise Error(f"{self.origin}: {key} is {value!r}. Give at least 0 and less than 1.")
        return value

    def section(self, key: str) -> Config:
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise Error(f"{self.origin}: {key} is {values!r}. Give a JSON object, or null.")
        return Config(values, f"{self.origin}: {key}")

    def positive(self, key: str, default: float | None = None) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 < value < float("inf"):
            raise Error(f"{self.origin}: {key} is {value!r}. Give a number above 0.")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if (value := self.values.get(key, default)) not in (True, False):
            raise Error(f"{self.origin}: {key} is {value!r}. Give true or false.")
        return bool(value)

    def one_of(self, key: str, default: Any, *others: Any) -> Any:
        value = self.values.get(key, default)
        if value not in (default, *others):
            supported = " or ".join(map(repr, (default, *others)))
            raise Lacking(f"{self.origin} asks for {key}={value!r}, which spmd lacks. It supports {supported}.")
        return value
