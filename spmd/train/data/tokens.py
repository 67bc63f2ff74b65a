"""The tokens of a text, kept on disk. The ranks share the work of making them, and each keeps what it has made."""

from __future__ import annotations

import bisect
import itertools
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from spmd.api.team import Team
from spmd.errors import Error
from spmd.frontend.numpy.layers import IGNORED
from spmd.mesh.block import Array
from spmd.train.data.texts import is_jsonl, text_groups
from spmd.train.data.tokenizer import Piece, Tokenizer


class Tokens:
    """Indexed like an array of int32. Every rank must make it, and index it alike.

    The files follow each other. Each record of a JSONL file has its text under `key`, and ends with the token `end`,
    or else with a line end.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        tokenizer: Tokenizer,
        vocab: int,
        team: Team,
        key: str = "text",
        end: int | None = None,
    ) -> None:
        self.text_crc, self._team, self._vocab = 0, team, vocab
        self._dtype, self._tokenizer, self._end = np.min_scalar_type(vocab - 1), tokenizer, end
        # Where each piece starts in the text, and, for those of this process, in its file.
        self._starts, self._offsets = [0], dict[int, int]()
        self._failing = f"Cannot keep the tokens in {tempfile.gettempdir()}: {{}}. Set TMPDIR to another folder."
        # It has no name, so nothing is left of it however the process ends.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for path in paths:
            groups = text_groups(path, key, tokenizer)
            while self._add(path, list(itertools.islice(groups, team.mesh.size))):
                pass

    def _add(self, path: Path, groups: list[list[Piece]]) -> bool:
        """Takes a group for each rank. Returns whether there were any."""
        team, first = self._team, len(self._starts) - 1
        for piece in itertools.chain(*groups):
            self.text_crc = zlib.crc32(piece.text.encode(), self.text_crc)
        team.agree(f"{path.name} with checksum {self.text_crc:08x}", "Give every host the same file.")
        work = dict(zip(team.mesh.ranks, enumerate(groups, first)))
        counts = team.each(lambda rank: self._store(path, *work[rank]) if rank in work else 0, self._failing)
        for rank in work:
            self._starts.append(self._starts[-1] + counts[rank])
        return bool(groups)

    @cached_property
    def _separator(self) -> Array:
        """What follows a record, after the tokens that the tokenizer itself closes it with."""
        if self._tokenizer.frame[1] and self._end in (None, self._tokenizer.frame[1][-1]):
            return np.zeros(0, np.int32)
        if self._end is not None:
            return np.array([self._end], np.int32)
        return self._tokenizer.unframed("\n")

    def _store(self, path: Path, number: int, pieces: list[Piece]) -> int:
        parts, has_records = list[Array](), is_jsonl(path)
        for piece in pieces:
            parts.append(self._tokenizer.encode_piece(piece))
            if has_records and piece.is_last:
                parts.append(self._separator)
        tokens = np.concatenate(parts)
        if tokens.max(initial=0) >= self._vocab:
            raise Error(
                f"{path} gives token id {tokens.max()}, past the model's vocabulary of {self._vocab}. "
                "Use the model's own tokenizer, or a larger vocab_size."
            )
        self._offsets[number] = self._file.tell()
        data = tokens.astype(self._dtype).view(np.uint8).data
        while data:
            data = data[self._file.write(data) :]
        return len(tokens)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, places: slice | Array) -> Array:
        """It reads once for each run of consecutive places."""
        wanted = np.arange(*places.indices(len(self))) if isinstance(places, slice) else places
        flat, found = wanted.ravel(), np.zeros(wanted.size, np.int32)
        for at, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist(), flat.size]):
            while at < stop:
                number = bisect.bisect(self._starts, place := int(flat[at])) - 1
                count, size = min(stop - at, self._starts[number + 1] - place), self._dtype.itemsize
                if number in self._offsets:
                    offset = self._offsets[number] + (place - self._starts[number]) * size
                    found[at : at + count] = np.frombuffer(
                        os.pread(self._file.fileno(), count * size, offset), self._dtype
                    )
                at += count
        return self._team.summed(found, "a batch of tokens").reshape(wanted.shape)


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
