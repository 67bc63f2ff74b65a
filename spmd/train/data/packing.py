"""Conversations as rows of whole records, in which only the assistant's tokens are labels."""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from spmd.api.team import Team
from spmd.errors import Error
from spmd.frontend.numpy.layers import IGNORED
from spmd.mesh.block import Array
from spmd.train.data.chat import ChatTemplate, Span, is_conversation, messages_of
from spmd.train.data.records import Reading, Record, has_records, records
from spmd.train.data.tokenizer import Tokenizer
from spmd.train.data.tokens import Stored, grouped, refuse_surrogates, shuffled

# Each stored token has these flags in its lowest bits.
COUNTS, BEGINS, FLAG_BITS = 1, 2, 2
# Records are packed among this many rows' worth of their neighbours, at about four characters to a token.
ROWS_PACKED_TOGETHER = 256


def holds_conversations(path: Path, reading: Reading) -> bool:
    return has_records(path) and any(map(is_conversation, itertools.islice(records(path, reading), 1)))


class Conversations(Stored[Record]):
    """Without a `template`, a completion follows its prompt as it is, and ends with the token `end`.

    Unless it `packs`, each record has a row of its own.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        tokenizer: Tokenizer,
        vocab: int,
        team: Team,
        reading: Reading,
        end: int | None,
        template: ChatTemplate | None,
        seq: int,
        packs: bool,
    ) -> None:
        super().__init__(tokenizer, vocab, team, end, np.min_scalar_type((vocab << FLAG_BITS) - 1))
        self.seq, self.packs, self.template = seq, packs, template
        self._tally = np.zeros(4, np.int64)
        found = (record for path in paths for record in _conversations(path, reading))
        self._take(paths[0], grouped(found, _text, 4 * seq * ROWS_PACKED_TOGETHER), _text)
        self.records, self.cut, self.left_out, self.labels = team.summed(self._tally, "a count of records").tolist()
        if not self.labels:
            advice = (
                f"Raise --seq, since {self.cut} are longer." if self.cut else "Give messages of the role 'assistant'."
            )
            raise Error(f"No record of {paths[0]} has a token of the assistant among its first {seq}. {advice}")

    def __str__(self) -> str:
        return f"{self.records:,} conversations, with {self.labels:,} tokens of the assistant"

    def remarks(self) -> Iterator[str]:
        if self.cut:
            yield f"{self.cut:,} of {self.records:,} records are longer than --seq {self.seq}, and were cut."
        if self.left_out:
            yield f"{self.left_out:,} records have no token of the assistant within --seq, and were left out."
        if not self.template:
            yield "The model has no chat template, so each completion follows its prompt as plain text."
        if not self.packs:
            yield "This architecture cannot keep packed records apart, so each has a row of its own."

    def _encoded(self, path: Path, group: list[Record]) -> Array:
        kept = [x for x in map(self._flagged, group) if x is not None]
        rows = packed([*map(len, kept)], self.seq) if self.packs else [[number] for number in range(len(kept))]
        # What fills a row is a record too, so that it sees no other.
        found = np.full((len(rows), self.seq), BEGINS)
        for row, numbers in zip(found, rows):
            tokens = np.concatenate([kept[number] for number in numbers])
            row[: len(tokens)] = tokens
        return found.ravel()

    def _flagged(self, record: Record) -> Array | None:
        refuse_surrogates(_text(record), record.at)
        ids, counts = self._masked(*self.template.spans(record)) if self.template else self._joined(record)
        is_cut, ids, counts = len(ids) > self.seq, ids[: self.seq], counts[: self.seq]
        self._refuse_unknown(ids, record.at.removesuffix(","))
        counts[:1] = False
        self._tally += 1, is_cut, not counts.any(), counts.sum()
        return (
            ids.astype(np.int64) << FLAG_BITS | counts * COUNTS | (np.arange(len(ids)) == 0) * BEGINS
            if counts.any()
            else None
        )

    def _joined(self, record: Record) -> tuple[Array, Array]:
        messages_of(record)
        if len(parts := [*record.columns.values()]) != 2 or not all(isinstance(x, str) for x in parts):
            raise Error(
                f"{record.at} is a conversation, but the model has no chat template. Name its instruct version, or put "
                "a chat_template.jinja in its folder."
            )
        (ids, counts), (opening, closing) = (
            self._masked("".join(parts), [(len(parts[0]), len("".join(parts)))]),
            self._tokenizer.frame,
        )
        closing = [*closing, *self._separator]
        ids = np.concatenate([opening, ids, closing]).astype(np.int64)
        return ids, np.pad(counts, (len(opening), len(closing)), constant_values=(False, True))

    def _masked(self, text: str, spans: Iterable[Span]) -> tuple[Array, Array]:
        ids, starts, ends = self._tokenizer.located(text, self.seq + 1)
        counts = np.zeros(len(ids), bool)
        for start, end in itertools.takewhile(lambda span: len(ids) and span[0] < ends[-1], spans):
            if start < end:
                counts[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
        return ids, counts

    def _rows(self, numbers: Array, batch: int) -> dict[str, Array]:
        """Filled up with rows that have no label."""
        flagged = np.full((batch, self.seq), BEGINS, np.int64)
        flagged[: len(numbers)] = self[numbers[:, None] * self.seq + np.arange(self.seq)]
        ids, places = flagged >> FLAG_BITS, np.arange(self.seq)
        found = {"ids": ids, "labels": np.roll(np.where(flagged & COUNTS, ids, IGNORED), -1, 1)}
        if self.packs:
            found["positions"] = places - np.maximum.accumulate(np.where(flagged & BEGINS, places, 0), 1)
        return {name: x.astype(np.int32) for name, x in found.items()}

    def require_batch(self, batch: int, seq: int) -> None: ...

    def batch(self, step: int, batch: int, seq: int, seed: int) -> dict[str, Array]:
        epoch, number = divmod(step, -(-(rows := len(self) // seq) // batch))
        return self._rows(
            shuffled(np.arange(number * batch, min((number + 1) * batch, rows)), rows, seed, epoch), batch
        )

    def in_order(self, batch: int, seq: int) -> Iterator[dict[str, Array]]:
        rows = len(self) // seq
        return (self._rows(np.arange(start, min(start + batch, rows)), batch) for start in range(0, rows, batch))

    def opening(self) -> Array:
        """The first record, up to where the assistant answers."""
        row = self[: self.seq]
        return row[: np.argmax(row & COUNTS)] >> FLAG_BITS


def _conversations(path: Path, reading: Reading) -> Iterator[Record]:
    advice = "Train on text and on conversations in separate runs."
    if not has_records(path):
        raise Error(f"{path} is plain text, and the data before it are conversations. {advice}")
    for record in records(path, reading):
        if not is_conversation(record):
            raise Error(f"{record.at} is a text, and the records before it are conversations. {advice}")
        yield record


def _text(record: Record) -> str:
    """The same for a record in any format."""
    return json.dumps(record.columns, ensure_ascii=False, sort_keys=True, default=str)


def packed(lengths: Sequence[int], seq: int) -> list[list[int]]:
    """The numbers of the records in each row. The longest go first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        if (place := bisect.bisect_left(rooms, (lengths[number], 0))) == len(rooms):
            rooms.append((seq, len(rows)))
            rows.append([])
        room, row = rooms.pop(place)
        rows[row].append(number)
        bisect.insort(rooms, (room - lengths[number], row))
    return sorted(map(sorted, rows))
