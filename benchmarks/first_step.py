"""Seconds from starting `spmd train` on 2 ranks to the line of its first step, with a cold and a warm kernel cache.

    python benchmarks/first_step.py [--rounds N]

The model is the `small` workload of train_step.py, with random weights. A figure is the median of the rounds.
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

from spmd.train.data.tokens import DEMO_TEXT

SMALL = {"model_type": "gpt2", "n_layer": 4, "n_embd": 512, "n_head": 8, "vocab_size": 8192, "n_positions": 256}
PLANS = {"auto": "--mesh x=2 --auto", "tp+sp": "--mesh tp=2 --strategy tp+sp"}


def seconds_to_first_step(config, options, cache):
    line = [sys.executable, "-m", "spmd", "train", config, "--data", DEMO_TEXT, *options.split()]
    line += ["--batch", "4", "--seq", "256", "--steps", "1", "--sample-tokens", "0"]
    start = time.perf_counter()
    with subprocess.Popen(line, env=os.environ | {"SPMD_CACHE": cache}, stdout=subprocess.PIPE, text=True) as job:
        ends = [time.perf_counter() for text in job.stdout if text.startswith("step")]
    if job.returncode:
        sys.exit("The run failed.")
    return ends[0] - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    times = {}
    for _ in range(parser.parse_args().rounds):
        for name, options in PLANS.items():
            with tempfile.TemporaryDirectory() as folder:
                (config := Path(folder, "config.json")).write_text(json.dumps(SMALL))
                for state in ("cold", "warm"):
                    times.setdefault(f"{name} {state}", []).append(seconds_to_first_step(config, options, folder))
                    print(f"{name:6} {state} {times[f'{name} {state}'][-1]:.2f} s", flush=True)
    print(json.dumps({name: round(statistics.median(seconds), 2) for name, seconds in times.items()}))


if __name__ == "__main__":
    main()
