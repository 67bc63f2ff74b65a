"""Plans of a model with one or two layers, from which the costs of the whole model follow."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from spmd.api.lowered import Lowered
from spmd.api.planning import plan
from spmd.frontend.numpy.function import ArraySpec, pure, trace
from spmd.graph.ir import Graph
from spmd.mesh.dist_attr import DistAttr
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.memory import memory_of, pass_starts
from spmd.planner.pipeline.balance import Load
from spmd.planner.pipeline.body import Body
from spmd.planner.pipeline.parts import finished
from spmd.planner.pipeline.placement import placed
from spmd.planner.pipeline.stages import relocated_plan
from spmd.planner.program import Compute, Program, walk
from spmd.runtime.cpu.backend import CPU
from spmd.sim.timeline import COMPUTE, timeline_of, timeline_of_pass
from spmd.train.inference import logits
from spmd.train.model import Model, layer_end
from spmd.train.optimizer import State, global_norm
from spmd.train.step import PER_PARAMETER, Batch, TrainStep
from spmd.train.strategies import Parallelism, parallelism
from spmd.train.sweep.layouts import Layout, Question

# Enough micro-batches that a sample is laid out as for many.
ROUNDS = 16


class Block(NamedTuple):
    """For one micro-batch: the seconds of its passes and of their ops alone, bytes, and the number of steps.

    `transient` is the most that its passes hold besides what it and the blocks before it have saved.
    """

    load: Load
    forward: float
    backward: float
    working: float
    saved: int
    transient: int
    steps: int


class Profile(NamedTuple):
    """The blocks before the layers, of one layer, and after them. `stream` is the layout of what passes between."""

    first: list[Block]
    layer: list[Block]
    last: list[Block]
    stream: DistAttr
    temporaries: int


class Update(NamedTuple):
    """What follows the loop, for each byte of `Load.resident`: seconds, seconds of ops, and the optimizer's bytes."""

    seconds: float
    working: float
    state: float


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


class Samples:
    """Each sample is planned once, on a mesh in the usual order, and then priced on the ranks that it is moved to."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self._streams: dict[tuple[int, int, int], DistAttr] = {}
        self._loop, self._whole = cache(self._plan_loop), cache(self._plan_whole)
        self._update = cache(self._plan_update)
        self._profiles: dict[tuple[Any, ...], Profile] = {}
        self._updates: dict[tuple[Any, ...], Update] = {}

    def profile(self, mesh: ProcessMesh, rows: int, recompute: str, tied: bool) -> Profile:
        """`mesh` has the ranks of one replica of one stage."""
        near = (self.question.cluster.neighbours(mesh, (axis,)) for axis in mesh.names)
        if (key := (*mesh.shape, *near, rows, recompute, tied)) not in self._profiles:
            self._profiles[key] = self._profile(mesh, rows, recompute, tied)
        return self._profiles[key]

    def update(self, mesh: ProcessMesh) -> Update:
        """`mesh` has the ranks of one stage."""
        key = tuple((mesh.count(x), self.question.cluster.neighbours(mesh, x)) for x in (("dp", "cp"), ("tp",)))
        if key not in self._updates:
            self._updates[key] = self._priced_update(mesh)
        return self._updates[key]

    def _step(self, layers: int, batch: int, tied: bool, **settings: Any) -> TrainStep:
        asked = self.question
        model = asked.model.resized(layers, tied)
        return TrainStep(model, batch, asked.seq, dtype=asked.dtype, dropout=asked.dropout, **settings)

    @staticmethod
    def _parallel(sharding: str, sizes: Sequence[int]) -> Parallelism:
        return parallelism(f"{sharding}+tp+sp", ProcessMesh(**dict(zip(("dp", "cp", "tp"), sizes))))

    def _plan_loop(
        self, cp: int, tp: int, rows: int, recompute: str, tied: bool
    ) -> tuple[Program, Graph, Body, list[int]]:
        """One replica's loop over micro-batches, with each block as a chunk of its own."""
        parallel = self._parallel("dp", (1, cp, tp))
        step = self._step(1, ROUNDS * rows, tied, micro_batches=ROUNDS, recompute=recompute).under(parallel)
        state = step.first_state

        @pure
        def gradients(state: State, batch: Batch) -> Any:
            return step.loss_and_grads(state | {"first": state["params"]}, batch)

        made = plan(
            gradients,
            {key: x for key, x in state.items() if key in ("params", "step", "loss_scale")},
            step.batch_specs,
            mesh=parallel.mesh,
            layouts=parallel.layouts(step.model, {"state.params": state["params"]}, step.batch_shape, state["params"]),
            cluster=self.question.cluster,  # type: ignore[arg-type]
            fuse=False,
        )._lowered
        assert made.problem
        marks = made.problem.given.marks.items()
        self._streams[cp, tp, rows] = next(x for var, x in marks if made.graph.labels.get(var) == layer_end(0))
        body = Body(made.program)
        cuts = body.cuts(2)
        cut = placed(body, cuts, parallel.mesh, [parallel.mesh], "", {})
        return finished(cut, lambda part: CPU.fuse(part, made.graph)), made.graph, body, cuts

    def _profile(self, mesh: ProcessMesh, rows: int, recompute: str, tied: bool) -> Profile:
        program, graph, body, cuts = self._loop(mesh["cp"], mesh["tp"], rows, recompute, tied)
        memory, starts, (loads, temporaries) = memory_of(program), pass_starts(program), body.loads(cuts)
        program = relocated_plan(program, mesh)
        assert program.pipeline and program.pipeline.schedule
        times = [timeline_of_pass(program, part) for part in program.pipeline.schedule.passes]
        saved, changing = [0] * len(loads), np.zeros(starts[-1] + 1, np.int64)
        # A slot's first buffer is that of one micro-batch. Any other stands for the rest in flight.
        for x in {x.slot: x for x in reversed(memory.buffers)}.values():
            if starts[0] <= x.first and x.last < starts[-1]:
                changing[x.first : x.last + 1] += x.nbytes
                if x.kind == "activations":
                    saved[len(times) - bisect.bisect_right(starts, x.last)] += x.nbytes
        blocks = []
        for number, load in enumerate(loads):
            forward, backward = times[number], times[-1 - number]
            most = max(changing[starts[n] : starts[n + 1] + 1].max() for n in (number, len(times) - 1 - number))
            steps = sum(event.end > event.start for event in forward.events + backward.events)
            working, transient = forward.busy(COMPUTE) + backward.busy(COMPUTE), most - sum(saved[: number + 1])
            blocks.append(Block(load, forward.seconds, backward.seconds, working, saved[number], int(transient), steps))
        first, last = (bisect.bisect_right(cuts, _place(graph, layer_end(n))) + 1 for n in (-1, 0))
        stream = self._streams[mesh["cp"], mesh["tp"], rows]
        return Profile(blocks[:first], blocks[first:last], blocks[last:], stream, temporaries)

    def _plan_update(self, sharers: int, tp: int) -> tuple[Program, int, int]:
        """The reduction of the gradients and the update; the bytes of what the loop holds, and of the other state."""
        parallel = self._parallel("zero", (sharers, 1, tp))
        step = self._step(1, 1, tied=False)
        state, weights = step.first_state, step.model.weights()

        def update(state: State, grads: Batch) -> State:
            return step.updated(state, grads, global_norm(grads))

        layouts = parallel.layouts(step.model, {f"state.{key}": state[key] for key in PER_PARAMETER}, step.batch_shape)
        layouts = {path: x for path, x in layouts.items() if path.startswith("state.")}
        for name, weight in weights.items():
            used = parallel.in_use(weight)
            layouts[f"grads.{name}"] = used.with_partial(x for x in parallel.mesh.names if x not in used.split_axes)
        grads = {name: ArraySpec(weight.shape, step.master_dtype) for name, weight in weights.items()}
        planning: dict[str, Any] = {"mesh": parallel.mesh, "layouts": layouts, "cluster": self.question.cluster}
        program = plan(update, state, grads, donate="state", **planning)._lowered.program
        sizes = {name: program.slots[slot].nbytes for name, slot in program.inputs.items()}
        looped = sum(size for name, size in sizes.items() if name.startswith(("grads.", "state.params.")))
        return program, looped, sum(sizes.values()) - looped

    def _priced_update(self, mesh: ProcessMesh) -> Update:
        sharers, tp = mesh["dp"] * mesh["cp"], mesh["tp"]
        program, looped, state = self._update(sharers, tp)
        timeline = timeline_of(relocated_plan(program, ProcessMesh(mesh.ranks, dp=sharers, cp=1, tp=tp)))
        # The totals start from zero.
        filling = looped / self.question.cluster.device.bandwidth
        seconds, working = timeline.seconds + filling, timeline.busy(COMPUTE) + filling
        return Update(seconds / looped, working / looped, state / looped)

    def _plan_whole(self, sizes: tuple[int, ...], sharding: str, recompute: str, layers: int) -> Lowered:
        step = self._step(layers, self.question.batch, self.question.model.tied, recompute=recompute)
        return step.plan(self._parallel(sharding, sizes), cluster=self.question.cluster)._shown

    def without_loop(self, layout: Layout, mesh: ProcessMesh) -> Costs:
        """One micro-batch and one stage, where gradients are reduced while the backward pass goes on."""
        layers, figures = self.question.model.layers, []
        # Layers that alternate are no scan, so their figures follow from those of one pair and of two.
        counts = [2 + layers % 2, 4 + layers % 2] if layout.recompute == "alternate" and layers > 4 else [layers]
        for count in counts:
            lowered = self._whole(mesh.shape, layout.sharding, layout.recompute, count)
            timeline = timeline_of(relocated_plan(lowered.program, mesh))
            peaks = _peaks(lowered, count) if counts[1:] else [lowered.memory.peak_bytes]
            figures.append(np.array([timeline.seconds, timeline.exposed, *peaks]))
        seconds, exposed, *peaks = figures[-1] + (figures[-1] - figures[0]) * (layers - counts[-1]) / 2
        return Costs(float(seconds), int(max(peaks)), 0.0, max(float(exposed), 0.0))


def model_flops(model: Model, batch: int, seq: int) -> float:
    """Of one step: three times those of the forward pass, in which causal attention counts half."""

    def forward(layers: int) -> float:
        sample = model.resized(layers, model.tied)
        params = {name: ArraySpec(weight.shape) for name, weight in sample.weights().items()}
        graph = trace(
            pure(partial(logits, sample)), {"params": params, "ids": sample.inputs((1, seq), "float32")}
        ).graph
        calls = (graph.call(node) for node in graph.nodes if node.op.flops)
        return sum(call.flops(call.signatures[0].sizes, {}, ProcessMesh(dp=1)) for call in calls)

    one, two = forward(1), forward(2)
    return 3 * batch * (one + (model.layers - 1) * (two - one))
