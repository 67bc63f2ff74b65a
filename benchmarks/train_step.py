"""Times spmd's training step beside the peers' and the floor, in interleaved rounds.

    python benchmarks/train_step.py WORKLOAD PEERS_FOLDER [--rounds N] [--only GLOB] [--dtype bfloat16]

PEERS_FOLDER holds workload.py and the peers' scripts; its install.sh puts their environments under $PEERS.
A round is the median of eight steps, and each contestant counts with its best round.
"""

import argparse
import fnmatch
import importlib
import json
import sys
from pathlib import Path

from contest import best_rounds, in_peer, on_two_ranks

MESHES = {"auto": "x=2", "tp+sp": "tp=2"}
PEER_MODES = {"torch": ("single", "dp", "tp", "tp_sp"), "jax": ("single", "dp", "tp", "tp_sp")}


def run_spmd(workload, folder, strategy, dtype):
    import numpy as np

    import spmd
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.train.hub.weights import random_reader
    from spmd.train.models.gpt2 import GPT2
    from spmd.train.optimizer import AdamW
    from spmd.train.step import TrainStep
    from spmd.train.strategies import parallelism
    from spmd.train.trainer import Trainer

    sys.path.append(str(folder))
    shared = importlib.import_module("workload")
    w = shared.WORKLOADS[workload]
    model = GPT2(w.layers, w.hidden, w.heads, 4 * w.hidden, w.vocab, w.seq)
    step = TrainStep(model, w.batch, w.seq, AdamW(lr=1e-3, clip=1.0), dtype)
    parallel, read = parallelism(strategy, parse_mesh(MESHES[strategy])), random_reader(model, 0, np.dtype("float32"))
    trainer = Trainer(step, parallel, read, auto=parallel.auto)
    ids = np.random.default_rng(0).integers(w.vocab, size=(w.batch, w.seq + 1), dtype=np.int32)
    batch = {"ids": ids[:, :-1], "labels": ids[:, 1:]}
    shared.measure(lambda: trainer.step(batch).loss, f"spmd {strategy} {workload}", quiet=spmd.rank() > 0)


def contestants(workload, folder, only, dtype):
    found = {"floor": in_peer("np", folder / "gemm_floor.py", workload)}
    found |= {f"spmd {x}": on_two_ranks(__file__, workload, folder, "--rank-of", x, "--dtype", dtype) for x in MESHES}
    if dtype != "float32":
        found["spmd float32"] = on_two_ranks(__file__, workload, folder, "--rank-of", "auto")
    modes = [(peer, mode) for peer, own in PEER_MODES.items() for mode in own]
    modes += [("torch", mode, "compile") for mode in PEER_MODES["torch"]]
    for peer, *args in modes:
        if fnmatch.fnmatch(name := " ".join([peer, *args]), only):
            found[name] = in_peer(peer, folder / f"peer_{peer}.py", workload, *args, *["bf16"] * (dtype == "bfloat16"))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="*", metavar="GLOB", help="the peers' modes to run, such as 'jax *'")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return run_spmd(args.workload, args.folder, args.rank_of, args.dtype)
    reports = best_rounds(contestants(args.workload, args.folder.resolve(), args.only, args.dtype), args.rounds)
    best = {name: report["step_ms"] for name, report in reports.items()}
    peer = min((name for name in best if name.split()[0] in PEER_MODES), key=best.get, default=None)
    ours = {"spmd_ms": best["spmd auto"], "spmd_tp_sp_ms": best["spmd tp+sp"], "floor_ms": best["floor"]}
    if args.dtype != "float32":
        from spmd.runtime.cpu.kernels.half_products import has_instructions

        ours |= {"float32_ms": best["spmd float32"], "bfloat16_instructions": has_instructions()}
    summary = {
        "dtype": args.dtype,
        "workload": args.workload,
        **ours,
        "best_peer_ms": best.get(peer),
        "best_peer": peer,
    }
    print(json.dumps(summary | {"best_ms": best}))


if __name__ == "__main__":
    main()
