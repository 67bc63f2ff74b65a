"""Tokens as batches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from spmd.errors import Error
from spmd.frontend.numpy.layers import IGNORED
from spmd.mesh.block import Array
from spmd.train.tokens import Tokens

DEMO_TEXT = Path(__file__).with_name("demo.txt")
# The order of more windows than this is computed as it is needed, and not stored.
MAX_LISTED = 1 << 20


class Batches:
    """The text in windows of `seq` tokens, shuffled anew for each pass. A batch depends only on its step."""

    def __init__(self, tokens: Tokens | Array, batch: int, seq: int, seed: int) -> None:
        self.tokens, self.batch, self.seq, self.seed = tokens, batch, seq, seed
        self.windows = (len(tokens) - 1) // seq
        if self.windows < batch:
            raise Error(
                f"The text has {len(tokens)} tokens, but one batch of {batch} x {seq} needs {batch * seq + 1}. "
                "Give a longer text, or a smaller --batch or --seq."
            )

    def __getitem__(self, step: int) -> dict[str, Array]:
        epoch, number = divmod(step, self.windows // self.batch)
        windows = shuffled(np.arange(number * self.batch, (number + 1) * self.batch), self.windows, self.seed, epoch)
        runs = self.tokens[windows[:, None] * self.seq + np.arange(self.seq + 1)]
        return {"ids": runs[:, :-1].copy(), "labels": runs[:, 1:].copy()}


def shuffled(places: Array, count: int, seed: int, epoch: int) -> Array:
    """What stands at these places in a random order of `range(count)`."""
    if count <= MAX_LISTED:
        return _listed(count, seed, epoch)[places]
    # A Feistel network permutes the numbers of 2 * bits bits. Those past the end go through it again.
    bits, keys = ((count - 1).bit_length() + 1) // 2, np.random.SeedSequence([seed, epoch]).generate_state(6, np.uint64)
    order, pending = places.astype(np.uint64), np.ones(len(places), bool)
    while pending.any():
        left, right = np.divmod(order[pending], 1 << bits)
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            left, right = right, left ^ (((mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93) >> (64 - bits))
        order[pending] = (left << bits) | right
        pending = order >= count
    return order.astype(np.int64)


@lru_cache(maxsize=1)
def _listed(count: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(count)


def in_order(tokens: Tokens | Array, batch: int, seq: int) -> Iterator[dict[str, Array]]:
    """Batches in which every token but the first is a label once. The last is padded with ignored labels."""
    for start in range(0, len(tokens) - 1, batch * seq):
        run = tokens[start : start + batch * seq + 1]
        padding = (0, batch * seq + 1 - len(run))
        ids, labels = np.pad(run[:-1], padding), np.pad(run[1:], padding, constant_values=IGNORED)
        yield {"ids": ids.reshape(batch, seq), "labels": labels.reshape(batch, seq)}
