"""Times spmd's training step beside the peers', in interleaved rounds.

    python benchmarks/train_step.py WORKLOAD PEERS_FOLDER [--rounds N] [--all]

PEERS_FOLDER holds workload.py and the peers' scripts; its install.sh puts their environments under $PEERS.
A round is the median of eight steps, and each contestant counts with its best round.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

MESHES = {"tp+sp": "tp=2", "tp": "tp=2", "dp": "dp=2", "fsdp": "dp=2"}


def run_spmd(workload: str, folder: Path, strategy: str) -> None:
    import numpy as np

    import spmd
    from spmd.mesh.process_mesh import parse_mesh
    from spmd.train.models.gpt2 import GPT2
    from spmd.train.optimizer import AdamW
    from spmd.train.step import TrainStep
    from spmd.train.strategies import parallelism
    from spmd.train.trainer import Trainer
    from spmd.train.weights import random_reader

    sys.path.append(str(folder))
    shared = importlib.import_module("workload")
    w = shared.WORKLOADS[workload]
    model = GPT2(w.layers, w.hidden, w.heads, 4 * w.hidden, w.vocab, w.seq)
    step = TrainStep(model, w.batch, w.seq, AdamW(lr=1e-3, clip=1.0))
    trainer = Trainer(
        step, parallelism(strategy, parse_mesh(MESHES[strategy])), random_reader(model, 0, np.dtype("float32"))
    )
    ids = np.random.default_rng(0).integers(w.vocab, size=(w.batch, w.seq + 1), dtype=np.int32)
    batch = {"ids": ids[:, :-1], "labels": ids[:, 1:]}
    shared.measure(lambda: trainer.step(batch).loss, f"spmd {strategy} {workload}", quiet=spmd.rank() > 0)


def contestants(workload: str, folder: Path, every_mode: bool) -> dict[str, tuple[list[str], dict[str, str] | None]]:
    from spmd.launch.mpirun import command

    homes = Path(os.environ.get("PEERS", Path.home() / "peers"))

    def peer(environment: str, script: str, *args: str) -> tuple[list[str], None]:
        if not (python := homes / environment / "bin" / "python").exists():
            sys.exit(f"{python} is missing. Run {folder / 'install.sh'} first.")
        return [str(python), str(folder / script), workload, *args], None

    found: dict[str, tuple[list[str], dict[str, str] | None]] = {"floor": peer("np", "gemm_floor.py")}
    for strategy in MESHES if every_mode else ["tp+sp"]:
        found[f"spmd {strategy}"] = command(2, [__file__, workload, str(folder), "--rank-of", strategy])
    for mode in ["tp_sp", "single", "dp"] if every_mode else ["tp_sp"]:
        found[f"torch {mode}"] = peer("torch", "peer_torch.py", mode)
        found[f"jax {mode}"] = peer("jax", "peer_jax.py", mode)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--all", action="store_true", help="also time the other strategies and modes")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return run_spmd(args.workload, args.folder, args.rank_of)

    lines, best = contestants(args.workload, args.folder.resolve(), args.all), {}
    for number in range(args.rounds):
        for name, (line, environment) in lines.items():
            done = subprocess.run(line, env=environment, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
            ms = json.loads(done.stdout.splitlines()[-1])["step_ms"]
            best[name] = min(best.get(name, ms), ms)
            print(f"round {number + 1}  {name:14} {ms:9.2f} ms", flush=True)
    ratios = {name: round(ms / best["spmd tp+sp"], 3) for name, ms in best.items()}
    headline = {"spmd_tp_sp_ms": best["spmd tp+sp"], "floor_ms": best["floor"]}
    print(json.dumps({"workload": args.workload, **headline, "best_ms": best, "over_spmd_tp_sp": ratios}))


if __name__ == "__main__":
    main()
