"""How long `spmd plan --auto` takes as a whole command, how much memory it uses, and the gap that it proves.

python benchmarks/search.py [--runs 3] [CASE ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from spmd.train.defaults import PRESETS

# The model, the mesh, the batch, and how many times as deep. A deeper model is given as much more memory.
CASES = {
    "8b": ("llama3-8b", "dp=8,tp=8", 64, 1),
    "70b": ("llama3-70b", "dp=32,tp=8", 64, 1),
    "405b": ("llama3-405b", "dp=16,fsdp=32,tp=8", 512, 1),
    "8b-deep": ("llama3-8b", "dp=8,tp=8", 64, 10),
    "70b-deep": ("llama3-70b", "dp=32,tp=8", 64, 10),
}
FIGURES = ("objective_s", "lower_bound_s", "gap", "step_s", "peak_bytes", "bytes_received")


def run(arguments):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "spmd", "plan", *arguments], stdout=subprocess.PIPE) as job:
        result = json.loads(job.stdout.read().splitlines()[-1])
        usage = os.wait4(job.pid, 0)[2]
    if "error" in result:
        sys.exit(result["error"])
    return time.perf_counter() - start, usage.ru_maxrss * 1024, {key: result[key] for key in FIGURES}


def measure(case, runs, folder):
    model, mesh, batch, depth = CASES[case]
    options = ["--mesh", mesh, "--cluster", "h100", "--batch", str(batch), "--seq", "8192", "--auto", "--json"]
    if depth > 1:
        config, model = PRESETS[model], folder / "config.json"
        model.write_text(json.dumps({**config, "num_hidden_layers": config["num_hidden_layers"] * depth}))
        options += ["--memory", f"{80 * depth}GB"]
    seconds, memory, figures = zip(*(run([str(model), *options]) for _ in range(runs)))
    return {"seconds": statistics.median(seconds), "resident_bytes": max(memory), **figures[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--runs", type=int, default=3)
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases or CASES:
            x = results[case] = measure(case, options.runs, Path(folder))
            print(
                f"{case:9} {x['seconds']:5.2f} s  {x['resident_bytes'] / 2**20:5.0f} MiB  gap {x['gap']:.2%}  "
                f"objective {x['objective_s']:.3f} s  step {x['step_s']:.3f} s  peak {x['peak_bytes'] / 1e9:.1f} GB"
            )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
