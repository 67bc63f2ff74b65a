"""Forward passes on the parameters where they lie: the evaluation loss, and a generated sample."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from spmd.api.planning import Plan, plan
from spmd.frontend.numpy import layers as nn
from spmd.frontend.numpy.function import ArraySpec, pure
from spmd.mesh.block import Array
from spmd.rules.recorder import Tensor
from spmd.train.data.tokens import Stored
from spmd.train.model import Model, Style
from spmd.train.step import Batch, InUse
from spmd.train.strategies import Parallelism

Params = Mapping[str, Tensor]


def logits(model: Model, params: Params, ids: Tensor, positions: Tensor | None = None) -> Tensor:
    return model.logits(InUse(params), ids, nn.Random(0), 0.0, Style(positions=positions))


def _planned(
    function: Callable[..., Any], model: Model, parallel: Parallelism, *args: Any, fuse: bool, device: str | None
) -> Plan:
    params, batch = args[:2]
    layouts = parallel.forward_layouts(model, params, batch["ids"].shape)
    made = plan(pure(function), *args, mesh=parallel.mesh, layouts=layouts, strict=True, fuse=fuse)
    made._lowered.device = device
    return made


class Evaluator:
    """The mean loss of a text's tokens, without dropout."""

    def __init__(
        self,
        model: Model,
        parallel: Parallelism,
        params: Params,
        tokens: Stored[Any],
        shape: Sequence[int],
        fuse: bool,
        device: str | None = None,
    ) -> None:
        def total_loss(params: Params, batch: Batch) -> Tensor:
            return nn.cross_entropy(
                logits(model, params, batch["ids"], batch.get("positions")), batch["labels"], reduction="sum"
            )

        batch = dict.fromkeys(("ids", "labels", "positions")[: 2 + tokens.packs], ArraySpec(shape, np.int32))
        self.tokens, self.shape = tokens, shape
        self.plan = _planned(total_loss, model, parallel, params, batch, fuse=fuse, device=device)

    def __call__(self, params: Params) -> float:
        total = count = 0.0
        for batch in self.tokens.in_order(*self.shape):
            total, count = total + float(self.plan(params, batch)), count + int((batch["labels"] != nn.IGNORED).sum())
        return total / count


def generate(
    model: Model,
    parallel: Parallelism,
    params: Params,
    prompt: Array,
    count: int,
    fuse: bool,
    device: str | None = None,
    ends: Collection[int] = (),
) -> list[int]:
    """The likeliest `count` tokens after the prompt, up to one of the `ends`. It keeps no cache, so it is slow."""

    def likeliest(params: Params, batch: Batch, position: Tensor) -> Tensor:
        return np.take(logits(model, params, batch["ids"]).argmax(-1), position, 1)

    # Attention is causal, so the padding after the last token changes nothing, and one plan serves all lengths.
    ids, tokens = np.zeros((1, min(len(prompt) + count - 1, model.max_seq)), np.int32), prompt.tolist()
    step = _planned(likeliest, model, parallel, params, {"ids": ids}, np.int64(0), fuse=fuse, device=device)
    for _ in range(count):
        seen = tokens[-ids.size :]
        ids[0, : len(seen)] = seen
        tokens.append(int(step(params, {"ids": ids}, np.int64(len(seen) - 1))))
        if tokens[-1] in ends:
            break
    return tokens[len(prompt) :]
