"""Plans for recorded ops, cached by their structure. One whose sizes and bounds keep changing is planned once."""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from spmd.api.agreement import fingerprint
from spmd.api.choosing import no_collection
from spmd.api.host_memory import require_room_for
from spmd.api.lazy.replay import Recorded, graph_of
from spmd.errors import Error, Source
from spmd.frontend.numpy.patterns import BUILT_IN
from spmd.graph.ir import Graph, mark_of
from spmd.mesh.block import Array
from spmd.mesh.cluster import ONE_HOST
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.chosen import Chosen, Finish, unfused
from spmd.planner.problem import Given, Problem
from spmd.planner.program import Move, Program, walk
from spmd.planner.propagate import propagate
from spmd.rules.symbols import symbol
from spmd.runtime.communicator import Communicator
from spmd.runtime.cpu.backend import CPU, CpuBackend
from spmd.runtime.cpu.stencils import with_halos_apart, with_stencils
from spmd.runtime.one_off import ByAddress, Resizable, Resized, Run

MOST_STRUCTURES, MOST_PLANS_OF_ONE, MOST_SHORTCUTS, MOST_LOSSES = 256, 64, 1 << 10, 1 << 12
# The pieces share this much memory for their temporaries. One that needs more has its own, only while it runs.
ARENA_BYTES = 1 << 26
# A structure is planned for fixed sizes this many times. After that, only for sizes that have lost as much time by
# running step by step as planning takes. These are rough seconds for each step, and bytes per second.
FIXED_TRIES, PLANNING, STEPPING, STORING, SENDING = 2, 2e-3, 3e-5, 5e9, 1e9


class Piece(NamedTuple):
    """`number` is the same on ranks that have the same plan. `layouts` are those of the program's slots."""

    chosen: Chosen
    number: int
    layouts: Sequence[DistAttr] | Resized
    start: Callable[[Mapping[str, Any]], Run]


class _SharedArena(CpuBackend):
    """An executor asks for each rank's arena in turn."""

    def __init__(self, arenas: list[Array]) -> None:
        self._arenas, self.is_shared = iter(arenas), True

    def allocate(self, nbytes: int) -> Array:
        self.is_shared = nbytes <= ARENA_BYTES
        return next(self._arenas) if self.is_shared else super().allocate(nbytes)


class _Structure:
    """Its first starts and sizes, the places where others have differed from those, and its plans."""

    def __init__(self, starts: tuple[int, ...], sizes: tuple[int, ...]) -> None:
        self.first, self.varying = (starts, sizes), (set[int](), set[int]())
        self.fixed: dict[object, Piece] = {}
        self.resizable: dict[object, tuple[Chosen, int, Graph, Resizable] | None] = {}
        self.losses: defaultdict[object, float] = defaultdict(float)

    def named(self, starts: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """With a name for each that varies. Equal sizes get one name, since an op may need them to be equal."""
        for varying, old, new in zip(self.varying, self.first, (starts, sizes)):
            varying.update([place for place, (a, b) in enumerate(zip(old, new)) if a != b])
        steady = {0, 1}.union([size for place, size in enumerate(sizes) if place not in self.varying[1]])
        return (
            tuple([f"at{place}" if place in self.varying[0] else start for place, start in enumerate(starts)]),
            tuple([size if size in steady else f"n{sizes.index(size)}" for size in sizes]),
        )


class Pieces:
    def __init__(self, mesh: ProcessMesh, communicator: Communicator, sources: Mapping[Any, Source | None]) -> None:
        self.mesh, self.communicator, self.sources = mesh, communicator, sources
        self._structures: OrderedDict[object, _Structure] = OrderedDict()
        self._shortcuts: dict[Recorded, Piece] = {}

    def clear(self) -> None:
        self._structures.clear()
        self._shortcuts.clear()

    def find(self, recorded: Recorded) -> Piece:
        if piece := self._shortcuts.get(recorded):
            return piece
        skeleton, starts, sizes = recorded.apart()
        structure = self._structures.pop(skeleton, None) or _Structure(starts, sizes)
        self._structures[skeleton] = structure
        if len(self._structures) > MOST_STRUCTURES:
            self._structures.popitem(last=False)
        if (piece := structure.fixed.get((starts, sizes))) is None:
            named = structure.named(starts, sizes)
            if len(structure.fixed) >= FIXED_TRIES and (
                piece := self._resized(recorded, structure, named, starts, sizes)
            ):
                return piece
            if len(structure.fixed) >= MOST_PLANS_OF_ONE:
                del structure.fixed[next(iter(structure.fixed))]
            piece = structure.fixed[starts, sizes] = self._fixed(recorded, starts, sizes)
        if len(self._shortcuts) >= MOST_SHORTCUTS:
            self._shortcuts.clear()
        return self._shortcuts.setdefault(recorded, piece)

    @cached_property
    def _arenas(self) -> list[Array]:
        return [CPU.allocate(ARENA_BYTES) for _ in self.communicator.ranks]

    def _fixed(self, recorded: Recorded, starts: tuple[int, ...], sizes: tuple[int, ...]) -> Piece:
        with no_collection():
            graph = graph_of(recorded, starts, sizes, self.sources, BUILT_IN * recorded.fuses)
            if recorded.fuses:
                chosen = self._planned(
                    recorded, with_stencils(graph), lambda x, its: CPU.fuse(with_halos_apart(x), its)
                )
            else:
                chosen = self._planned(recorded, graph, unfused)
        program, kept = chosen.program, list[ByAddress]()

        def start(inputs: Mapping[str, Any]) -> Run:
            if kept:
                return kept[0].start(inputs)
            executor = ByAddress(program, backend := _SharedArena(self._arenas), self.communicator)
            kept.extend([executor] * backend.is_shared)
            return executor.start(inputs)

        return Piece(chosen, self._number(program), [slot.layout for slot in program.slots], start)

    def _resized(
        self, recorded: Recorded, structure: _Structure, named: Any, starts: tuple[int, ...], sizes: tuple[int, ...]
    ) -> Piece | None:
        values = {name: x for name, x in zip(named[0] + named[1], starts + sizes) if type(name) is str}
        if named not in structure.resizable:
            if len(structure.resizable) >= MOST_PLANS_OF_ONE:
                structure.resizable.clear()
            structure.resizable[named] = self._resizable(recorded, named, values)
        if (found := structure.resizable[named]) is None or not all(x.holds(values) for x in found[2].guards):
            return None
        chosen, number, _, runner = found
        resized, program, loss = runner.resized(values), chosen.program, 0.0
        for step, _ in walk(program.steps):
            if not step.is_view and (isinstance(step, Move) or step.op.elementwise):
                size = math.prod(resized.shape(step.writes[0])) * program.slots[step.writes[0]].itemsize
                loss += size / (SENDING if isinstance(step, Move) else STORING * self.mesh.size)
        if len(structure.losses) >= MOST_LOSSES:
            structure.losses.clear()
        structure.losses[starts, sizes] += loss + STEPPING * len(program.steps)
        if structure.losses[starts, sizes] > PLANNING * len(program.steps):
            return None
        return Piece(chosen, hash((number, starts, sizes)), resized, partial(runner.start, resized))

    def _resizable(
        self, recorded: Recorded, named: Any, values: dict[str, int]
    ) -> tuple[Chosen, int, Graph, Resizable] | None:
        starts, sizes = ([symbol(x) if type(x) is str else x for x in side] for side in named)
        try:
            graph = graph_of(recorded, starts, sizes, self.sources)
        except (Error, IndexError, TypeError, ValueError):
            # A call holds one of the sizes as a number.
            return None
        if not all(guard.holds(values) for guard in graph.guards):
            return None
        chosen = self._planned(recorded, graph.with_sizes(values), unfused)
        if not Resizable.serves(chosen.program, graph, values):
            return None
        return chosen, self._number(chosen.program), graph, Resizable(chosen.program, graph, self.communicator)

    def _planned(self, recorded: Recorded, graph: Graph, finish: Finish) -> Chosen:
        layouts = {str(number): layout for number, _, layout, _ in recorded.inputs if layout}
        # A write keeps an array's layout. If the piece fails, it must leave the old values.
        ties = {f"={x}": str(x) for x in recorded.written if str(x) in layouts and f"={x}" in graph.outputs}
        spent = (
            x for x, _, _, is_ours in recorded.inputs if is_ours and (x in recorded.written or not recorded.alive[x])
        )
        layouts |= {f"{number}@{position}": layouts[str(number)] for position, number in recorded.reloads}
        marks = {node.outputs[0]: mark.layout for node in graph.nodes if (mark := mark_of(node))}
        given = Given(layouts, {}, marks, ties, frozenset(() if recorded.may_fail else map(str, spent)))
        chosen = Chosen.of(propagate(Problem(graph, self.mesh, given)), ONE_HOST, finish)
        if sum(slot.nbytes for slot in chosen.program.slots) > ARENA_BYTES:
            require_room_for(chosen.memory, self.communicator)
        return chosen

    def _number(self, program: Program) -> int:
        return int(fingerprint(program), 16) if self.communicator.checks else 0
