"""Holds `spmd plan` against measured sweeps of layouts: which of them fit, and which is the fastest.

python benchmarks/layout_sweeps.py PATH [--model NAME=LAYERS,HIDDEN,HEADS,WIDTH ...]

PATH is a CSV file of Hagemann et al.'s runs (arXiv 2311.05610): Llamas on A100s, with ZeRO-1 and plain 1F1B.
Gradients are added up in bfloat16, since their 13B model ran whole on one GPU, which float32 sums would overfill.
"""

import argparse
import csv
import json
from pathlib import Path

import spmd
from spmd.mesh.presets import PRESETS
from spmd.train.models.llama import Llama
from spmd.train.step import TrainStep
from spmd.train.strategies import parallelism

MODELS = {"13B": (40, 5120, 40, 13824), "30B": (60, 6656, 52, 17920), "65B": (80, 8192, 64, 22016)}
VOCAB = 128000


def planned(row, models):
    layers, hidden, heads, width = models[row["model"]]
    seq, gpus, batch, rows, tp, pp = (int(row[x]) for x in ("seq", "gpus", "global_batch", "micro_batch", "tp", "pp"))
    model, dp = (
        Llama(layers, hidden, heads, heads, width, VOCAB, seq, (1.0,) * (hidden // heads // 2)),
        gpus // tp // pp,
    )
    step = TrainStep(model, batch, seq, dtype="bfloat16", micro_batches=batch // dp // rows, wide_sums=False)
    stages = [layers // pp] * pp if pp > 1 and not layers % pp else None
    strategy = "zero+tp" + "+sp" * int(row["sequence_parallel"])
    return step.plan(parallelism(strategy, spmd.ProcessMesh(pp=pp, dp=dp, tp=tp), 1, stages), cluster="a100")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", action="append", default=[])
    options, sweeps, right = parser.parse_args(), {}, []
    models = MODELS | {name: [*map(int, x.split(","))] for name, _, x in (x.partition("=") for x in options.model)}
    for row in csv.DictReader(options.path.read_text().splitlines()):
        plan, measured = planned(row, models), float(row["step_s"]) if row["status"] == "ok" else None
        right.append((fits := plan.peak_bytes <= PRESETS["a100"].memory) == bool(measured))
        sweeps.setdefault(row["sweep"], []).append((not fits, plan.step_s, measured))
        figures = f"{plan.peak_bytes / 1e9:6.1f} GB {plan.step_s:6.1f} s"
        print(f"{','.join(row.values()):48} {figures}{'  WRONG' * (not right[-1])}", flush=True)
    # How much slower than the measured best the predicted best ran, or null if it did not run.
    picks = {name: (min(own, key=lambda x: x[:2])[2], min(x for *_, x in own if x)) for name, own in sweeps.items()}
    regrets = {name: picked and picked / best - 1 for name, (picked, best) in picks.items()}
    print(json.dumps({"layouts": len(right), "fits_right": sum(right) / len(right), "best_slower_by": regrets}))


if __name__ == "__main__":
    main()
