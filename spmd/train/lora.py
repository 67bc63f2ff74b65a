"""LoRA: a model whose linear layers each add a product of two thin matrices, which alone are trained."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.layers import Random
from spmd.graph.tree import matching
from spmd.mesh.block import Array, Shape
from spmd.rules.ops.contraction import einsum
from spmd.rules.recorder import Tensor
from spmd.train.model import LAYER, PLAIN, Model, Style, Weight

# Globs, each with whether it freezes. The later one wins.
ONLY_ADAPTERS = (("*", True), ("*.lora_[AB].weight", False))


def adapters_of(weight: str) -> tuple[str, str]:
    """By PEFT's names. The first takes the inputs to the low rank, and the second takes that to the outputs."""
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def adapted(model: Model, rank: int, alpha: float | None, globs: Sequence[str]) -> Model:
    """As in PEFT, a glob may name the end of a module's path."""
    if alpha and not 0 < alpha < math.inf:
        raise Error(f"--lora-alpha is {alpha}. Give a number above 0.")
    linear = [name for name, x in model.weights().items() if x.outputs is not None and name.endswith(".weight")]
    targets = set[str]()
    for glob in [part.strip() for given in globs for part in given.split(",")] or ["*"]:
        if not (found := matching(glob, linear) + matching(f"*.{glob}", linear)):
            known = ", ".join(dict.fromkeys(LAYER.split(name, 1)[-1].removesuffix(".weight") for name in linear))
            raise Error(f"--lora-targets {glob!r} names no linear module of the layers. They have {known or 'none'}.")
        targets.update(found)
    return cast(Model, Adapted(model, rank, alpha or 2.0 * rank, tuple(name for name in linear if name in targets)))


@dataclass(frozen=True)
class Adapted:
    """A `Model`, which leaves to its `base` what adapters do not change. `targets` name weights of that."""

    base: Model
    rank: int
    alpha: float
    targets: tuple[str, ...]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "base"), name)

    def adapters(self) -> dict[str, Weight]:
        """Each is split as the side of the weight that it has. The second starts at zero, so the model is unchanged."""
        weights, found = self.base.weights(), {}
        for name, weight in ((name, weights[name]) for name in self.targets):
            splits = weight.tensor_parallel.replace("...", "_,_").split(",")
            (outs, out_split), (ins, in_split) = [*zip(weight.shape, splits)][:: -1 if weight.outputs else 1]
            down, up = adapters_of(name)
            found[down] = Weight((self.rank, ins), f"_,{in_split}", std=1 / math.sqrt(3 * ins))
            found[up] = Weight((outs, self.rank), f"{out_split},_")
        return found

    def weights(self) -> dict[str, Weight]:
        return self.base.weights() | self.adapters()

    def merged(self, name: str, weight: Array, down: Any, up: Any) -> Array:
        change = self.alpha / self.rank * (up @ down)
        return weight.astype(change.dtype) + (change.T if self.base.weights()[name].outputs else change)

    def _by_layer(self) -> list[frozenset[str]]:
        """The targets in each layer, without its number."""
        found = {number: set[str]() for number in _numbers(self.base)}
        for name in self.targets:
            found[int(LAYER.split(name, 1)[1])].add(LAYER.sub(".{}.", name, 1))
        return [*map(frozenset, found.values())]

    def has_equal_layers(self, shape: Shape, dtype: str, dropout: float) -> bool:
        return len({*self._by_layer()}) == 1 and self.base.has_equal_layers(shape, dtype, dropout)

    @property
    def kinds(self) -> list[int]:
        keys = [*zip(self.base.kinds, self._by_layer())]
        return [*map(keys.index, keys)]

    def with_layers(self, numbers: Sequence[int], tied: bool) -> Adapted:
        base, own = self.base.with_layers(numbers, tied), self._by_layer()
        # A built-in model numbers the layers that it keeps anew.
        pairs = zip(_numbers(base), numbers) if _numbers(base) != sorted({*numbers}) else zip(numbers, numbers)
        wanted = {name.format(new) for new, old in pairs for name in own[old]}
        return replace(self, base=base, targets=tuple(name for name in base.weights() if name in wanted))

    def with_dropouts(self, rates: tuple[float, ...]) -> Adapted:
        return replace(self, base=self.base.with_dropouts(rates))

    def logits(
        self, params: Mapping[str, Tensor], ids: Tensor, random: Random, dropout: float, style: Style = PLAIN
    ) -> Tensor:
        return self.outputs(params, ids, random, dropout, style)[0]

    def outputs(
        self, params: Mapping[str, Tensor], ids: Tensor, random: Random, dropout: float, style: Style
    ) -> list[Tensor]:
        def with_adapter(y: Tensor, x: Tensor, name: str) -> Tensor:
            if (names := adapters_of(name))[0] not in params:
                return y
            (down, up), rows = (params[each] for each in names), "abcd"[: x.ndim - 1]
            low = einsum(x, down, equation=f"{rows}k,rk->{rows}r") * np.array(self.alpha / self.rank, x.dtype)
            return y + einsum(low, up, equation=f"{rows}r,nr->{rows}n")

        return self.base.outputs(params, ids, random, dropout, replace(style, adapted=with_adapter))


def _numbers(model: Model) -> list[int]:
    return sorted({int(found[1]) for name in model.weights() if (found := LAYER.search(name))})
