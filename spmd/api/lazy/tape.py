"""The ops that wait to run on one mesh, and the points at which they do. Those depend on the program's ops alone."""

from __future__ import annotations

import builtins
import threading
import weakref
import zlib
from collections.abc import Sequence
from contextvars import Context, copy_context
from functools import cache, cached_property
from types import FrameType
from typing import Any

import numpy as np

from spmd.api.agreement import SAME_DATA, sampled_checksum
from spmd.api.lazy.calls import Call
from spmd.api.lazy.forms import Form, form_of
from spmd.api.lazy.pieces import Piece, Pieces
from spmd.api.lazy.replay import NUMBER, Record, Recorded
from spmd.errors import Error, Source, user_line
from spmd.frontend.numpy.tracer import raising
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import native
from spmd.runtime.arrays import SAME_ARRAYS, Shards, is_lent, new_serials, own_blocks
from spmd.runtime.communicator import Communicator, require_same, shared_rows

MOST_RECORDS, MOST_TAPES = 256, 16
# A plain operand is copied, since it may change before its op runs. A larger one's op runs at once.
MOST_COPIED = 1 << 20
LARGE_BLOCK = 1 << 10
OCCASION = "a run of the ops on sharded arrays"
_VIRTUAL_LOCK = threading.RLock()
_TAPES: dict[object, Tape] = {}
# The tapes that have records, in the order in which they got them.
WAITING: dict[Tape, None] = {}
# The reports of `spmd.explain` that are open.
LISTENERS: list[Any] = []


class Lazy(Shards):
    """An array that has a `_number` is known to its tape."""

    _number: int | None = None
    _has_views = False
    # The arrays of which it cannot be told whether NumPy would share their memory with this one.
    _maybe_shared: tuple[weakref.ref[Lazy], ...] = ()

    @cached_property
    def _form(self) -> Form:
        return form_of(self._layout.shape, self._dtype, True)

    @cached_property
    def _tape(self) -> Tape:
        return tape_for(self._mesh, self._communicator, type(self))


def tape_for(mesh: ProcessMesh, communicator: Communicator, kind: type[Any]) -> Tape:
    """All virtual ranks of a mesh share one. Its results are of this `kind`."""
    with _VIRTUAL_LOCK:
        if (key := (communicator.checks, mesh)) not in _TAPES:
            if len(_TAPES) >= MOST_TAPES:
                del _TAPES[next(iter(_TAPES))]
            _TAPES[key] = Tape(mesh, communicator, kind)
        return _TAPES[key]


def run_waiting(communicator: Communicator) -> None:
    for tape in [*WAITING]:
        if tape.communicator.checks is communicator.checks:
            tape.run()


@cache
def _both(kind: type[BaseException]) -> type[Error]:
    return type(kind.__name__, (Error, kind), {})


def located(error: BaseException, source: Source | None = None) -> BaseException:
    """NumPy's kind of error, as an `spmd.Error` that names the user's line."""
    if isinstance(error, Error):
        error.source = source or error.source
        return error
    kinds = (
        np.linalg.LinAlgError,
        np.exceptions.AxisError,
        *(x for x in type(error).__mro__ if x.__module__ == "builtins"),
    )
    kind: Any = next(x for x in kinds if isinstance(error, x) and not issubclass(x, UnicodeError))
    return _both(kind)(str(error), source)


class Tape:
    def __init__(self, mesh: ProcessMesh, communicator: Communicator, kind: type[Any]) -> None:
        self.mesh, self.communicator, self.kind = mesh, communicator, kind
        self.lock = communicator.lock if communicator.checks else _VIRTUAL_LOCK
        # By site: the code, which keeps its identity from being reused, and the user's line.
        self._codes: list[object] = []
        self._sources: dict[Any, Source | None] = {}
        self.pieces = Pieces(mesh, communicator, self._sources)
        self._context, self._errstate, self._site = Context(), dict[str, Any](), None
        self._is_raising = False
        # Single elements that were read or written since the last large piece, and a checksum of the writes.
        self.elements = self.unchecked = 0
        self._clear()

    def _clear(self) -> None:
        self._records: list[Record] = []
        self._arrays: list[Any] = []
        self._inputs: list[Any] = []
        self._values: dict[str, Any] = {}
        self._marks: list[int] = []
        self._numbers: list[Any] = []
        self._written: dict[int, None] = {}
        self._sites: set[Any] = set()
        # For an input whose blocks the user can reach: what they held before each record that saw them change.
        self._snapshots: dict[int, list[tuple[int, Any]]] = {}
        self._is_due = False

    def new(self, form: Form, base: Lazy | None = None) -> Any:
        x = object.__new__(self.kind)
        x._form, x._base, x._tape, x._dtype = form, base, self, form.dtype
        x._mesh, x._communicator = self.mesh, self.communicator
        return x

    def add(
        self,
        call: Call,
        operands: Sequence[Any],
        forms: Sequence[Form],
        frame: FrameType | None,
        written: Sequence[int] = (),
        may_fail: bool = False,
    ) -> list[Any]:
        """Records a call, and returns new arrays of these `forms`. With no frame, it belongs to the last one's op."""
        with self.lock:
            if frame:
                self._begin(frame)
            if may_fail := may_fail or self._is_raising:
                self.run()
            for place in written:
                refuse_write(operands[place])
            record: list[Any] = [call, self._site, 0]
            WAITING[self] = None
            for x in operands:
                if isinstance(x, Lazy):
                    root = x if x._base is None else x._base
                    if (number := root._number) is None or root._loans or root._tape is not self:
                        number = self._take(root)
                    record += number, x._form
                elif isinstance(x, np.ndarray):
                    record += self._take_plain(x), self._inputs[-1][1]
                else:
                    self._numbers.append(x)
                    record += NUMBER, type(x)
            for place in written:
                self._written[record[3 + 2 * place]] = None
                (operands[place] if operands[place]._base is None else operands[place]._base)._held = None
            record[2], results = len(self._arrays), [self.new(form) for form in forms]
            for x in results:
                x._number = len(self._arrays)
                self._arrays.append(weakref.ref(x))
            self._records.append(tuple(record))
            if may_fail or self._is_due:
                self.run(may_fail)
            return results

    def _begin(self, frame: FrameType) -> None:
        """A loop's rounds are cut apart, so that they are equal pieces."""
        caller = frame.f_back
        site: Any = id(frame.f_code), frame.f_lasti, caller.f_lasti if caller else 0
        if site in self._sites or len(self._records) >= MOST_RECORDS:
            self.run()
        if site not in self._sources:
            self._sources[site] = user_line()
            self._codes.append(frame.f_code)
        context = copy_context()
        try:
            is_same = context == self._context and self._errstate
        except ValueError:
            is_same = False
        if not is_same:
            # An op runs under the `np.errstate` that it was written in.
            if (errstate := np.geterr()) != self._errstate:
                self.run()
            self._context, self._errstate, self._is_raising = context, dict(errstate), bool(raising(errstate))
        self._sites.add(site)
        self._site = site

    def _take(self, x: Lazy) -> int:
        if x._tape is not self:
            x._tape.run()
            x._tape, x._mesh = self, self.mesh
        if (number := x._number) is None:
            blocks, number = own_blocks(x), len(self._arrays)
            x._number, self._values[str(number)] = number, blocks
            self._arrays.append(weakref.ref(x))
            self._inputs.append((number, form_of(x._layout.shape, x._dtype, True), x._layout, not x._is_borrowed))
            self._marks.append(x._serial)
        if x._is_borrowed:
            self._is_due = True
        elif x._loans and (number in self._snapshots or is_lent(x)):
            self.snapshot(x)
        return number

    def snapshot(self, x: Lazy) -> None:
        """For an input that the user can write to through `local`. Only some ranks may, so this cuts no piece."""
        if (number := x._number) is None or (blocks := x._held) is None:
            return
        found = self._snapshots.setdefault(number, [])
        if not found or any(found[-1][1][rank].tobytes() != block.tobytes() for rank, block in blocks.items()):
            found.append((len(self._records), {rank: block.copy() for rank, block in blocks.items()}))
            self._values[str(number)] = found[0][1]

    def _take_plain(self, x: Any) -> int:
        number, is_large = len(self._arrays), x.nbytes > MOST_COPIED
        dtype = native(x.dtype)
        x = np.require(np.asarray(x), dtype, "A") if is_large else np.array(x, dtype, order="C")
        self._values[str(number)], self._is_due = x, self._is_due or is_large
        self._arrays.append(type(None))
        self._inputs.append((number, form_of(x.shape, dtype, True), None, False))
        self._marks.append(sampled_checksum(x) if self.communicator.checks else 0)
        return number

    def run(self, may_fail: bool = False) -> None:
        """Every rank must call this at the same point."""
        with self.lock:
            if self not in WAITING:
                return
            arrays, values, snapshots, numbers = (
                [x() for x in self._arrays],
                self._values,
                self._snapshots,
                self._numbers,
            )
            reloads = sorted((position, x) for x, found in snapshots.items() for position, _ in found[1:])
            parts = self._records, self._inputs, self._written, [x is not None for x in arrays], reloads
            recorded = Recorded(*map(tuple, parts), may_fail, not self._is_raising)  # type: ignore[arg-type, call-arg]
            marks, self.unchecked = (self.unchecked, *self._marks), 0
            self._clear()
            del WAITING[self]
            for x in arrays:
                if x is not None:
                    x._number = None
            if not recorded.records:
                return
            try:
                self._context.copy().run(self._run, recorded, arrays, values, snapshots, numbers, marks)
            except BaseException as error:
                for number in recorded.outputs:
                    if may_fail and str(number) in values:
                        arrays[number]._held = values[str(number)]
                    elif arrays[number]._held is None:
                        arrays[number]._absence = f"The ops that were to make this array have failed: {error}"
                raise

    def _run(
        self,
        recorded: Recorded,
        arrays: list[Any],
        values: dict[str, Any],
        snapshots: Any,
        numbers: list[Any],
        marks: Any,
    ) -> None:
        if self.communicator.checks:
            recorded, piece = self._agreed(recorded, hash((marks, zlib.crc32(np.array(numbers, complex).data))))
        else:
            piece = self.pieces.find(recorded)
        program, layouts = piece.chosen.program, piece.layouts
        inputs = values | {f"#{place}": x for place, x in enumerate(numbers)}
        for position, number in recorded.reloads:
            earlier = [blocks for at, blocks in snapshots.get(number, ()) if at <= position] or [values[str(number)]]
            inputs[f"{number}@{position}"] = {rank: block.copy() for rank, block in earlier[-1].items()}
        for number, _, layout, _ in recorded.inputs:
            x = inputs[name := str(number)]
            if layout is None:
                at = layouts[program.inputs[name]]
                inputs[name] = {rank: at.block(rank).take(x) for rank in self.communicator.ranks if rank in at.mesh}
            elif name in program.donated:
                inputs[name] = {rank: block if block.flags.carray else block.copy() for rank, block in x.items()}
        calls, results = piece.start(inputs)
        self._perform(calls, recorded.may_fail)
        for serial, (name, slot) in enumerate(program.outputs.items(), new_serials(self.communicator, len(results))):
            if (x := arrays[int(name[1:])]) is not None:
                x._held, x._layout, x._serial, x._loans, x._is_borrowed = (
                    results[name],
                    layouts[slot],
                    serial,
                    (),
                    False,
                )
                self.elements *= layouts[slot].largest_block < LARGE_BLOCK
        for listener in LISTENERS:
            listener.ran(piece)

    def _agreed(self, recorded: Recorded, data: int) -> tuple[Recorded, Piece]:
        """A result that one rank's garbage collector has taken, and another's not yet, is computed on all."""
        checks, (rank,) = self.communicator.checks, self.communicator.ranks
        assert checks

        def shared(row: Sequence[int]) -> list[list[int]]:
            return [*shared_rows({rank: row}, self.mesh, self.communicator, OCCASION).values()]

        for attempt in range(3):
            if checks.compare(OCCASION, hash(((piece := self.pieces.find(recorded)).number, data))):
                return recorded, piece
            require_same(self.communicator, f"a run of {len(recorded.records)} ops on {len(recorded.alive)} arrays")
            datas, counts, *alive = zip(*shared([data, len(recorded.reloads), *recorded.alive]))
            if len({*datas}) > 1:
                message = f"An operand of this or a following op differs between the ranks. {SAME_DATA} {SAME_ARRAYS}"
                raise Error(message, self._sources[recorded.records[0][1]])
            own = [x for pair in recorded.reloads for x in pair]
            rows = shared(own + [-1] * (2 * max(counts) + 2 - len(own)))
            reloads = sorted({pair for row in rows for pair in zip(row[::2], row[1::2])} - {(-1, -1)})
            recorded = recorded._replace(alive=tuple(map(any, alive)), reloads=tuple(reloads))
            if attempt:
                self.pieces.clear()
        message = "The ranks have recorded different ops from here on. Every rank must run the same program."
        raise Error(message, self._sources[recorded.records[0][1]])

    def _perform(self, calls: Any, may_fail: bool) -> None:
        """If values can make it fail, a rank goes on to the end, so that no other is left waiting. Then all raise."""
        failure: BaseException | None = None
        for step, call in calls:
            try:
                call()
            except Exception as error:
                failure = failure or located(error, getattr(step, "source", None))
                if not may_fail:
                    raise failure from error
        if may_fail and self.communicator.checks:
            (own,) = self.communicator.ranks
            rows = shared_rows({own: [failure is not None]}, self.mesh, self.communicator, OCCASION)
            for rank in [rank for rank, (has_failed,) in rows.items() if has_failed][:1]:
                kinds = (x for x in type(failure).__mro__ if x is np.linalg.LinAlgError or x.__module__ == "builtins")
                told = self.communicator.announce(rank, f"{next(kinds).__name__} {getattr(failure, 'message', '')}")
                name, _, message = told.partition(" ")
                failure = located(getattr(builtins, name, np.linalg.LinAlgError)(message))
        if failure:
            raise failure


def refuse_write(x: Lazy) -> None:
    if x._form.is_read_only:
        raise ValueError("assignment destination is read-only")
    if any(other() is not None for other in (x if x._base is None else x._base)._maybe_shared):
        raise Error(
            "Whether this array shares memory with another depends on strides, which an array that is spread over "
            "ranks does not have, and this write would show the difference. Call .copy() on the one that was reshaped "
            "or viewed."
        )
