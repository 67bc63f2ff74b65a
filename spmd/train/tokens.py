"""The tokens of a text, kept on disk. The ranks share the work of making them, and each keeps what it has made."""

from __future__ import annotations

import bisect
import itertools
import os
import tempfile
import weakref
import zlib
from pathlib import Path

import numpy as np

from spmd.errors import Error
from spmd.mesh.block import Array
from spmd.train.texts import is_jsonl, text_groups
from spmd.train.together import Team
from spmd.train.tokenizer import Tokenizer


class Tokens:
    """Indexed like an array of int32. Every rank must make it, and index it alike.

    Each record of a JSONL file has its text under `key`, and is followed by the token `end`, or a line end.
    """

    def __init__(
        self, path: Path, tokenizer: Path | None, vocab: int, team: Team, key: str = "text", end: int | None = None
    ) -> None:
        self.path, self.text_crc, self._team, self._vocab = path, 0, team, vocab
        self._dtype, self._encoder = np.min_scalar_type(vocab - 1), Tokenizer(tokenizer)
        separator = self._encoder.encode("\n") if end is None or tokenizer is None else np.array([end], np.int32)
        self._separator = separator if is_jsonl(path) else separator[:0]
        # Where each piece starts in the text, and, for those of this process, in its file.
        self._starts, self._offsets = [0], dict[int, int]()
        self._failing = (
            f"Cannot keep the tokens of {path} in {tempfile.gettempdir()}: {{}}. Set TMPDIR to another folder."
        )
        # It has no name, so nothing is left of it however the process ends.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        groups = text_groups(path, key)
        while self._add(list(itertools.islice(groups, team.mesh.size))):
            pass

    def _add(self, groups: list[list[str]]) -> bool:
        """Takes a piece for each rank. Returns whether there were any."""
        team, first = self._team, len(self._starts) - 1
        for text in itertools.chain(*groups):
            self.text_crc = zlib.crc32(text.encode(), self.text_crc)
        team.agree(f"{self.path.name} with checksum {self.text_crc:08x}", "Give every host the same file.")
        work = dict(zip(team.mesh.ranks, enumerate(groups, first)))
        counts = team.each(lambda rank: self._store(*work[rank]) if rank in work else 0, self._failing)
        for rank in work:
            self._starts.append(self._starts[-1] + counts[rank])
        return bool(groups)

    def _store(self, number: int, texts: list[str]) -> int:
        tokens = np.concatenate([part for text in texts for part in (self._encoder.encode(text), self._separator)])
        if tokens.max(initial=0) >= self._vocab:
            raise Error(
                f"{self.path} gives token id {tokens.max()}, past the model's vocabulary of {self._vocab}. "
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
