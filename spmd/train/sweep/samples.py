"""Plans of a model with one layer of each kind, from which the costs of the whole model follow."""

from __future__ import annotations

import bisect
import copy
import glob
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from spmd.api.lowered import Lowered
from spmd.api.planning import plan
from spmd.frontend.numpy.function import ArraySpec, pure, trace
from spmd.graph.ir import Graph
from spmd.mesh.process_mesh import MAX_RANKS, Ints, ProcessMesh
from spmd.mesh.reductions import dtype_named
from spmd.planner.memory import memory_of, pass_starts
from spmd.planner.pipeline.balance import Load
from spmd.planner.pipeline.body import Body
from spmd.planner.pipeline.parts import finished
from spmd.planner.pipeline.placement import placed
from spmd.planner.pipeline.stages import relocated_plan, relocated_steps
from spmd.planner.program import Compute, Pass, Program, walk
from spmd.runtime.cpu.backend import CPU
from spmd.sim.timeline import COMPUTE, timeline_of, timeline_of_pass
from spmd.train.inference import logits
from spmd.train.model import LAYER, BuiltIn, Model, layer_end
from spmd.train.optimizer import State, global_norm
from spmd.train.step import PER_PARAMETER, Batch, TrainStep
from spmd.train.strategies import Parallelism, parallelism
from spmd.train.sweep.layouts import STAGE_AXES, Layout, Question

# Enough micro-batches that a sample is laid out as for many.
ROUNDS = 16
# An export takes seconds, so replicas are added to an imported model's samples until all have the same batch.
# This many tokens are the most for which its mask is still read.
EXPORTED_TOKENS = 1 << 25


class Block(NamedTuple):
    """For one micro-batch: the seconds of its passes and of their ops alone, bytes, and the number of steps.

    `transient` is the most that its passes hold besides what it and the blocks before it have saved. `sums` are the
    bytes of its gradients' totals: of the other weights, and of the experts.
    """

    load: Load
    forward: float
    backward: float
    working: float
    saved: int
    transient: int
    steps: int
    sums: tuple[int, int]


class Profile(NamedTuple):
    """The blocks before the layers, of each kind of layer, and after them. `stream` has the bytes that pass between."""

    first: list[Block]
    layers: list[list[Block]]
    last: list[Block]
    stream: int
    temporaries: int


class Update(NamedTuple):
    """What follows the loop, for each byte of `Block.sums`: seconds, seconds of ops, and the optimizer's bytes."""

    seconds: float = 0.0
    working: float = 0.0
    state: float = 0.0


class Costs(NamedTuple):
    step_s: float
    peak_bytes: int
    bubble_s: float
    exposed_s: float


def _place(graph: Graph, name: str) -> int:
    """Of the last op that the named value is made by."""
    return next(x.place for x in graph.nodes if graph.labels.get(x.outputs[0]) == name and not x.backward)


def _peaks(lowered: Lowered, layers: int) -> tuple[int, int]:
    """The most memory until the backward pass has left the last layer, and after it has left the first.

    The two grow with the layers at rates of their own, and what lies between them is less than the larger.
    """
    held, steps = np.sum([*lowered.memory.held.values()], 0), [step for step, _ in walk(lowered.program.steps)]
    backward = [(index, x.place) for index, x in enumerate(steps) if isinstance(x, Compute) and x.backward]
    top, bottom = (_place(lowered.graph, layer_end(layer)) for layer in (layers - 2, -1))
    early, late = (next(index for index, place in backward if place <= end) for end in (top, bottom))
    return held[:early].max(), held[late:].max()


def _mesh(ranks: Ints, layout: Layout) -> ProcessMesh:
    sizes = [(axis, size) for axis, size in zip(STAGE_AXES, ranks.shape) if axis != "fsdp" or layout.sharding != "zero"]
    return _interned(b"" if (ranks.ravel() == np.arange(ranks.size)).all() else ranks.tobytes(), *sizes)


@lru_cache(maxsize=256)
def _interned(ranks: bytes, *sizes: tuple[str, int]) -> ProcessMesh:
    """Equal meshes that are not the same object would be compared rank by rank, for every layout."""
    return ProcessMesh(np.frombuffer(ranks, np.int64).tolist() or None, **dict(sizes))


def _replicated(ranks: Ints, count: int, per_node: int) -> Ints:
    """Copies along the first axis, each on nodes of its own; or none, if there are not that many ranks."""
    nodes = np.unique(ranks // per_node, return_inverse=True)[1].reshape(ranks.shape)
    used = nodes.max() + 1
    starts = np.arange(count if count * used * per_node <= MAX_RANKS else 1) * used
    return (starts[:, None, None, None, None] + nodes) * per_node + ranks % per_node


def _parallel(layout: Layout, mesh: ProcessMesh, sharding: str) -> Parallelism:
    """On ranks in the usual order."""
    names = [sharding if layout.sharding == "zero" else "hsdp", "tp", "sp", *(f"ep:{x}" for x in layout.sizes.borrowed)]
    return parallelism("+".join(names), ProcessMesh(**dict(zip(mesh.names, mesh.shape))))


class Samples:
    """Each sample is planned once, and then priced on the ranks that it is moved to.

    With experts there are too many meshes for that, so a sample also serves those whose axes have other sizes.
    """

    def __init__(self, question: Question) -> None:
        self.question, step = question, question.step
        self._is_imported, model = not isinstance(getattr(step.model, "base", step.model), BuiltIn), step.model
        # The first export tells the model's anatomy too, so it should be one that is needed.
        model.has_equal_layers((self.rows_for(1), step.seq), step.dtype, step.dropout)
        self.weights, self.trained = model.weights(), step.first_state["first"].keys()
        self._matrices = sum(x.experts for x in self.weights.values())
        self.has_experts = bool(self._matrices)
        self._numbers, self.likes = self._kinds()
        self.is_uniform = len(self._numbers) == 1 and not self.has_experts
        self._cached: dict[tuple[Any, ...], Any] = {}
        self._step, self._whole = cache(self._sample_step), cache(self._plan_whole)

    def _once(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        if key not in self._cached:
            self._cached[key] = make()
        return self._cached[key]

    def rows_for(self, rows: int) -> int:
        step = self.question.step
        most = min(1 << (step.batch - 1).bit_length(), 1 << max(EXPORTED_TOKENS // step.seq, 1).bit_length() - 1)
        most = min(most, MAX_RANKS // 128) if self._is_imported else 1
        return rows << (-(-most // rows) - 1).bit_length()

    def _kinds(self) -> tuple[list[int], list[int]]:
        """The first layer of each kind, and each layer's kind. What is frozen in it and before it counts too."""
        kinds, frozen = self.question.step.model.kinds, dict[int, list[str]]()
        first_trained = min(int(found[1]) if (found := LAYER.search(name)) else len(kinds) for name in self.trained)
        first_trained = -1 if next(iter(self.weights)) in self.trained else first_trained
        for name in self.weights.keys() - self.trained:
            frozen.setdefault(int(found[1]) if (found := LAYER.search(name)) else -1, []).append(LAYER.sub(".", name))
        firsts: dict[object, int] = {}
        keys = ((kind, *sorted(frozen.get(n, ())), n > first_trained) for n, kind in enumerate(kinds))
        likes = [firsts.setdefault(key, number) for number, key in enumerate(keys)]
        return [*firsts.values()], [*map([*firsts.values()].index, likes)]

    def _sample_step(self, numbers: tuple[int, ...], tied: bool) -> TrainStep:
        step = self.question.step
        model = step.model.with_layers(numbers, tied)

        def original(name: str) -> str:
            return name if self._is_imported else LAYER.sub(lambda found: f".{numbers[int(found[1])]}.", name, 1)

        names = (name for name, x in model.weights().items() if not x.is_buffer and original(name) in self.weights)
        groups = {glob.escape(name): {"frozen": True} for name in names if original(name) not in self.trained}
        return replace(step, model=model, optimizer=replace(step.optimizer, groups=groups))

    def _class_of(self, layout: Layout, mesh: ProcessMesh) -> tuple[Any, ...]:
        """What the layouts that one sample serves have in common."""
        sizes = (*(size > 1 for size in mesh.shape), mesh["cp"]) if self.has_experts else mesh.shape
        return *sizes, layout.sizes.borrowed, layout.scatters

    def _near(self, ranks: Ints) -> tuple[int, ...]:
        nodes = self.question.cluster.node(ranks)
        lines = (nodes[(0,) * axis + (slice(None),) + (0,) * (ranks.ndim - axis - 1)] for axis in range(ranks.ndim))
        return *ranks.shape, *(int((line == line[0]).sum()) for line in lines)

    def profile(self, layout: Layout) -> Profile:
        ranks, rows = layout.ranks()[:1], layout.rows(self.question.step.batch)
        tied = self.question.step.model.tied and layout.sizes.pp == 1
        key = *self._near(ranks), rows, tied, layout.recompute, layout.sizes.borrowed, layout.sharding == "zero"
        return self._once(("profile", *key, layout.scatters), partial(self._profile, layout, ranks, rows, tied))

    def _plan_loop(self, layout: Layout, mesh: ProcessMesh, rows: int, tied: bool) -> tuple[Any, ...]:
        """The loop over micro-batches, with each block as a chunk of its own."""
        parallel, step = _parallel(layout, mesh, "dp"), self._step((*self._numbers,), tied)
        step = replace(step, batch=ROUNDS * rows, micro_batches=ROUNDS, recompute=layout.recompute).under(parallel)
        state, trained = step.first_state, dict.fromkeys(step.first_state["first"])

        @pure
        def gradients(state: State, batch: Batch) -> Any:
            return step.loss_and_grads(state | {"first": trained}, batch)

        paths = {"state.params": state["params"]}
        made = plan(
            gradients,
            {key: x for key, x in state.items() if key in ("params", "step", "loss_scale")},
            step.batch_specs,
            mesh=parallel.mesh,
            layouts=parallel.layouts(step.model, paths, step.batch_shape, trained, scatters=layout.scatters),
            cluster=self.question.cluster,  # type: ignore[arg-type]
            fuse=False,
        )._lowered
        assert made.problem
        marks, body = made.problem.given.marks.items(), Body(made.program)
        stream = next(x for var, x in marks if made.graph.labels.get(var) == layer_end(0))
        cut = placed(body, cuts := body.cuts(2), parallel.mesh, [parallel.mesh], "", {})
        edges = [bisect.bisect_right(cuts, _place(made.graph, layer_end(n))) + 1 for n in range(-1, step.model.layers)]
        return finished(cut, lambda part: CPU.fuse(part, made.graph)), body, cuts, edges, stream

    def _profile(self, layout: Layout, ranks: Ints, rows: int, tied: bool) -> Profile:
        """Of one replica of one stage. Further replicas only bring the batch to a size that has been exported."""
        own, step = rows * math.prod(ranks.shape[:3]), self.question.step
        mesh = _mesh(_replicated(ranks, self.rows_for(own) // own, self.question.cluster.ranks_per_node), layout)
        total = own * mesh["dp"]
        key = "loop", *self._class_of(layout, mesh), total, layout.recompute, tied
        program, body, cuts, edges, stream = self._once(key, partial(self._plan_loop, layout, mesh, total, tied))
        program, body = relocated_plan(program, mesh), copy.copy(body)
        body.program, body.steps = relocated_plan(body.program, mesh), relocated_steps(body.steps, mesh)
        memory, steps, (loads, temporaries) = memory_of(program), pass_starts(program), body.loads(cuts)
        times, count = _pass_times(program), 2 * len(loads)
        saved, changing = [0] * len(loads), np.zeros(steps[-1] + 1, np.int64)
        # A slot's first buffer is that of one micro-batch. Any other stands for the rest in flight.
        for x in {x.slot: x for x in reversed(memory.buffers)}.values():
            if steps[0] <= x.first and x.last < steps[-1]:
                changing[x.first : x.last + 1] += x.nbytes
                if x.is_saved:
                    saved[count - bisect.bisect_right(steps, x.last)] += x.nbytes
        blocks, stacks = [], {x.shape for x in self.weights.values() if x.experts}
        for number, (load, totals) in enumerate(zip(loads, body.totals(cuts))):
            (forward, *first), (backward, *second) = times[number], times[-1 - number]
            most = max(changing[steps[n] : steps[n + 1] + 1].max() for n in (number, count - 1 - number))
            sums = [sum(x.nbytes for x in totals if (x.layout.shape in stacks) == kind) for kind in (False, True)]
            if step.fp8 and edges[0] <= number < edges[-1]:
                load = load._replace(resident=1.5 * load.resident - 0.5 * sum(sums))
            figures = (
                first[0] + second[0],
                saved[number],
                int(most - sum(saved[: number + 1])),
                int(first[1] + second[1]),
            )
            blocks.append(Block(load, forward, backward, *figures, (sums[0], sums[1])))
        size = math.prod(stream.shape) // mesh.size * dtype_named(step.dtype).itemsize
        layers = [blocks[start:stop] for start, stop in itertools.pairwise(edges)]
        return Profile(blocks[: edges[0]], layers, blocks[edges[-1] :], size, temporaries)

    def expert_starts(self, layout: Layout) -> float:
        """The seconds that a micro-batch takes to start the experts' products, each of them up to four times."""
        return 4 * self._matrices / layout.sizes.ep * self.question.cluster.device.expert_latency

    def updates(self, layout: Layout) -> list[Update]:
        """Of the other weights, and of the experts."""
        key = *self._near(ranks := layout.ranks()), layout.sizes.borrowed, layout.sharding == "zero", layout.scatters
        kinds = (False, True)
        return [self._once(("rates", kind, *key), partial(self._update, layout, ranks, kind)) for kind in kinds]

    def _plan_update(self, layout: Layout, mesh: ProcessMesh, of_experts: bool) -> Program | None:
        """The reduction of the gradients, and the update."""
        parallel, sample = _parallel(layout, mesh, "zero"), self._step((*self._numbers,), False)
        trained, step = sample.first_state["first"], replace(sample, optimizer=replace(sample.optimizer, groups={}))
        weights = {n: x for n, x in step.model.weights().items() if n in trained and bool(x.experts) == of_experts}
        if not weights:
            return None

        def update(state: State, grads: Batch) -> State:
            return step.updated(state, grads, global_norm(grads))

        state, layouts = step.state_of(weights), {}
        for name, weight in weights.items():
            summed = parallel.stored(weight) if layout.scatters else parallel.in_use(weight)
            layouts[f"grads.{name}"] = summed.with_partial({*mesh.names} - {*summed.split_axes})
            keys = (key for key in PER_PARAMETER if name in state[key])
            layouts |= {f"state.{key}.{name}": parallel.stored(weight, key != "params") for key in keys}
        dtype = step.master_dtype if step.wide_sums else step.dtype
        grads = {name: ArraySpec(weight.shape, dtype) for name, weight in weights.items()}
        planning: dict[str, Any] = {"mesh": parallel.mesh, "layouts": layouts, "cluster": self.question.cluster}
        return plan(pure(update), state, grads, donate="state", **planning)._lowered.program

    def _update(self, layout: Layout, ranks: Ints, of_experts: bool) -> Update:
        if of_experts and not self.has_experts:
            return Update()
        key = "update", of_experts, *self._class_of(layout, mesh := _mesh(ranks, layout))
        if not (program := self._once(key, partial(self._plan_update, layout, mesh, of_experts))):
            return Update()
        timeline = timeline_of(program := relocated_plan(program, mesh))
        sizes = {name: program.slots[slot].nbytes for name, slot in program.inputs.items()}
        sums, params = (
            sum(x for name, x in sizes.items() if name.startswith(at)) for at in ("grads.", "state.params.")
        )
        # The totals start from zero.
        filling = sums / self.question.cluster.device.bandwidth
        figures = timeline.seconds + filling, timeline.busy(COMPUTE) + filling, sum(sizes.values()) - sums - params
        return Update(*(x / sums for x in figures))

    def _plan_whole(self, layout: Layout, mesh: ProcessMesh, layers: int) -> Lowered:
        step = self._step((*range(layers),), self.question.step.model.tied)
        step = replace(step, optimizer=self.question.step.optimizer, recompute=layout.recompute)
        return step.plan(_parallel(layout, mesh, "zero"), cluster=self.question.cluster)._shown

    def without_loop(self, layout: Layout) -> Costs:
        """One micro-batch and one stage, where gradients are reduced while the backward pass goes on."""
        layers, figures, mesh = self.question.step.model.layers, [], _mesh(layout.ranks(), layout)
        # Layers that alternate are no scan, so their figures follow from those of one pair and of two.
        is_long = layout.recompute == "alternate" and layers > 4 and not self.question.step.optimizer.groups
        for count in (counts := [2 + layers % 2, 4 + layers % 2] if is_long else [layers]):
            lowered = self._whole(layout._replace(order=()), ProcessMesh(**dict(zip(mesh.names, mesh.shape))), count)
            timeline = timeline_of(relocated_plan(lowered.program, mesh))
            peaks = _peaks(lowered, count) if counts[1:] else [lowered.memory.peak_bytes]
            figures.append(np.array([timeline.seconds, timeline.exposed, *peaks]))
        seconds, exposed, *peaks = figures[-1] + (figures[-1] - figures[0]) * (layers - counts[-1]) / 2
        return Costs(float(seconds), int(max(peaks)), 0.0, max(float(exposed), 0.0))


def _pass_times(program: Program) -> list[tuple[float, float, int]]:
    """For each pass: its seconds, those of its ops, and its steps. They overlap each other, as within a chunk."""
    assert program.pipeline and program.pipeline.schedule
    passes, found, before = program.pipeline.schedule.passes, list[tuple[float, float, int]](), 0.0
    timeline = timeline_of_pass(program, Pass(program.pipeline.steps, (), program.pipeline.carried))
    for start, stop in itertools.pairwise(itertools.accumulate((len(x.steps) for x in passes), initial=0)):
        events = timeline.events[start:stop]
        ops = [x for x in events if x.lane == COMPUTE]
        end = timeline.seconds if len(found) == len(passes) - 1 else max([before, *(x.end for x in ops)])
        found.append((end - before, sum(x.end - x.start for x in ops), sum(x.end > x.start for x in events)))
        before = end
    return found


def model_flops(model: Model, batch: int, seq: int, dtype: str = "float32", rows: int = 1) -> float:
    """Of one step: three times those of the forward pass, in which causal attention counts half."""

    def forward(numbers: Sequence[int]) -> float:
        sample = model.with_layers(numbers, model.tied)
        params = {name: ArraySpec(weight.shape, dtype) for name, weight in sample.weights().items()}
        graph = trace(pure(partial(logits, sample)), {"params": params, "ids": sample.inputs((rows, seq), dtype)}).graph
        calls = (graph.call(node) for node in graph.nodes if node.op.flops)
        return sum(call.flops(call.signatures[0].sizes, {}, ProcessMesh(dp=1)) for call in calls) / rows

    alone = {kind: forward([kind]) for kind in {*model.kinds}}
    ends = 2 * alone[0] - forward([0, 0]) if model.layers > 1 else 0.0
    return 3 * batch * (ends + sum(alone[kind] - ends for kind in model.kinds))
