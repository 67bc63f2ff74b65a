"""The peak memory of planning and running hand-written causal attention with its gradient, at two lengths.

    python benchmarks/attention_memory.py

It counts what Python and NumPy allocate, by tracemalloc. The last line is JSON.
"""

import json
import tracemalloc

import numpy as np

import spmd

HEADS, DIM, LENGTHS = 4, 64, (400, 4000)


def loss(qkv):
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    scores = np.where(np.tri(q.shape[2], dtype=bool), q @ k.mT * DIM**-0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.square((weights / weights.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)).sum()


def peak_mib(seq, fuse):
    qkv = np.random.default_rng(0).normal(size=(1, seq, 3, HEADS, DIM)).astype(np.float32)
    tracemalloc.start()
    spmd.plan(spmd.grad(loss), qkv, mesh="x=1", fuse=fuse)(qkv)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return round(peak / 2**20, 1)


if __name__ == "__main__":
    # Loads the kernels, whose memory is not attention's.
    peak_mib(8, True)
    peaks = {name: [peak_mib(seq, name == "fused") for seq in LENGTHS] for name in ("fused", "unfused")}
    growth = {name: round(long / short, 1) for name, (short, long) in peaks.items()}
    print(json.dumps({"lengths": LENGTHS, "peak_mib": peaks, "growth": growth}))
