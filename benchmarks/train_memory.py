"""A rank's peak memory in `spmd train` on GPT-2 (batch 4, 128 tokens), against one process's.

    python benchmarks/train_memory.py TEXT

A run loads the weights, takes two steps, saves, exports and samples; a second resumes it for one more step.
The peak is the kernel's high-water mark of resident memory. Idle is the same mark of the same command on the
same mesh for the tiny demo model: Python, NumPy, LLVM and MPI. The last line is JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "openai-community/gpt2"
# For each strategy, its mesh, ranks, and the largest share of one process's memory that a rank may take.
RUNS = {"dp": ("dp=1", 1, 1.0), "tp+sp": ("tp=4", 4, 0.35), "fsdp": ("dp=4", 4, 0.45)}


def as_rank():
    from spmd.cli.main import main

    del sys.argv[1]
    try:
        main()
    finally:
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        sys.stdout.write(f"peak {peak} kB\n")


def peak_mib(ranks, *args):
    from spmd.launch.mpirun import command

    line, environment = command(ranks, [__file__, "--rank", "train", *map(str, args)])
    done = subprocess.run(line, env=environment, capture_output=True, text=True)
    peaks = re.findall(r"peak (\d+) kB", done.stdout)
    if done.returncode or len(peaks) != ranks:
        sys.exit(f"The run failed:\n{done.stderr[-2000:]}")
    return max(map(int, peaks)) / 1024


def main(text):
    from spmd.train.hub.sources import find_model

    find_model(MODEL, with_weights=True)
    report = {}
    for strategy, (mesh, ranks, _) in RUNS.items():
        on = "--mesh", mesh, "--strategy", strategy
        # The first run may have to compile the kernels.
        idle = min(peak_mib(ranks, "demo", *on, "--steps", 2) for _ in range(2))
        with tempfile.TemporaryDirectory() as scratch:
            run, saved = (MODEL, *on, "--data", text, "--batch", 4, "--seq", 128), Path(scratch) / "saved"
            first = peak_mib(ranks, *run, "--steps", 2, "--save", saved, "--export", scratch, "--sample-tokens", 2)
            resumed = peak_mib(ranks, *run, "--steps", 3, "--resume", saved, "--sample-tokens", 0)
        report[strategy] = {"idle_mib": round(idle), "above_idle_mib": round(max(first, resumed) - idle)}
        report[strategy]["share"] = round(report[strategy]["above_idle_mib"] / report["dp"]["above_idle_mib"], 3)
        print(f"{mesh} {strategy:6} {report[strategy]}", flush=True)
    ok = all(report[strategy]["share"] <= bound for strategy, (_, _, bound) in RUNS.items())
    print(json.dumps({"ok": ok, "one_process": report.pop("dp"), **report}))
    sys.exit(not ok)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    as_rank() if sys.argv[1] == "--rank" else main(sys.argv[1])
