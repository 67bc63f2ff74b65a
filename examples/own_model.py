"""A model of your own from the parallel layers, with AdamW, accumulation and checkpoints.

    mpirun -n 4 python examples/own_model.py dp=2,tp=2 saved 20
    mpirun -n 3 python examples/own_model.py tp=3 saved 40

The second run goes on where the first stopped. Without mpirun, both run on virtual ranks.
"""

import sys
from pathlib import Path

import numpy as np

import spmd
from spmd import nn, optim

VOCAB, HIDDEN, MICRO_BATCHES = 50, 32, 2
mesh, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
adam = optim.AdamW(optim.Schedule(1e-2, warmup=5), clip=1.0, groups={"bias": {"weight_decay": 0}})


def loss(params, ids):
    x = nn.vocab_parallel_embedding(params["table"], ids[:, :-1], mesh=mesh)
    wide = nn.column_parallel_linear(nn.rms_norm(x), params["up"], params["bias"], mesh=mesh, gather_output=False)
    x = x + nn.row_parallel_linear(nn.gelu(wide), params["down"], mesh=mesh, input_is_parallel=True)
    logits = nn.column_parallel_linear(x, params["table"].T, mesh=mesh, gather_output=False)
    return nn.vocab_parallel_cross_entropy(logits, ids[:, 1:], mesh=mesh) / MICRO_BATCHES


def train_step(state, batches):
    value, grads = optim.accumulate(lambda ids: spmd.value_and_grad(loss)(state["params"], ids), batches)
    params, moments = adam.update(state["params"], grads, state["adam"])
    return value, {"params": params, "adam": moments}


def batches_of(step):
    """Sequences that count upwards."""
    return (np.random.default_rng(step).integers(VOCAB, size=(MICRO_BATCHES, 4, 1)) + np.arange(9)) % VOCAB


shapes = {"table": (VOCAB, HIDDEN), "up": (HIDDEN, 4 * HIDDEN), "bias": (4 * HIDDEN,), "down": (4 * HIDDEN, HIDDEN)}
rng = np.random.default_rng(0)
params = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
run = {"state": {"params": params, "adam": adam.init(params)}}

plan = spmd.plan(train_step, run["state"], batches_of(0), mesh=mesh, donate="state")
if folder.exists():
    run = spmd.load(folder, run, mesh=mesh, layouts=plan.layouts)
for step in range(int(run["state"]["adam"]["updates"]), steps):
    value, run["state"] = plan(run["state"], batches_of(step))
    text = f"step {step + 1}: loss {value:.6f}"
    if spmd.rank() == 0 and (step + 1) % 10 == 0:
        print(text)
spmd.save(folder, run, step=steps, mesh=mesh)
