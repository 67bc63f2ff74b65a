"""How long `spmd plan --auto` takes as a whole command, how much memory it uses, and the gap that it proves.

    python benchmarks/search.py [--runs 3] [--old CHECKOUT] [CASE ...]

With --old, the two checkouts take turns, and `speedup` is the ratio of their median times.
"""

import argparse
import compileall
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from spmd.train.defaults import PRESETS

# The model, its options, and how many times as deep it is made. A deeper model is given as much more memory.
CASES = {
    "8b": ("llama3-8b", "--mesh dp=8,tp=8 --batch 64 --seq 8192", 1),
    "70b": ("llama3-70b", "--mesh dp=32,tp=8 --batch 64 --seq 8192", 1),
    "405b": ("llama3-405b", "--mesh dp=16,fsdp=32,tp=8 --batch 512 --seq 8192", 1),
    "70b-uneven": ("llama3-70b", "--mesh dp=48,tp=8 --batch 96 --seq 4096", 1),
    "8b-five-axes": ("llama3-8b", "--mesh dp=2,fsdp=4,cp=2,sp=2,tp=4 --batch 64 --seq 8192", 1),
}
CASES |= {f"{name}-deep": (*CASES[name][:2], 10) for name in ("8b", "70b", "405b")}
# These have a cap of so much more than the leanest plan's peak.
TIGHT = {f"{name}-cap+{percent}%": (name, percent) for name in ("8b", "70b", "405b") for percent in (1, 5, 10)}
FIGURES = ("objective_s", "lower_bound_s", "gap", "step_s", "peak_bytes", "bytes_received")


def run(checkout, arguments):
    line = [sys.executable, "-P", "-m", "spmd", "plan", *arguments]
    environment, start = os.environ | {"PYTHONPATH": str(checkout)}, time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as job:
        result = json.loads(job.stdout.read().splitlines()[-1])
        usage = os.wait4(job.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss * 1024, result


def arguments_of(case, checkout, folder):
    name, percent = TIGHT.get(case, (case, None))
    model, options, depth = CASES[name]
    options = [*options.split(), "--cluster", "h100", "--auto", "--json"]
    if depth > 1:
        config, model = PRESETS[model], folder / "config.json"
        model.write_text(json.dumps({**config, "num_hidden_layers": config["num_hidden_layers"] * depth}))
        options += ["--memory", f"{80 * depth}GB"]
    if percent:
        refusal = run(checkout, [model, *options, "--memory", "1MB"])[2]["error"]
        options += ["--memory", str(int(leanest(refusal) * (1 + percent / 100)))]
    return [str(model), *options]


def leanest(refusal):
    return int(re.search(r"\((\d+) bytes\)", refusal)[1])


def summary(runs):
    seconds, memory, (result, *_) = zip(*runs)
    if "error" in result:
        return result
    return {"seconds": statistics.median(seconds), "resident_bytes": max(memory), **{x: result[x] for x in FIGURES}}


def described(x):
    return x.get("error") or (
        f"{x['seconds']:5.2f} s  {x['resident_bytes'] / 2**20:5.0f} MiB  gap {x['gap']:.2%}  "
        f"objective {x['objective_s']:.3f} s  step {x['step_s']:.3f} s  peak {x['peak_bytes'] / 1e9:.1f} GB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join([*CASES, *TIGHT]).replace("%", "%%"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--old", type=Path, metavar="CHECKOUT")
    options, results = parser.parse_args(), {}
    checkouts = {"new": Path(__file__).resolve().parent.parent} | (
        {"old": options.old.resolve()} if options.old else {}
    )
    for checkout in checkouts.values():
        for package in ("spmd", "mesh", "rules", "sim", "launch"):
            compileall.compile_dir(checkout / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases or [*CASES, *TIGHT]:
            arguments = arguments_of(case, checkouts["new"], Path(folder))
            rounds = [[run(checkout, arguments) for checkout in checkouts.values()] for _ in range(options.runs)]
            found = dict(zip(checkouts, map(summary, zip(*rounds))))
            for side, x in found.items():
                print(f"{case:13} {side}  {described(x)}", flush=True)
            results[case] = new = found["new"]
            if "seconds" in new and "seconds" in found.get("old", {}):
                new |= {"old": found["old"], "speedup": round(found["old"]["seconds"] / new["seconds"], 2)}
            if (shallow := results.get(case.removesuffix("-deep"), new)) is not new:
                new["deep_over_shallow"] = round(new["seconds"] / shallow["seconds"], 2)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
