"""Predicted against measured step time and peak memory, and the searched plan against the named strategies.

spmd calibrate --out cluster.toml
mpirun -n 2 python benchmarks/predictions.py cluster.toml
"""

import argparse
import gc
import json
import statistics
import time
import tracemalloc

import numpy as np
from mpi4py import MPI

import spmd
from spmd.train.hub.sources import ARCHITECTURES
from spmd.train.model import Config
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism
from spmd.train.trainer import Trainer

LLAMA = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
GPT2 = ("n_layer", "n_embd", "n_head")
# None of these is a model that `spmd calibrate` runs. Each has its family, config, batch and sequence length.
MODELS = {
    "gpt2-narrow": ("gpt2", dict(zip(GPT2, (4, 256, 4)), vocab_size=4096), 8, 256),
    "gpt2-wide": ("gpt2", dict(zip(GPT2, (3, 768, 12)), vocab_size=4096), 2, 128),
    "llama": ("llama", dict(zip(LLAMA, (4, 384, 1024, 6, 2)), vocab_size=12000), 4, 128),
}
STRATEGIES = {"dp": "dp", "fsdp": "dp", "tp": "tp", "tp+sp": "tp", "auto": "x"}
WORLD = MPI.COMM_WORLD


def started(step, strategy, cluster, batch):
    """A trainer, and the most that NumPy's arrays held on any rank while it was made and took two steps."""
    rng, parallel = (
        np.random.default_rng(0),
        parallelism(strategy, spmd.ProcessMesh(**{STRATEGIES[strategy]: WORLD.size})),
    )

    def weights(_, block):
        return (rng.random(block.shape, np.float32) - 0.5) / 16

    def make():
        trainer = Trainer(step, parallel, weights, cluster=cluster, auto=strategy == "auto")
        trainer.step(batch)
        return trainer

    # The first one loads the kernels, whose memory is not the plan's.
    make()
    gc.collect()
    tracemalloc.start()
    trainer = make()
    gc.collect()
    others = sum(
        trace.size for trace in tracemalloc.take_snapshot().traces if trace.domain != np.lib.tracemalloc_domain
    )
    tracemalloc.reset_peak()
    trainer.step(batch)
    peak = tracemalloc.get_traced_memory()[1] - others
    tracemalloc.stop()
    return trainer, WORLD.allreduce(peak, MPI.MAX)


def compare(name, cluster, rounds):
    family, values, rows, seq = MODELS[name]
    model = ARCHITECTURES[family](Config({"model_type": family, **values}, name))
    batch = dict.fromkeys(
        ("ids", "labels"), np.random.default_rng(1).integers(model.vocab, size=(rows, seq), dtype="i4")
    )
    runs = {strategy: started(TrainStep(model, rows, seq), strategy, cluster, batch) for strategy in STRATEGIES}
    times = {strategy: [] for strategy in runs}
    # The strategies take turns, so that a slow spell of the machine falls on all alike.
    for _ in range(rounds):
        for strategy, (trainer, _) in runs.items():
            WORLD.Barrier()
            start = time.perf_counter()
            trainer.step(batch)
            times[strategy].append(WORLD.allreduce(time.perf_counter() - start, MPI.MAX))
    return {
        strategy: (trainer.plan.step_s, statistics.median(times[strategy]), trainer.plan.peak_bytes, held)
        for strategy, (trainer, held) in runs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cluster")
    parser.add_argument("--rounds", type=int, default=7)
    options, say = parser.parse_args(), print if WORLD.rank == 0 else lambda _: None
    time_errors, memory_errors, searched = [], [], {}
    for name in MODELS:
        results = compare(name, options.cluster, options.rounds)
        for strategy, (predicted, seconds, peak, held) in results.items():
            time_errors.append(abs(predicted / seconds - 1))
            memory_errors.append(abs(peak / held - 1))
            say(
                f"{name:12} {strategy:6} predicted {predicted * 1e3:5.0f} ms, took {seconds * 1e3:5.0f} ms; "
                f"predicted {peak / 2**20:6.1f} MiB, held {held / 2**20:6.1f} MiB"
            )
        searched[name] = results.pop("auto")[1] / min(figures[1] for figures in results.values())
    errors = {
        f"{summary.__name__}_{kind}_error": summary(values)
        for kind, values in (("time", time_errors), ("memory", memory_errors))
        for summary in (statistics.median, max)
    }
    say(json.dumps({"pairs": len(time_errors), **errors, "searched_over_fastest_named": searched}))


if __name__ == "__main__":
    main()
