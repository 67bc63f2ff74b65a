"""Times training steps and a user's loop on 2 MPI ranks, for this checkout and an older one.

    python benchmarks/call_overhead.py OLD_CHECKOUT [WORKLOAD ...] [--launches N] [--rounds N]

A job of each checkout is started, and the two take turns in rounds of a few calls while the other sleeps.
A ratio is the median over all pairs of rounds. Where a process's memory lies matters too, so jobs start anew.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Client, Listener
from pathlib import Path

from contest import on_two_ranks

CALLS_PER_ROUND, WARM_UP = 12, 30
# A step of these takes half a second, so a round times one.
SLOW = ("small", "small_tp_sp")


def training_step(strategy, mesh, layers, hidden, heads, vocab, seq, batch):
    """A workload of train_step.py."""
    import numpy as np

    from spmd.mesh.process_mesh import parse_mesh
    from spmd.train.models.gpt2 import GPT2
    from spmd.train.optimizer import AdamW
    from spmd.train.step import TrainStep
    from spmd.train.strategies import parallelism
    from spmd.train.trainer import Trainer

    try:
        from spmd.train.hub.weights import random_reader
    except ImportError:
        from spmd.train.weights import random_reader

    model, parallel = GPT2(layers, hidden, heads, 4 * hidden, vocab, seq), parallelism(strategy, parse_mesh(mesh))
    step, read = TrainStep(model, batch, seq, AdamW(lr=1e-3, clip=1.0)), random_reader(model, 0, np.dtype("float32"))
    trainer = Trainer(step, parallel, read, auto=parallel.auto)
    ids = np.random.default_rng(0).integers(vocab, size=(batch, seq + 1), dtype=np.int32)
    tokens = {"ids": ids[:, :-1], "labels": ids[:, 1:]}
    return lambda: trainer.step(tokens).loss


def users_loop(layers, width, rows):
    """Gradient descent on an MLP, with the rows of a plain batch split between the ranks."""
    import numpy as np

    import spmd

    def loss(state, batch):
        x = batch["x"]
        for layer in state:
            x = np.tanh(x @ layer["w"] + layer["b"])
        return np.mean((x - batch["y"]) ** 2)

    def step(state, batch):
        value, grads = spmd.value_and_grad(loss)(state, batch)
        return [{name: x[name] - 0.01 * dx[name] for name in x} for x, dx in zip(state, grads)], value

    rng = np.random.default_rng(0)
    weights = rng.standard_normal((layers, width, width), np.float32) / width**0.5
    state = [{"w": w, "b": np.zeros(width, np.float32)} for w in weights]
    batch = dict(zip("xy", rng.standard_normal((2, rows, width), np.float32)))
    plan = spmd.plan(step, state, batch, mesh="dp=2", layouts={"batch": "dp,_"}, donate="state")

    def call():
        nonlocal state
        state, value = plan(state, batch)
        return float(value)

    return call


TINY, SMALL = (2, 64, 4, 256, 32, 4), (4, 512, 8, 8192, 256, 4)
WORKLOADS = {
    "tiny": lambda: training_step("auto", "x=2", *TINY),
    "tiny_tp_sp": lambda: training_step("tp+sp", "tp=2", *TINY),
    "small": lambda: training_step("auto", "x=2", *SMALL),
    "small_tp_sp": lambda: training_step("tp+sp", "tp=2", *SMALL),
    "loop": lambda: users_loop(8, 128, 128),
    "small_loop": lambda: users_loop(2, 32, 32),
}


def serve(address, names):
    """On a rank: runs the rounds that it is asked for."""
    import spmd

    with Client(address) as line:
        calls = {name: WORKLOADS[name]() for name in names}
        for name, call in calls.items():
            for _ in range(1 if name in SLOW else WARM_UP):
                call()
        line.send(spmd.__file__)
        while name := line.recv():
            count = 1 if name in SLOW else CALLS_PER_ROUND
            ends = [(calls[name](), time.perf_counter())[1] for _ in range(count + 3)]
            # The first calls wait for the other rank to wake, and fill the processor's caches.
            line.send(statistics.median(b - a for a, b in itertools.pairwise(ends[2:])))


def start(checkout, names, stack):
    """The lines to a new job's ranks."""
    listener = stack.enter_context(Listener(str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "socket"))))
    line, environment = on_two_ranks(__file__, checkout, *names, "--serve", listener.address)
    stack.enter_context(subprocess.Popen(line, env=environment | {"PYTHONPATH": str(checkout)}))
    lines = [stack.enter_context(listener.accept()) for _ in range(2)]
    for line in lines:
        if not Path(found := line.recv()).is_relative_to(checkout / "spmd"):
            sys.exit(f"The ranks imported {found}, which is not in {checkout}.")
    for line in lines:
        stack.callback(line.send, None)
    return lines


def timed(lines, name):
    for line in lines:
        line.send(name)
    return max([line.recv() for line in lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path, metavar="OLD_CHECKOUT")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--launches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=60, help="for each launch and workload")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.names)
    if not os.path.isdir(args.old / "spmd"):
        parser.error(f"{args.old} is no checkout of spmd.")
    checkouts = {"old": args.old.resolve(), "new": Path(__file__).resolve().parent.parent}
    pairs = {name: [] for name in args.names or [name for name in WORKLOADS if name not in SLOW]}
    for launch in range(args.launches):
        with ExitStack() as stack:
            jobs = {side: start(checkout, pairs, stack) for side, checkout in checkouts.items()}
            for number in range(args.rounds):
                for name, found in pairs.items():
                    found.append({side: timed(jobs[side], name) for side in sorted(jobs, reverse=number % 2)})
        ratios = (f"{name} {ratio(found[-args.rounds :]):.3f}" for name, found in pairs.items())
        print(f"launch {launch + 1}  new / old:", *ratios, sep="  ", flush=True)
    summary = {}
    for name, found in pairs.items():
        medians = {f"{side}_ms": round(1e3 * statistics.median(x[side] for x in found), 4) for side in checkouts}
        summary[name] = medians | {"ratio": round(ratio(found), 3)}
    print(json.dumps(summary))


def ratio(pairs):
    return statistics.median(pair["new"] / pair["old"] for pair in pairs)


if __name__ == "__main__":
    main()
