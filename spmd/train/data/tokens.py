"""The tokens of a text, kept on disk. The ranks share the work of making them, and each keeps what it has made."""

from __future__ import annotations

import bisect
import itertools
import json
import os
import tempfile
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from spmd.api.team import Team
from spmd.errors import Error
from spmd.frontend.numpy.layers import IGNORED
from spmd.mesh.block import Array
from spmd.mesh.reductions import DType
from spmd.train.data.records import MESSAGES, Reading, Record, has_records, plain_text, records
from spmd.train.data.tokenizer import PIECE, Piece, Tokenizer

DEMO_TEXT = Path(__file__).with_name("demo.txt")
# The order of more windows than this is computed as it is needed, and not stored.
MAX_LISTED = 1 << 20
OPENING_TOKENS = 8
Item = TypeVar("Item")


def grouped(items: Iterable[Item], text: Callable[[Item], str], characters: int) -> Iterator[list[Item]]:
    group, size = list[Item](), 0
    for item in items:
        group.append(item)
        if (size := size + len(text(item)) + 16) >= characters:
            yield group
            group, size = [], 0
    yield from [group] * bool(group)


def refuse_surrogates(text: str, at: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise Error(f"{at} has half of a surrogate pair, which is no character. Remove it.") from None


class Stored(ABC, Generic[Item]):
    """Indexed like an array of integers. Every rank must make it, and index it alike."""

    # Whether a batch has the `positions` of records that share a row.
    packs = False

    def __init__(self, tokenizer: Tokenizer, vocab: int, team: Team, end: int | None, dtype: DType) -> None:
        self.text_crc, self._team, self._vocab = 0, team, vocab
        self._dtype, self._tokenizer, self._end = dtype, tokenizer, end
        # Where each group starts among all the tokens, and, for those of this process, in its file.
        self._starts, self._offsets = [0], dict[int, int]()
        # It has no name, so nothing is left of it however the process ends.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @abstractmethod
    def _encoded(self, path: Path, group: list[Item]) -> Array: ...

    @abstractmethod
    def require_batch(self, batch: int, seq: int) -> None: ...

    @abstractmethod
    def batch(self, step: int, batch: int, seq: int, seed: int) -> dict[str, Array]:
        """It depends only on these. The rows are shuffled anew for each pass."""

    @abstractmethod
    def in_order(self, batch: int, seq: int) -> Iterator[dict[str, Array]]:
        """Batches that have each label once."""

    @abstractmethod
    def opening(self) -> Array:
        """A prompt for a sample."""

    def remarks(self) -> Iterable[str]:
        return ()

    def _take(self, path: Path, groups: Iterator[list[Item]], text: Callable[[Item], str]) -> None:
        """The ranks take a group each in turn."""
        team, failing = (
            self._team,
            f"Cannot keep the tokens in {tempfile.gettempdir()}: {{}}. Set TMPDIR to another folder.",
        )
        while True:
            work = dict(
                zip(team.mesh.ranks, enumerate(itertools.islice(groups, team.mesh.size), len(self._starts) - 1))
            )
            for item in (item for _, group in work.values() for item in group):
                self.text_crc = zlib.crc32(text(item).encode(errors="replace"), self.text_crc)
            team.agree(f"{path.name} with checksum {self.text_crc:08x}", "Give every host the same file.")
            if not work:
                return
            counts = team.each(partial(self._store, path, work), failing)
            for rank in work:
                self._starts.append(self._starts[-1] + counts[rank])

    @cached_property
    def _separator(self) -> Array:
        """What follows a record, after the tokens that the tokenizer itself closes it with."""
        if self._tokenizer.frame[1] and self._end in (None, self._tokenizer.frame[1][-1]):
            return np.zeros(0, np.int32)
        if self._end is not None:
            return np.array([self._end], np.int32)
        return self._tokenizer.unframed("\n")

    def _refuse_unknown(self, tokens: Array, origin: object) -> None:
        if tokens.max(initial=0) >= self._vocab:
            raise Error(
                f"{origin} gives token id {tokens.max()}, past the model's vocabulary of {self._vocab}. "
                "Use the model's own tokenizer, or a larger vocab_size."
            )

    def _store(self, path: Path, work: dict[int, tuple[int, list[Item]]], rank: int) -> int:
        if rank not in work:
            return 0
        number, group = work[rank]
        tokens, self._offsets[number] = self._encoded(path, group), self._file.tell()
        data = tokens.astype(self._dtype).view(np.uint8).data
        while data:
            data = data[self._file.write(data) :]
        return len(tokens)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, places: slice | Array) -> Array:
        """It reads once for each run of consecutive places."""
        wanted = np.arange(*places.indices(len(self))) if isinstance(places, slice) else places
        flat, found = wanted.ravel(), np.zeros(wanted.size, np.int64)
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


class Tokens(Stored[Piece]):
    """The files follow each other, and are cut into windows. Each record ends with the token `end`, or a line end."""

    def __init__(
        self, paths: Sequence[Path], tokenizer: Tokenizer, vocab: int, team: Team, reading: Reading, end: int | None
    ) -> None:
        super().__init__(tokenizer, vocab, team, end, np.min_scalar_type(vocab - 1))
        for path in paths:
            documents = (
                ([_text(x)] for x in records(path, reading)) if has_records(path) else [plain_text(path, reading)]
            )
            pieces = (piece for document in documents for piece in tokenizer.pieces(document))
            self._take(path, grouped(pieces, lambda piece: piece.text, PIECE), lambda piece: piece.text)
        if not len(self):
            raise Error(f"{paths[0]} has no record with any text under {reading.key!r}. Check the file and --text-key.")

    def __str__(self) -> str:
        return f"{len(self):,} {'bytes' if self._tokenizer.is_bytes else 'tokens'}"

    def _encoded(self, path: Path, group: list[Piece]) -> Array:
        parts, is_ended = list[Array](), has_records(path)
        for piece in group:
            parts += self._tokenizer.encode_piece(piece), *[self._separator] * (is_ended and piece.is_last)
        self._refuse_unknown(tokens := np.concatenate(parts), path)
        return tokens

    def require_batch(self, batch: int, seq: int) -> None:
        if (len(self) - 1) // seq < batch:
            raise Error(
                f"The text has {len(self)} tokens, but one batch of {batch} x {seq} needs {batch * seq + 1}. "
                "Give a longer text, or a smaller --batch or --seq."
            )

    def batch(self, step: int, batch: int, seq: int, seed: int) -> dict[str, Array]:
        epoch, number = divmod(step, (count := (len(self) - 1) // seq) // batch)
        windows = shuffled(np.arange(number * batch, (number + 1) * batch), count, seed, epoch)
        runs = self[windows[:, None] * seq + np.arange(seq + 1)].astype(np.int32)
        return {"ids": runs[:, :-1].copy(), "labels": runs[:, 1:].copy()}

    def in_order(self, batch: int, seq: int) -> Iterator[dict[str, Array]]:
        """Every token but the first is a label. The last batch is padded with ignored ones."""
        for start in range(0, len(self) - 1, batch * seq):
            run = self[start : start + batch * seq + 1].astype(np.int32)
            padding = (0, batch * seq + 1 - len(run))
            ids, labels = np.pad(run[:-1], padding), np.pad(run[1:], padding, constant_values=IGNORED)
            yield {"ids": ids.reshape(batch, seq), "labels": labels.reshape(batch, seq)}

    def opening(self) -> Array:
        return self[:OPENING_TOKENS]


def _text(record: Record) -> str:
    (key, text), *others = record.columns.items()
    if others or key == MESSAGES:
        raise Error(f"{record.at} is a conversation, and the data before it are text. Train on them in separate runs.")
    if not isinstance(text, str):
        raise Error(f"{record.at} has {json.dumps(text, default=str):.40} under {key!r}. Give the text as one string.")
    refuse_surrogates(text, record.at)
    return text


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
