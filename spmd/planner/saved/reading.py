"""Makes a plan from a file's contents. Each op is held to its rule, and each reshard is planned anew."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from spmd.errors import Error, Source, suggest
from spmd.frontend.numpy.fallback import NumpyCall, gathered_op
from spmd.frontend.numpy.function import TracedFunction
from spmd.graph.ir import WRITTEN, Carry, Graph, Node, Scan, Var
from spmd.graph.partials import calls_of
from spmd.graph.tree import leaves
from spmd.mesh.cluster import Cluster
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.factors import DimLayout
from spmd.mesh.hops import Hop
from spmd.mesh.notation import parse_layout
from spmd.mesh.presets import PRESETS
from spmd.mesh.process_mesh import Axes, ProcessMesh, parse_mesh
from spmd.mesh.profiles import cluster_from
from spmd.mesh.reshard import plan_reshard
from spmd.planner.half_precision import with_wide_parts
from spmd.planner.lower import Builder
from spmd.planner.pipeline.placement import restaged
from spmd.planner.program import Compute, Fusion, Move, Program, Repeat, Slot, Staging
from spmd.planner.saved.schema import Json, check_schema, damaged, digest_of
from spmd.planner.saved.values import callable_functions, decode, dtype_of
from spmd.planner.saved.writing import Saved
from spmd.rules.op import OPS, Op, freeze
from spmd.rules.strategies import Call, Strategy, completions, disjoint_choices, project
from spmd.rules.value import TensorType

_parsed = lru_cache(maxsize=1 << 12)(parse_layout)


def from_content(content: Json, declared: Mapping[str, Op]) -> Saved:
    """`declared` are the user's ops, by name."""
    check_schema(content)
    if digest_of(content) != content["digest"]:
        raise damaged(
            "It does not compute what was saved: an op, an attribute, a constant, a shape or what a step reads has "
            "changed. Only layouts, reshards and meshes may be edited"
        )
    return _read(content, declared, frozenset())


def _read(content: Json, declared: Mapping[str, Op], reduced_first: frozenset[int]) -> Saved:
    with _reading("meshes"):
        meshes = _meshes(content["meshes"])
    with _reading("cluster"):
        reader = _Reader(meshes, _cluster(content["cluster"]), declared, reduced_first)
    with _reading("inputs"):
        inputs = {entry["name"]: reader.argument(entry) for entry in content["inputs"]}
    reader.steps(content["steps"], "steps")
    with _reading("donated"):
        if unknown := [name for name in content["donated"] if name not in inputs]:
            raise Error(f"{unknown[0]!r} is no argument. {suggest(unknown[0], inputs)}")
    donated, builder = frozenset(content["donated"]), reader.builder
    with _reading("outputs"):
        outputs = reader.results(content["outputs"], {slot for name, slot in inputs.items() if name not in donated})
    program = Program(
        meshes[0], builder.cluster, tuple(builder.slots), inputs, outputs, tuple(builder.open[0]), donated
    )
    ends = ({name: reader.var(slot) for name, slot in side.items()} for side in (inputs, outputs))
    graph = Graph(tuple(reader.types), next(ends), next(ends), tuple(reader.nodes), tuple(reader.scans))
    with _reading("steps"):
        placed = enumerate(zip(calls_of(graph), reader.strategies))
        inexact = frozenset(number for number, (call, x) in placed if call.barred and not is_legal(call, x))
    if inexact and not reduced_first:
        # Which factors let a partial pass is known only once all the ops are read.
        return _read(content, declared, inexact)
    # A file does not say whether it is a model's, so its products and gradients travel as they were saved.
    program = with_wide_parts(program, is_model=True)
    with _reading("fixed and results"):
        traced = TracedFunction(graph, {k: decode(x) for k, x in content["fixed"].items()}, decode(content["results"]))
        _check_structure(traced)
    with _reading("pipeline"):
        program = _staged(program, content["pipeline"]) if "pipeline" in content else program
    rewrites = tuple(Fusion(entry["pattern"], _source(entry)) for entry in content["rewrites"])
    return Saved(content["name"], content["arguments"], traced, program, content["fuse"], rewrites)


def _check_structure(traced: TracedFunction) -> None:
    graph = traced.graph
    if {*leaves(traced.results).values()} != graph.outputs.keys() - {WRITTEN + name for name in graph.inputs}:
        raise damaged("The results do not name the outputs")


def _source(entry: Json) -> Source | None:
    return Source(*entry["at"]) if "at" in entry else None


@contextmanager
def _reading(part: str) -> Iterator[None]:
    """Rules expect attributes that tracing made, so others may make them fail in any way."""
    try:
        yield
    except Error as error:
        raise Error(f"{part}: {error.message}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(f"{part} makes no sense ({type(error).__name__}: {error})") from None


def _staged(whole: Program, entry: Json) -> Program:
    if any(slot.layout.mesh != whole.mesh for slot in whole.slots):
        raise damaged("A pipeline chooses each value's stage, so all must be on the first mesh")
    return restaged(Staging(whole, entry["axis"], tuple(entry["cuts"]), dict(entry["ties"])), _mesh(entry["mesh"]))


def _mesh(entry: Json) -> ProcessMesh:
    grid = parse_mesh(entry["axes"])
    return ProcessMesh(entry.get("ranks"), **dict(zip(grid.names, grid.shape)))


def _meshes(entries: list[Json]) -> list[ProcessMesh]:
    if not (meshes := [_mesh(entry) for entry in entries]):
        raise damaged("There is none")
    ranks = {*meshes[0].ranks} if meshes[1:] else set()
    if outside := [mesh for mesh in meshes[1:] if not ranks.issuperset(mesh.ranks)]:
        raise Error(f"{outside[0]!r} has ranks outside the first mesh, {meshes[0]!r}. Use only its ranks.")
    return meshes


def _cluster(entry: Json) -> Cluster:
    if "profile" in entry:
        return cluster_from(entry["profile"], entry["name"])
    if entry["name"] not in PRESETS:
        raise Error(f"{entry['name']!r} is no preset. {suggest(entry['name'], PRESETS)}")
    return PRESETS[entry["name"]]


class _Reader:
    """Builds the plan, and beside it the graph that a check runs in one process.

    The ops numbered in `reduced_first` get their operands reduced, although the file lets parts pass them.
    """

    def __init__(
        self, meshes: list[ProcessMesh], cluster: Cluster, declared: Mapping[str, Op], reduced_first: frozenset[int]
    ) -> None:
        self.meshes, self.declared, self.builder = meshes, declared, Builder(cluster)
        self.reduced_first = reduced_first
        self.strategies: list[Strategy] = []
        self.slots: dict[int, int] = {}
        # The slots that an op has written, and that so have memory of their own.
        self.owned: set[int] = set()
        self.types: list[TensorType] = []
        self.nodes: list[Node] = []
        self.scans: list[Scan] = []
        self.loops: tuple[int, ...] = ()
        self.calls: dict[Call, Call] = {}

    def var(self, slot: int) -> Var:
        var = self.builder.slots[slot].var
        assert var is not None
        return var

    def argument(self, entry: Json) -> int:
        return self._plain(self._define(entry))

    def results(self, entries: list[tuple[str, int]], borrowed: set[int]) -> dict[str, int]:
        """Each owns its memory, so that a later call cannot change it."""
        outputs, taken = {}, {*borrowed}
        for name, value in entries:
            slot = self._plain(self.slots[value])
            outputs[name] = self.builder.as_result(slot, taken)
            taken.add(slot)
        return outputs

    def steps(self, entries: list[Json], path: str) -> None:
        for number, entry in enumerate(entries):
            if "repeat" in entry:
                self._repeat(entry, f"{path}[{number}]")
                continue
            with _reading(f"{path}[{number}]"):
                (self._compute if "op" in entry else self._reshard)(entry)

    def _plain(self, slot: int) -> int:
        if (x := self.builder.slots[slot]).layout.has_halo:
            raise Error(f"The layout {x.layout} of {x.name} has ranges, which only an operand may. Split it plainly.")
        return slot

    def _layout(self, entry: Json, shape: tuple[int, ...]) -> DistAttr:
        if (number := entry.get("mesh", 0)) >= len(self.meshes):
            raise Error(f"There is no mesh {number}. They are numbered from 0 to {len(self.meshes) - 1}.")
        try:
            return _parsed(entry["layout"], self.meshes[number], shape)
        except Error:
            return parse_layout(entry["layout"], self.meshes[number], shape, f"value {entry['id']}")

    def _define(self, entry: Json) -> int:
        kind = TensorType(tuple(entry["shape"]), dtype_of(entry["dtype"]))
        slot = Slot(entry["name"], kind.dtype, self._layout(entry, kind.shape), len(self.types))
        self.types.append(kind)
        return self.slots.setdefault(entry["id"], self.builder.slot(slot))

    def _compute(self, entry: Json) -> None:
        reads, writes = tuple(self.slots[x] for x in entry["reads"]), tuple(map(self._define, entry["makes"]))
        inputs, outputs = (tuple(map(self.var, side)) for side in (reads, writes))
        taken, made = (tuple(self.types[var] for var in side) for side in (inputs, outputs))
        op = self._op(entry, taken, made)
        attrs = freeze(op.with_defaults({name: decode(value) for name, value in entry.get("attrs", {}).items()}))
        call = self.calls.setdefault(new := Call(op, taken, attrs), new)
        if [kind[:2] for kind in call.results] != [kind[:2] for kind in made]:
            given, stated = (", ".join(map(str, kinds)) for kinds in (call.results, made))
            raise Error(f"{op} gives {given}, but gave {stated} when the plan was saved. Plan again.")
        for slot, var, kind in zip(writes, outputs, call.results):
            self.builder.slots[slot], self.types[var] = self.builder.slots[slot]._replace(density=kind.density), kind
        before, after = (tuple(self.builder.slots[slot].layout for slot in side) for side in (reads, writes))
        if not is_legal(call, strategy := Strategy(before, after)):
            raise Error(
                f"The rule of {op}, {call.signatures[0]}, does not allow {strategy} for values {entry['reads']} -> "
                f"{[x['id'] for x in entry['makes']]}. Undo the change, or add a reshard to a layout that it allows."
            )
        origin = _source(entry), entry.get("backward", False)
        step = Compute(op, attrs, reads, writes, *origin, entry.get("place", 0))
        (self._reduce_first if len(self.nodes) in self.reduced_first else self.builder.emit)(step)
        self.owned.update(() if op.view else writes)
        self.nodes.append(Node(op, inputs, outputs, attrs, *origin, self.loops))
        self.strategies.append(strategy)

    def _reduce_first(self, step: Compute) -> None:
        """Runs the op on totals, and makes parts of its results again for the steps that follow."""
        slots, origin = self.builder.slots, (f"{step.op} is not exact on parts", step.source, step.backward)
        passed = {axis for slot in step.reads for axis in slots[slot].layout.partial}
        reads = tuple(self._moved(slot, slots[slot].layout.reduced, origin) for slot in step.reads)
        made = [slots[slot] for slot in step.writes]
        totals = (x._replace(layout=x.layout.with_partial({*x.layout.partial} - passed)) for x in made)
        writes = tuple(map(self.builder.slot, totals))
        self.builder.emit(step._replace(reads=reads, writes=writes))
        for total, parts in zip(writes, step.writes):
            hop = Hop("to_partial", slots[total].layout, slots[parts].layout)
            self.builder.emit(Move(hop, (total,), (parts,), *origin))

    def _op(self, entry: Json, taken: tuple[TensorType, ...], made: tuple[TensorType, ...]) -> Op:
        name = entry["op"]
        if "call" in entry:
            if name not in callable_functions():
                raise Error(f"{name} is none of the pure NumPy functions that a saved plan may call. Plan again.")
            call = NumpyCall(callable_functions()[name], decode(entry["call"]))
            return gathered_op(call, [kind.shape for kind in taken], list(made))
        if entry.get("declared") and name not in self.declared:
            raise Error(f"{name} was declared with spmd.op, and code is not saved. Load it with ops=[{name}].")
        if not entry.get("declared") and name not in OPS:
            raise Error(f"This spmd has no op {name!r}. Upgrade spmd, or plan again.")
        return (self.declared if entry.get("declared") else OPS)[name]

    def _reshard(self, entry: Json) -> None:
        start = self.builder.slots[slot := self.slots[entry["reshard"]]]
        source, target = start.layout, self._layout(entry["makes"], start.layout.shape)
        if source.has_halo and not source.partial_status.items() <= target.partial_status.items():
            raise Error(f"[{source}] has ranges, so it can only be cut further. Reshard the value that it comes from.")
        origin = entry.get("why", "the saved plan asks for it"), _source(entry), entry.get("backward", False)
        self.slots[entry["makes"]["id"]] = self._moved(slot, target, origin)

    def _moved(self, slot: int, target: DistAttr, origin: tuple[str, Source | None, bool]) -> int:
        start = self.builder.slots[slot]
        for hop in plan_reshard(start.layout, target, start.itemsize, self.builder.cluster).hops:
            before, slot = slot, self.builder.slot(start._replace(layout=hop.target))
            self.builder.emit(Move(hop, (before,), (slot,), *origin))
        return slot

    def _repeat(self, entry: Json, path: str) -> None:
        number, outer, first = len(self.scans), self.loops, len(self.builder.slots)
        self.scans.append(Scan(entry["repeat"], ()))
        self.loops += (number,)
        self.builder.open.append([])
        self.steps(entry["steps"], f"{path}.steps")
        self.loops, steps = outer, tuple(self.builder.open.pop())
        carried = tuple((self.slots[start], self.slots[following]) for start, following in entry["carries"])
        for pair, ids in zip(carried, entry["carries"]):
            before, after = (self.builder.slots[slot] for slot in pair)
            is_alike = (before.layout, before.dtype) == (after.layout, after.dtype)
            if not (is_alike and self.owned.issuperset(pair) and pair[1] >= first):
                raise damaged(f"{path} carries the values {ids}, which must be results of ops, and have one layout")
        self.builder.open[-1].append(Repeat(entry["repeat"], steps, carried))
        pairs = [(self.var(start), self.var(following)) for start, following in carried]
        self.scans[number] = Scan(entry["repeat"], tuple(Carry(old, old, new, old) for old, new in pairs))


@lru_cache(maxsize=1 << 12)
def is_legal(call: Call, strategy: Strategy) -> bool:
    """The splits that the layouts stand for must give those very layouts back, with no decomposition."""
    layouts = strategy.inputs + strategy.outputs
    mesh = layouts[0].mesh
    if any(layout.mesh != mesh for layout in layouts):
        return False
    may_pass: dict[Axes, Any] = {(axis,): call.passing for axis in strategy.outputs[0].partial}
    for signature in call.signatures:
        options: dict[str, dict[DimLayout, None]] = {}
        for dims, layout in zip(signature.inputs + signature.outputs, layouts):
            for name, dim in project(signature, dims, layout).items():
                options.setdefault(name, {})[dim] = None
        # A legal strategy most likely has all the splits, and the choices with the most come last.
        for splits in reversed(list(disjoint_choices(options))):
            if strategy in completions(call, signature, mesh, splits, may_pass):
                return True
    return False
