"""Times `spmd sweep` as a whole command, and compares some of its rows with the plans that they open as.

python benchmarks/sweep.py [--rows 1,5,10] [MODEL --gpus N --batch B ...]
"""

import argparse
import json
import resource
import shlex
import subprocess
import sys
import time

DEFAULT = "llama3-405b --gpus 16384 --cluster h100 --batch 2048 --seq 8192"


def spmd(*arguments):
    done = subprocess.run([sys.executable, "-m", "spmd", *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", default="1", help="the rows to open; 0 for none")
    options, question = parser.parse_known_args()
    start, rows = time.perf_counter(), spmd("sweep", *(question or DEFAULT.split()))["rows"]
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    errors = {"step_s": [], "peak_bytes": []}
    for row in (row for row in rows if str(row["row"]) in options.rows.split(",")):
        plan = spmd(*shlex.split(row["command"])[1:])
        for key, own in errors.items():
            own.append(row[key] / plan[key] - 1)
        print(f"time {errors['step_s'][-1]:+.1%}  memory {errors['peak_bytes'][-1]:+.1%}  {row['command']}", flush=True)
    worst = {f"max_{key}_error": max(map(abs, own), default=None) for key, own in errors.items()}
    print(
        json.dumps({"seconds": seconds, "cpu_seconds": usage.ru_utime, "resident_mib": usage.ru_maxrss / 1024} | worst)
    )


if __name__ == "__main__":
    main()
