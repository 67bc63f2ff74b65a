"""Times every step of a few small training runs, which use the kernels and collectives that real ones do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spmd.api.stopwatch import Timing
from spmd.mesh.block import Array, Block
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.program import Move
from spmd.sim.calibration import Sample
from spmd.train.hub.sources import ARCHITECTURES
from spmd.train.model import Config, Model
from spmd.train.run.profiler import WARM_UP_STEPS, Profiler
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer

SEQ, ROWS_PER_RANK, MOST_ROWS = 128, 2, 16
CONFIGS: tuple[dict[str, Any], ...] = (
    {"model_type": "gpt2", "n_layer": 2, "n_embd": 640, "n_head": 10, "vocab_size": 8192},
    {
        "model_type": "llama",
        "num_hidden_layers": 3,
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 8192,
        "tie_word_embeddings": True,
    },
)


def samples(nodes: int, ranks_per_node: int, runs: int) -> Iterator[Sample]:
    """Every rank must take all of them."""
    ranks = nodes * ranks_per_node
    layouts = [("tp+sp", {"tp": ranks}), ("fsdp", {"dp": ranks}), ("dp", {"dp": ranks})][: 3 if ranks > 1 else 1]
    if nodes > 1:
        layouts = [(strategy, {"dp": nodes, "tp": ranks_per_node}) for strategy in ("dp+tp+sp", "fsdp+tp")]
    for values in CONFIGS:
        model = ARCHITECTURES[values["model_type"]](Config(values, "a probe"))
        for number, (strategy, axes) in enumerate(layouts):
            # The search prices ops before they are fused, so both forms need timing.
            yield from _timed(model, strategy, ProcessMesh(**axes), runs, fuse=number < 2)
    yield from _timed(model, strategy, ProcessMesh(**axes), runs, True, "bfloat16")


def typical_seconds(timings: Sequence[Timing], are_ops: Sequence[bool]) -> Array:
    """Each step's median time. Ranks wait because some op was slower elsewhere, so the ops bear that, not the link."""
    own = np.median([timing.seconds - timing.waiting for timing in timings], 0)
    rest = np.median([timing.seconds.sum() for timing in timings]) - own.sum()
    return own * np.where(are_ops, 1 + max(rest, 0) / own[are_ops].sum(), 1)


def _timed(
    model: Model, strategy: str, mesh: ProcessMesh, runs: int, fuse: bool, dtype: str = "float32"
) -> Iterator[Sample]:
    rng, rows = np.random.default_rng(0), max(min(ROWS_PER_RANK * mesh.size, MOST_ROWS), mesh.size)

    def weights(_: str, block: Block) -> Array:
        return (rng.random(block.shape, np.float32) - 0.5) / 16

    trainer = Trainer(TrainStep(model, rows, SEQ, dtype=dtype), parallelism(strategy, mesh), weights, fuse=fuse)
    batch = dict.fromkeys(
        ("ids", "labels"), np.random.default_rng(1).integers(model.vocab, size=(rows, SEQ), dtype="i4")
    )
    profiler = Profiler(trainer.plan)
    for _ in range(WARM_UP_STEPS + runs):
        with profiler.step():
            trainer.step(batch)
    steps = profiler.stopwatch.steps
    typical = typical_seconds([*profiler.stopwatch.runs][-runs:], [not isinstance(step, Move) for step in steps])
    # The first step of a run has no start, and a bucket's time all shows in its first move.
    for before, step, taken in zip(steps, steps[1:], typical[1:].tolist()):
        if not (isinstance(before, Move) and before.bucketed):
            yield Sample(trainer.plan._lowered.program, step, taken)
