"""Times every step of a few small training runs, which use the kernels and collectives that real ones do."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from spmd.mesh.block import Array, Block
from spmd.mesh.process_mesh import ProcessMesh
from spmd.planner.plan import Compute, Move
from spmd.sim.calibration import Sample
from spmd.train.model import Config, Model
from spmd.train.sources import ARCHITECTURES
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


def _timed(model: Model, strategy: str, mesh: ProcessMesh, runs: int, fuse: bool) -> Iterator[Sample]:
    rng, rows = np.random.default_rng(0), max(min(ROWS_PER_RANK * mesh.size, MOST_ROWS), mesh.size)

    def weights(_: str, block: Block) -> Array:
        return (rng.random(block.shape, np.float32) - 0.5) / 16

    trainer = Trainer(TrainStep(model, rows, SEQ), parallelism(strategy, mesh), weights, fuse=fuse)
    batch = dict.fromkeys(
        ("ids", "labels"), np.random.default_rng(1).integers(model.vocab, size=(rows, SEQ), dtype="i4")
    )
    trainer.step(batch)
    ends: list[tuple[Compute | Move, float]] = []

    def watch(step: Compute | Move, slot: int, _: object) -> None:
        if slot == step.writes[-1]:
            ends.append((step, time.perf_counter()))

    trainer.plan._watch = watch
    for _ in range(runs):
        trainer.step(batch)
    # The first step of a run has no start, so it is left out.
    seconds = np.diff(np.reshape([end for _, end in ends], (runs, -1)))
    # Whole runs are picked, not single steps, so that ordinary waiting between ranks is kept.
    typical = seconds[np.argsort(seconds.sum(1))[runs // 4 : runs - runs // 4]].mean(0)
    for (step, _), taken in zip(ends[1:], typical.tolist()):
        yield Sample(trainer.plan._shown.program, step, taken)
