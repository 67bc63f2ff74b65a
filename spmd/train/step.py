"""One training step as one global function: forward, backward, clip and update."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from spmd.api.choosing import DEFAULT_TIME_LIMIT, SLOWER_STEP, DoesNotFit, best_of, goal_of
from spmd.api.planning import Plan, plan
from spmd.errors import Error
from spmd.frontend.numpy import layers as nn
from spmd.frontend.numpy.function import ArraySpec, LayerSpec, pure
from spmd.frontend.numpy.layers import named
from spmd.frontend.numpy.transforms import value_and_grad
from spmd.graph.ir import Layers, first_layer
from spmd.graph.tree import matching
from spmd.mesh.block import Array
from spmd.mesh.reductions import DType, accumulator, dtype_named
from spmd.rules.ops import optimizer
from spmd.rules.ops.contraction import quantize
from spmd.rules.recorder import Tensor
from spmd.train.accumulation import accumulate, summed
from spmd.train.baselines import named_strategies, peak_without_sp, saved_bytes
from spmd.train.model import Model, Style, Weight
from spmd.train.optimizer import Adam, AdamW, LossScaling, State, global_norm
from spmd.train.strategies import BATCH, GRADIENT, IN_USE, Parallelism

PER_PARAMETER = ("params", *optimizer.PER_PARAMETER)
Batch = Mapping[str, Tensor]
# By default a pipeline gets up to this many micro-batches for each stage, which keeps the bubble under a fifth.
MICRO_BATCHES_PER_STAGE = 4
FEWEST_SCANNED = 3
# The seconds that planning a named strategy takes.
PER_TRACED_OP, PER_LOWERED_OP = 3e-4, 6e-5


class InUse(Mapping[str, Tensor]):
    """Names each parameter where the model takes it, so that a strategy can gather it just there."""

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self.params = params

    def __getitem__(self, name: str) -> Tensor:
        return named(self.params[name], f"{IN_USE}.{name}", weight=True)

    def __contains__(self, name: object) -> bool:
        return name in self.params

    def __iter__(self) -> Iterator[str]:
        return iter(self.params)

    def __len__(self) -> int:
        return len(self.params)


@dataclass(frozen=True)
class TrainStep:
    """Its state is the optimizer's, with the `params` and the `step`, which counts batches and keys dropout.

    The batch is cut into `micro_batches` equal parts; 0 leaves their number to `under`. `recompute` and `flash` are
    those of a `Style`. Without `wide_sums`, half-precision gradients are added up as they are. With `keep_grads`
    the step also returns its gradients. With `fp8` the layers' products take 8-bit operands, which is only predicted.
    If it `is_packed`, a batch also has the `positions` of the records in its rows.
    """

    model: Model
    batch: int
    seq: int
    optimizer: Adam = field(default_factory=lambda: AdamW(lr=1e-4, clip=1.0))
    dtype: str = "float32"
    dropout: float = 0.0
    seed: int = 0
    keep_grads: bool = False
    micro_batches: int = 0
    recompute: str = "none"
    flash: bool = True
    wide_sums: bool = True
    fp8: bool = False
    is_packed: bool = False
    # Set by `under`: whether even one micro-batch is a loop, and the tokens that are added to each sequence.
    is_pipelined: bool = False
    padding: int = 0

    def __post_init__(self) -> None:
        if self.seq > self.model.max_seq == 1:
            raise Error("The model takes images, not sequences. Leave --seq out.")
        if self.seq > self.model.max_seq:
            raise Error(f"The model takes at most {self.model.max_seq} positions, not {self.seq}. Lower --seq.")
        if self.micro_batches > self.batch:
            raise Error(
                f"A batch of {self.batch} cannot be cut into {self.micro_batches} micro-batches. "
                "Give a --batch of at least --accumulate."
            )
        Style(self.recompute)
        scaling = self.optimizer.loss_scaling or (LossScaling() if self.dtype == "float16" else None)
        object.__setattr__(self, "optimizer", replace(self.optimizer, merged=True, loss_scaling=scaling))

    def under(self, parallel: Parallelism) -> TrainStep:
        """This step with the micro-batches that a pipeline needs, and sequences that `cp` can deal out evenly."""
        # A search cuts the batch as the strategies of the axes' names would, so that it can be held against them.
        axes = {name: name for name in parallel.mesh.names}
        parallel = replace(parallel, axes=axes) if parallel.auto else parallel
        stages, replicas, count = parallel.count("pp"), parallel.count(*BATCH), self.micro_batches
        if not count and stages > 1:
            rows = -(-self.batch // (replicas * stages * MICRO_BATCHES_PER_STAGE))
            count = -(-self.batch // (replicas * rows))
        padding = -self.seq % parallel.count("cp")
        # Longer sequences would give dropout other random numbers.
        padding *= self.seq + padding <= self.model.max_seq and not self.dropout
        return replace(self, micro_batches=count, is_pipelined=stages > 1, padding=padding)

    @property
    def is_looped(self) -> bool:
        return self.micro_batches > 1 or self.is_pipelined

    @property
    def batch_shape(self) -> tuple[int, ...]:
        count, seq = self.micro_batches, self.seq + self.padding
        return (count, -(-self.batch // count), seq) if self.is_looped else (self.batch, seq)

    @property
    def batch_specs(self) -> dict[str, Any]:
        others = dict.fromkeys(("labels", "positions")[: 1 + self.is_packed], ArraySpec(self.batch_shape, np.int32))
        return {"ids": self.model.inputs(self.batch_shape, self.dtype), **others}

    def cut(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """In `batch_shape`. What is added to fill it has no labels, and follows the text, so it adds no loss."""
        shape = self.batch_shape
        extra = ((0, math.prod(shape[:-1]) - self.batch), (0, self.padding))
        if extra == ((0, 0), (0, 0)):
            return {name: x.reshape(shape) for name, x in batch.items()}

        def filled(name: str, x: Array) -> Array:
            return np.pad(x.reshape(self.batch, self.seq), extra, constant_values=nn.IGNORED * (name == "labels"))

        return {name: filled(name, x).reshape(shape) for name, x in batch.items()}

    @cached_property
    def first_state(self) -> State:
        """With an `ArraySpec` for each array that is as large as a parameter."""
        return self.state_of(self.model.weights())

    def state_of(self, weights: Mapping[str, Weight]) -> State:
        layers = Layers(0, self.model.layers)
        rolled = {name: layers for name in weights if layers.rounds > 1 and f".{layers}." in name}
        dtypes = {False: self.dtype, True: self.master_dtype}
        params = {name: LayerSpec(x.shape, dtypes[x.is_buffer], rolled.get(name)) for name, x in weights.items()}
        state = {"params": params, **self.optimizer.init(self._without_buffers(params)), "step": np.int64(0)}
        if not state["first"]:
            raise Error("Every parameter is frozen, so there is nothing to train. Freeze fewer.")
        return state

    @cached_property
    def _weights(self) -> dict[str, Weight]:
        return self.model.weights()

    def _without_buffers(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in params.items() if not self._weights[first_layer(name)].is_buffer}

    def _planned_weights(self) -> dict[str, Weight]:
        """If all layers are trained alike, one entry stands for a parameter of each, and the layers are a scan."""
        model, is_uniform = self.model, self.model.has_equal_layers(self.batch_shape, self.dtype, self.dropout)
        if (
            (layers := Layers(0, model.layers)).rounds < FEWEST_SCANNED
            or self.recompute == "alternate"
            or not is_uniform
        ):
            return model.weights()
        rolled = {
            Layers(0, 1).renamed(name, layers): x for name, x in model.with_layers([0], model.tied).weights().items()
        }
        for glob in self.optimizer.groups:
            meant = {layers.renamed(name, layer) for name in matching(glob, rolled) for layer in layers.each()}
            if meant != {*matching(glob, model.weights())}:
                return model.weights()
        return rolled

    def loss_and_grads(self, state: State, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss, and the gradients of it times the loss scale, for the parameters that are not frozen."""
        params = dict(state["params"])
        if self.fp8:
            params |= {name: quantize(x) for name, x in params.items() if self._weights[first_layer(name)].is_linear}
        trained = {name: params[name] for name in state["first"]}
        # Counted over all the micro-batches, so that each token weighs the same.
        tokens = np.maximum((batch["labels"] != nn.IGNORED).sum(), 1)
        random = nn.Random(self.seed, state["step"])

        def scaled_loss(trained: Batch, params: Batch, part: Batch, tokens: Tensor, scale: Tensor) -> Any:
            style = Style(self.recompute, self.flash, part.get("positions"))
            logits, *others = self.model.outputs(InUse({**params, **trained}), part["ids"], random, self.dropout, style)
            total = nn.cross_entropy(logits, part["labels"], reduction="sum")
            for penalty in others:
                total = total + penalty.astype(total.dtype) * (part["labels"] != nn.IGNORED).sum().astype(total.dtype)
            loss = total / tokens.astype(total.dtype)
            return loss if scale is None else loss * scale, loss

        def of_part(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            both = value_and_grad(scaled_loss, has_aux=True)
            (_, loss), grads = both(trained, params, part, tokens, state.get("loss_scale"))
            return loss, {name: named(x, f"{GRADIENT}.{name}") for name, x in grads.items()} if count else grads

        if not (count := self.micro_batches * self.is_looped):
            return of_part(batch)
        add_up = accumulate if self.wide_sums else summed
        return add_up(of_part, batch)

    @property
    def master_dtype(self) -> DType:
        return accumulator(dtype_named(self.dtype))

    def updated(self, state: State, grads: Mapping[str, Tensor], norm: Tensor) -> State:
        params, new = self.optimizer.update(self._without_buffers(state["params"]), grads, state, norm=norm)
        return new | {"params": state["params"] | params, "step": state["step"] + 1}

    @pure
    def train_step(self, state: State, batch: Batch) -> dict[str, Any]:
        loss, grads = self.loss_and_grads(state, batch)
        norm = global_norm(grads)
        results = {"loss": loss, "grad_norm": unscaled(norm, state)} | ({"grads": grads} if self.keep_grads else {})
        return results | {"state": self.updated(state, grads, norm)}

    def plan(self, parallel: Parallelism, comm: Any = None, **planning: Any) -> Plan:
        """`planning` goes to `spmd.plan`. A search is held against the named strategies that may fit."""
        searched = self._plan(parallel, comm, **planning)
        if not parallel.auto or planning.get("auto") is not True or parallel.mesh.size == 1:
            return searched
        step, graph, cap = self.under(parallel), searched._source.traced.graph, searched._shown.chosen.cap
        room = (cap or math.inf) - saved_bytes(graph) / parallel.mesh.size
        alike = (x for x in named_strategies(parallel) if self.under(x).batch_shape == step.batch_shape)
        named = [x for x in alike if step._state_bytes(x) <= room]
        seconds = len(graph.nodes) * PER_TRACED_OP + len(searched._shown.graph.nodes) * PER_LOWERED_OP
        is_proved = searched._shown.chosen.objective <= SLOWER_STEP * (searched._shown.chosen.lower_bound or 0)
        if is_proved and len(named) * seconds > (planning.get("time_limit") or DEFAULT_TIME_LIMIT):
            return searched
        plans, too_large = [searched], list[object]()
        for strategy in (x for x in named if x.axes not in too_large):
            plans.append(self._plan(strategy, comm, **planning | {"auto": False, "memory": None}))
            if cap and "sp" in strategy.axes and peak_without_sp(plans[-1]._shown.chosen, strategy.axes["sp"]) > cap:
                too_large.append({name: axis for name, axis in strategy.axes.items() if name != "sp"})
        return plans[best_of([x._shown.chosen for x in plans])]

    def _state_bytes(self, parallel: Parallelism) -> float:
        """Of the parameters and their moments on one rank, at least."""
        itemsize, moments = dtype_named(self.dtype).itemsize, 2 * self.master_dtype.itemsize
        total = 0
        for weight, count in Counter(self._weights.values()).items():
            own, state = (parallel.stored(weight, is_state).largest_block for is_state in (False, True))
            total += count * (own * itemsize + state * moments * (not self.optimizer.groups))
        return total / parallel.count("pp")

    def _plan(self, parallel: Parallelism, comm: Any, **planning: Any) -> Plan:
        """Under `fsdp`, gradients that do not fit whole until the last micro-batch are scattered after each."""
        step, goal = self.under(parallel), goal_of(False, planning.get("memory"), planning.get("cluster"), None)
        cap, weights = goal.memory or goal.cluster.memory, step._planned_weights()
        if not (cap and step.is_looped and "fsdp" in parallel.axes):
            return step._planned(parallel, weights, False, comm, planning)
        trained = Counter(self._weights[name] for name in self.first_state["first"])
        sums = sum(count * parallel.in_use(weight).largest_block for weight, count in trained.items())
        if sums * self.master_dtype.itemsize / parallel.count("pp") + self._state_bytes(parallel) < cap:
            with suppress(DoesNotFit):
                if (whole := step._planned(parallel, weights, False, comm, planning)).peak_bytes <= cap:
                    return whole
        return step._planned(parallel, weights, True, comm, planning)

    def _planned(
        self, parallel: Parallelism, weights: dict[str, Weight], scatters: bool, comm: Any, planning: Mapping[str, Any]
    ) -> Plan:
        state = self.state_of(weights)
        per_parameter = {f"state.{key}": state[key] for key in PER_PARAMETER}
        sums = state["first"] if self.is_looped else ()
        is_laid_out = self.keep_grads and not parallel.auto
        return plan(
            self.train_step,
            state,
            self.batch_specs,
            mesh=parallel.mesh,
            layouts=parallel.layouts(self.model, per_parameter, self.batch_shape, sums, weights, scatters),
            out_layouts={
                "grads": {name: parallel.stored(weights[name], True) for name in state["first"] if is_laid_out}
            },
            donate="state",
            comm=comm,
            strict=True,
            pipeline=parallel.pipeline(self.model),
            **planning,
        )


def unscaled(x: Tensor, state: State) -> Tensor:
    return x / state["loss_scale"] if "loss_scale" in state else x
